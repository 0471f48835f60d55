"""Keeps forks and Ctrl-C out of work that cannot be left half done."""

# Fork hooks run last to first, and ours must wait before logging's takes a lock that Numba needs.
import logging  # noqa: F401
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
_busy = threading.RLock()
_fork_locks: list[Any] = [_busy]


@contextmanager
def undisturbed() -> Iterator[None]:
    """Other such blocks, forks and Ctrl-C all wait until the block ends."""
    with _busy, _sigint_deferred():
        yield


def hold_over_forks(lock: Any) -> None:
    """Have a fork wait for a lock, as the thread that holds it would not exist in the child."""
    with _busy:
        _fork_locks.append(lock)


class cached_property(Generic[Value]):
    """functools' own takes a lock in Python 3.11, which a forked child may inherit held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@contextmanager
def _sigint_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrivals: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrivals.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(signal.SIGINT, arrivals[0])


def _acquire_all() -> None:
    for lock in _fork_locks:
        lock.acquire()


def _release_all() -> None:
    for lock in reversed(_fork_locks):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all
    )
