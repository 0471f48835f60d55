"""A lock by which threads take turns with one object, and which a forked child can go on using."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from caffe_facade.util import fork_safety  # noqa: F401 (Its fork hook must run after ours.)


class Turns:
    """A `with` block that a thread may nest. One that waits is let in before the holder returns.

    With `delays_forks`, a fork waits for the block to end, so that must not run the user's code.
    Otherwise the child finds the lock free, unless the thread that forked was holding it.
    """

    def __init__(self, delays_forks: bool = False) -> None:
        self.delays_forks = delays_forks
        self._lock: Any = threading.RLock()  # Its `_is_owned`, which Condition uses, has no stub.
        self._queue = threading.RLock()  # A signal's handler may call while its thread waits.
        with _registry:
            _all.add(self)

    # These give `with` the lock's own methods, which are in C. A Ctrl-C can end a method in Python
    # before its first line, and the lock would then stay held for good.

    @property
    def __enter__(self) -> Callable[[], Any]:
        return self._lock.__enter__ if self._lock._is_owned() else self._wait  # noqa: SLF001

    @property
    def __exit__(self) -> Callable[..., None]:
        return cast("Callable[..., None]", self._lock.__exit__)

    def _wait(self) -> None:
        try:
            # A lock alone would go straight back to a thread that calls in a loop.
            with self._queue:
                self._lock.acquire()
        except BaseException:
            with suppress(RuntimeError):  # The wait itself was interrupted.
                self._lock.release()
            raise

    def forget_other_threads(self) -> None:
        self._queue = threading.RLock()
        if not self._lock._is_owned():  # noqa: SLF001
            self._lock = threading.RLock()


_all: weakref.WeakSet[Turns] = weakref.WeakSet()
_registry = threading.RLock()
_forking = threading.RLock()
_held_for_fork: list[Turns] = []


def _before_fork() -> None:
    _forking.acquire()
    with _registry:
        awaited = [turns for turns in _all if turns.delays_forks]
    for turns in awaited:
        turns.__enter__()
        _held_for_fork.append(turns)
    _registry.acquire()


def _after_fork() -> None:
    _registry.release()
    while _held_for_fork:
        _held_for_fork.pop().__exit__(None, None, None)
    _forking.release()


def _in_child() -> None:
    for turns in _all:
        turns.forget_other_threads()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
