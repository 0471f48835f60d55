"""Lets several threads use one net or solver, by serving their calls in turn."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def in_turn(method: Method) -> Method:
    """For a method of a net or a solver. A solver and its nets take turns as one."""

    @functools.wraps(method)
    def wrapper(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._executor.context.calls:
            return method(self, *arguments, **keywords)

    return cast(Method, wrapper)


class Callers:
    """The threads that run passes of a net.

    A pass returns views, which the next one overwrites. That may come from another thread before
    the first has looked, so where there are several, each must be given copies.
    """

    def __init__(self) -> None:
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._count = 0  # With those that have ended: a server may start one for each request.
        self._arrivals: list[threading.Thread] = []

    def arrive(self) -> None:
        """Before waiting for its turn, so that the thread whose turn it is knows of it."""
        if (thread := threading.current_thread()) not in self._threads:
            self._arrivals.append(thread)

    def are_several(self) -> bool:
        """During a turn."""
        while self._arrivals:
            if (thread := self._arrivals.pop()) not in self._threads:
                self._threads.add(thread)
                self._count += 1
        if self._count == 1:
            return False
        is_main = threading.current_thread() is threading.main_thread()
        return not is_main or sum(thread.is_alive() for thread in self._threads) > 1
