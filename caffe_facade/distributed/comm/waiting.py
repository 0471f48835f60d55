"""Waits for other ranks without holding a core, as MPI's own blocking calls would."""

import enum
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from caffe_facade.backends.cuda.context import Context
from caffe_facade.distributed.comm.mpi import Request
from caffe_facade.util import trace

# Starts requests one after another. It is resumed when the one that it yielded is complete.
Task = Iterator[Request]

# A wait spins for so long before it naps. An exchange takes several rounds, and each would wait for
# the end of a nap. So a rank with a core of its own outlasts the usual gap between workers' steps.
_SPIN_SECONDS = {False: 0.002, True: 0.05}
has_own_core = False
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
listeners: list[Callable[[], None]] = []  # Called during waits, for news from other ranks.


def listen() -> None:
    for listener in listeners:
        listener()


def wait_until(is_done: Callable[[], object], activity: Activity = Activity.WAITING) -> None:
    shown = trace.span("wait for other ranks", "ranks") if activity is Activity.WAITING else None
    with pulse.showing(activity), shown or nullcontext():
        since, progress = time.perf_counter(), pulse.progress
        while not is_done():
            listen()
            if progress != pulse.progress:
                since, progress = time.perf_counter(), pulse.progress
            if (waited := time.perf_counter() - since) < _SPIN_SECONDS[has_own_core]:
                _give_way()
            else:
                time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
        listen()  # A call that a death has cut short may report success. A listener knows better.


def wait(requests: Iterable[Request]) -> None:
    for request in list(requests):  # All are started before the first is waited for.
        wait_until(request.Test)


class _HelperThreads:
    """Any thread's call of MPI may move any message, and for device memory needs its context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context: Context | None = None

    def use(self, context: Context) -> None:
        with self._lock:
            self._context = context

    @contextmanager
    def calling_mpi(self) -> Iterator[None]:
        with self._lock, self._context.entered() if self._context else nullcontext():
            yield


helper_threads = _HelperThreads()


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

    def abandon(self) -> None:
        """Give up the tasks, whose communicators have broken."""
        with self._lock:
            self._drop_tasks()
            self._failure, self._caller_attends = None, True

    def _drop_tasks(self) -> None:
        if self._tasks:
            self._dropped = self._request, *self._tasks  # MPI may yet write to their buffers.
        self._request = None
        self._tasks.clear()

    def _attend(self) -> None:
        while self._alarm.wait():
            self._alarm.clear()
            while not self._caller_attends:
                with helper_threads.calling_mpi():
                    if self._advance():
                        break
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
                self._failure = failure
                self._drop_tasks()
            return not self._tasks


tasks = _Queue()
