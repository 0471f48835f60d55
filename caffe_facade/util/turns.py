"""A lock by which threads take turns with one object, and which a forked child can go on using."""

import os
import threading
import weakref

from caffe_facade.util import fork_safety  # noqa: F401 (Its fork hook must run after ours.)


class Turns:
    """A `with` block that a thread may nest. One that waits is let in before the holder returns.

    With `delays_forks`, a fork waits for the block to end, so that must not run the user's code.
    Otherwise the child finds the lock free, unless the thread that forked was holding it.
    """

    def __init__(self, delays_forks: bool = False) -> None:
        self.delays_forks = delays_forks
        self._lock, self._queue = threading.RLock(), threading.Lock()
        self._holder, self._depth = 0, 0
        with _registry:
            _all.add(self)

    def __enter__(self) -> None:
        if self._holder != (thread := threading.get_ident()):
            # A lock alone would go straight back to a thread that calls in a loop.
            with self._queue:
                self._lock.acquire()
            self._holder = thread
        self._depth += 1

    def __exit__(self, *failure: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = 0
            self._lock.release()

    def forget_other_threads(self) -> None:
        self._queue = threading.Lock()
        if self._holder != threading.get_ident():
            self._lock, self._holder, self._depth = threading.RLock(), 0, 0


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
        _held_for_fork.pop().__exit__()
    _forking.release()


def _in_child() -> None:
    for turns in _all:
        turns.forget_other_threads()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
