"""Ends the whole job when one rank fails or hangs. Left alone, MPI would wait for ever."""

import functools
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import NoReturn

import numpy as np

from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.waiting import Activity, helper_threads, pulse, wait_until
from caffe_facade.util import glog

# A wait for a rank that has finished is hopeless, so it is not given the whole time-out.
_HOPELESS_SECONDS = 5.0


@dataclass
class _Record:
    activity: Activity = Activity.WORKING
    progress: int = -1
    silent_for: float = 0.0
    still_for: float = 0.0


class Roster:
    """Time passes only by `judge`, so a job that was suspended as a whole is not found hung."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._records = {rank: _Record() for rank in ranks}

    def note(self, rank: int, activity: Activity, progress: int) -> None:
        record = self._records[rank]
        if (activity, progress) != (record.activity, record.progress):
            record.activity, record.progress, record.still_for = activity, progress, 0.0
        record.silent_for = 0.0

    def judge(self, elapsed: float, timeout: float, is_complete: bool) -> str | None:
        """What has gone wrong, if anything. A roster of only some ranks can judge only silence."""
        for record in self._records.values():
            record.silent_for += elapsed
            record.still_for += elapsed
        if silent := [rank for rank, r in self._records.items() if r.silent_for > timeout]:
            return f"{rank_names(silent)} stalled, with no sign of life for {timeout:g} s."
        if not is_complete:
            return None
        if self._stuck(Activity.WAITING, timeout) and (
            stalled := self._stuck(Activity.WORKING, timeout)
        ):
            return f"{rank_names(stalled)} stalled, keeping the others waiting for {timeout:g} s."
        return self._deadlock(timeout)

    def _deadlock(self, timeout: float) -> str | None:
        finished = self._stuck(Activity.FINISHED, 0)
        limit = min(timeout, _HOPELESS_SECONDS) if finished else timeout
        waiting = self._stuck(Activity.WAITING, limit)
        # A rank that has gone silent may have been waiting when it last reported.
        if not waiting or any(
            r.activity is Activity.WORKING or r.still_for <= limit or r.silent_for > limit / 2
            for r in self._records.values()
        ):
            return None
        cause = f"{rank_names(finished)} finished early" if finished else "no rank can go on"
        return (
            f"{cause}, with {rank_names(waiting)} left waiting. All ranks must make the same calls."
        )

    def _stuck(self, activity: Activity, seconds: float) -> list[int]:
        records = self._records.items()
        return [rank for rank, r in records if r.activity is activity and r.still_for > seconds]


def rank_names(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


DEFAULT_TIMEOUT = 600.0
_REPORT_SECONDS = 0.25
_LAST_REPORT = 0  # In place of an activity.


def abort(message: str, status: int = 1) -> NoReturn:
    """End every rank."""
    with suppress(OSError, ValueError):  # A full disk or a closed stream must not keep them alive.
        if message:
            glog.error(message)
        for stream in sys.stderr, sys.stdout:
            stream.flush()
    time.sleep(0.1)  # Some launchers drop the output that they have not passed on yet.
    # Open MPI's mpiexec ends a job on any failure, and says less about that than about an abort.
    exit_suffices = mpi.under_own_launcher() and mpi.api().get_vendor()[0] == "Open MPI"
    if mpi.is_fault_tolerant() or not exit_suffices:
        mpi.api().COMM_WORLD.Abort(status)
    os._exit(status)


def let_rank_0_speak_first() -> None:
    """A bad file fails on all ranks at once, and one message says it all."""
    if mpi.api().COMM_WORLD.rank:
        time.sleep(1)


@functools.cache
def watchdog() -> "Watchdog":
    """All ranks must make the first call."""
    return Watchdog(mpi.api().COMM_WORLD.Dup())


class Watchdog:
    """A thread on each rank reports to rank 0, which judges. Rank 1 listens to rank 0 in turn."""

    def __init__(self, comm: mpi.MpiComm, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout, self._mpi, self._pid = timeout, comm, os.getpid()
        self._over = threading.Event()
        rank, size = self._mpi.rank, self._mpi.size
        if size == 1:
            return
        self._listener = 0 if rank else 1
        self._speakers = {0: set(range(1, size)), 1: {0}}.get(rank, set())
        self._roster = Roster({rank, *self._speakers})
        self._thread = threading.Thread(None, self._watch, "caffe_facade-watchdog", daemon=True)
        self._thread.start()
        self._next_hook, sys.excepthook = sys.excepthook, self._on_exception
        mpi.before_finalizing.append(self._leave)

    def dismiss(self) -> None:
        """Stop watching, without waiting for other ranks, as one may have died."""
        self._over.set()
        self._mpi.Revoke()
        if self._mpi.size > 1:
            self._thread.join()

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid:
            self._next_hook(kind, error, trace)
            return
        try:
            let_rank_0_speak_first()
            self._next_hook(kind, error, trace)
        finally:
            abort(f"Ending the job: rank {self._mpi.rank} failed with {kind.__name__}: {error}")

    def _watch(self) -> None:
        try:
            self._report_and_judge()
        except mpi.api().Exception:
            if not mpi.is_fault_tolerant():
                raise
            if not self._over.wait(self.timeout):  # The main thread learns of the death too.
                abort(f"Ending the job: the ranks have not regrouped within {self.timeout:g} s.")

    def _report_and_judge(self) -> None:
        sent = mpi.api().REQUEST_NULL
        while not self._over.wait(_REPORT_SECONDS):
            with helper_threads.calling_mpi():
                if sent.Test():  # Reports must not pile up for a listener that has stopped.
                    sent = self._send(pulse.activity)
                self._receive()
            self._roster.note(self._mpi.rank, pulse.activity, pulse.progress)
            if verdict := self._roster.judge(_REPORT_SECONDS, self.timeout, self._mpi.rank == 0):
                abort(f"Ending the job: {verdict}")
        sent.Wait()

    def _send(self, activity: int) -> mpi.Request:
        return self._mpi.Isend(np.array([activity, pulse.progress], np.int64), self._listener)

    def _receive(self) -> bool:
        """Returns whether all speakers have made their last report."""
        status, report = mpi.api().Status(), np.empty(2, np.int64)
        # A probe may only take in what has arrived, and find it the next time.
        while any(self._mpi.Iprobe(status=status) for _ in range(3)):
            self._mpi.Recv(report, status.source)
            if report[0] == _LAST_REPORT:
                self._speakers.remove(status.source)
            else:
                self._roster.note(status.source, Activity(report[0]), int(report[1]))
        return not self._speakers

    def _leave(self) -> None:
        """Watch until all ranks have finished, and leave MPI no message to complain about."""
        if os.getpid() != self._pid or self._over.is_set():
            return
        wait_until(self._mpi.Ibarrier().Test, Activity.FINISHED)
        self._over.set()
        self._thread.join()
        sent = self._send(_LAST_REPORT)
        wait_until(self._receive)
        sent.Wait()
