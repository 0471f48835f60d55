"""Waits for other ranks without holding a core, as MPI's own blocking calls would."""

import enum
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from caffe_facade.distributed.comm.mpi import Request

# Starts requests one after another. It is resumed when the one that it yielded is complete.
Task = Iterator[Request]

_SPIN_SECONDS = 0.002
_NAP_SHARE = 1 / 32  # Of the wait so far, which bounds what napping adds to it.
_LONGEST_NAP = 0.005
_BACKGROUND_NAP = 0.0003
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class Activity(enum.IntEnum):
    WORKING = enum.auto()
    WAITING = enum.auto()  # For other ranks.
    IDLE = enum.auto()  # A server without a request, which is in no hurry.
    FINISHED = enum.auto()


class Pulse:
    """What this process is doing, for the watchdog to report."""

    def __init__(self) -> None:
        self.activity, self.progress = Activity.WORKING, 0

    def beat(self) -> None:
        self.progress += 1

    @contextmanager
    def showing(self, activity: Activity) -> Iterator[None]:
        before, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = before
            self.beat()


pulse = Pulse()
listeners: list[Callable[[], None]] = []  # Called during waits, to answer other ranks' questions.


def wait_until(is_done: Callable[[], object], activity: Activity = Activity.WAITING) -> None:
    with pulse.showing(activity):
        since, progress = time.perf_counter(), pulse.progress
        while not is_done():
            for listen in listeners:
                listen()
            if progress != pulse.progress:
                since, progress = time.perf_counter(), pulse.progress
            if (waited := time.perf_counter() - since) < _SPIN_SECONDS:
                _give_way()
            else:
                time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))


def wait(requests: Iterable[Request]) -> None:
    for request in list(requests):  # All are started before the first is waited for.
        wait_until(request.Test)


class _Queue:
    """Tasks run in the order given, so that all ranks start their collectives in one order.

    MPI moves data only inside its calls, so a thread makes them while the caller computes.
    """

    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()
        self._request: Request = None
        self._failure: BaseException | None = None
        self._lock, self._alarm = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._caller_attends = True

    def add(self, task: Task) -> None:
        self._tasks.append(task)

    def run_in_background(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(None, self._attend, "caffe_facade-mpi", daemon=True)
            self._thread.start()
        self._caller_attends = False
        self._alarm.set()

    def finish(self) -> None:
        self._caller_attends = True
        wait_until(self._advance)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _attend(self) -> None:
        while self._alarm.wait():
            self._alarm.clear()
            while not (self._caller_attends or self._advance()):
                time.sleep(_BACKGROUND_NAP)

    def _advance(self) -> bool:
        """Returns whether no task is left."""
        with self._lock:
            try:
                while self._tasks and (self._request is None or self._request.Test()):
                    self._request = next(self._tasks[0], None)
                    pulse.beat()
                    if self._request is None:
                        self._tasks.popleft()
            except Exception as failure:
                self._failure, self._request = failure, None
                self._tasks.clear()
            return not self._tasks


tasks = _Queue()
