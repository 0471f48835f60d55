"""The helper threads that share a program's tasks with its caller."""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable

from caffe_facade.errors import UsageError

Job = Callable[[int], None]


def thread_count() -> int:
    """How many threads a pass may use."""
    if chosen := os.environ.get("CAFFE_FACADE_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise UsageError(f"CAFFE_FACADE_THREADS is {chosen!r}, but must be a positive integer.")
        return int(chosen)
    # Job schedulers and launch scripts set this one, sometimes to a list.
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if openmp.isdecimal() and int(openmp) > 0:
        return int(openmp)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def give_way_address() -> int:
    """The system call by which a waiting thread lets another have its core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Team:
    def __init__(self) -> None:
        self.disband()

    def disband(self) -> None:
        """Forget the helpers, none of which exists in a forked child."""
        self._jobs: queue.SimpleQueue[tuple[Job, int]] = queue.SimpleQueue()
        self._helpers = 0

    def run(self, job: Job, members: int) -> None:
        """Call job(0) here, and job(1), job(2)... on helpers. job(0) must outwait their work."""
        while self._helpers < members - 1:
            self._helpers += 1
            threading.Thread(target=self._help, name="caffe_facade-cpu", daemon=True).start()
        try:
            for member in range(1, members):
                self._jobs.put((job, member))
        finally:
            job(0)  # Even after an interrupt, or the helpers would go on behind the caller's back.

    def _help(self) -> None:
        while True:
            job, member = self._jobs.get()
            job(member)
            del job  # It keeps a whole net's memory alive.


TEAM = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TEAM.disband)
