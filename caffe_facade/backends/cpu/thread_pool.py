"""The helper threads that share a program's tasks with its caller."""

import ctypes
import os
import queue
import sys
import threading
from typing import Any

from caffe_facade.backends.cpu.kernels import runner
from caffe_facade.backends.cpu.threads import MAX_THREADS

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def _give_way_address() -> int:
    """The system call by which a waiting thread lets another have its core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _ThreadPool:
    """Helpers spin for a moment after a job, as waking one costs more than a small layer."""

    def __init__(self) -> None:
        self._lead = _ENTRY(runner.lead.address)
        self._mailboxes = (ctypes.c_int64 * (MAX_THREADS * runner.SPACING))()
        self._arguments = (ctypes.c_int64 * 2)(
            ctypes.addressof(self._mailboxes), _give_way_address()
        )
        # A helper may still be watching its mailbox while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._mailboxes))
        self._alarms: dict[int, queue.SimpleQueue[None]] = {}
        self._waking = threading.Lock()

    def run(self, job: int, members: int) -> None:
        """Returns when the job is done. Helpers that are busy for another thread are left out."""
        for member in range(1, members):
            if self._mailboxes[member * runner.SPACING] == runner.ASLEEP:
                self._wake(member)
        self._lead(job, None, self._arguments)

    def _wake(self, member: int) -> None:
        with self._waking:
            if member not in self._alarms:
                alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
                arguments = _ENTRY(runner.assist.address), member, alarm
                threading.Thread(
                    None, self._help, "caffe_facade-cpu", arguments, daemon=True
                ).start()
                self._alarms[member] = alarm
            if self._mailboxes[member * runner.SPACING] == runner.ASLEEP:
                self._mailboxes[member * runner.SPACING] = runner.WAITING
                self._alarms[member].put(None)

    def _help(self, assist: Any, member: int, alarm: queue.SimpleQueue[None]) -> None:
        while True:
            alarm.get()
            assist(member, None, self._arguments)


_pool: _ThreadPool | None = None


def run(job: int, members: int) -> None:
    global _pool
    _pool = pool = _pool or _ThreadPool()
    pool.run(job, members)


def _disband() -> None:
    """No helper exists in a forked child."""
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disband)
