"""Lets a job go on when workers die, by Open MPI's user-level fault mitigation (ULFM).

A rank that learns of a death *revokes* its communicators, which ends every rank's calls on them.
All then agree that the work is unfinished, *shrink* to a communicator of the living, and go on.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from caffe_facade.distributed.comm import mpi, waiting
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.watchdog import Watchdog, watchdog
from caffe_facade.errors import CaffeError, DeviceError

_NOTICE_SECONDS = 10.0  # NCCL may learn of a death so much sooner than MPI.
# Deaths come in bursts, and Open MPI can crash if one strikes while it makes a communicator.
_SETTLE_SECONDS = 1.0


class Survivors:
    """Every rank has one, the servers too, which are the last ranks of `comm`."""

    def __init__(self, comm: Group, servers: int, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._comm, self._servers, self._watchdog = comm, servers, watchdog()
        self._first_ranks = list(range(comm.size))  # The numbers that the living started with.
        self._failure: Exception | None = None  # Its frames hold buffers that MPI may yet use.
        self.lost: list[int] = []

    def outlast(self, work: Callable[[], None], rejoin: Callable[[Group], None]) -> None:
        """Do the work. After each death, `rejoin` the living and do it again, until all finish."""
        if not self._is_enabled:
            work()
            return
        while not self._all_finish(work, rejoin):
            self._shrink()
        self._watchdog.dismiss()

    def part(self) -> None:
        """Wait for the others, to whom an exit looks like a death."""
        if self._is_enabled:
            self._agree(True)

    def _all_finish(self, work: Callable[[], None], rejoin: Callable[[Group], None]) -> bool:
        if not (has_finished := self._attempt(work, rejoin)):
            waiting.tasks.abandon()
            self._comm.revoke()
            time.sleep(_SETTLE_SECONDS)
        return self._agree(has_finished)

    def _agree(self, own: bool) -> bool:
        """Whether it is true on all the living."""
        flag = np.array([own], np.intc)
        # It raises if a rank has died, and yields the agreed value all the same.
        with suppress(mpi.api().Exception):
            waiting.wait_until(self._comm.mpi.Iagree(flag).Test, waiting.Activity.IDLE)
        return bool(flag)

    def _attempt(self, work: Callable[[], None], rejoin: Callable[[Group], None]) -> bool:
        waiting.listeners.append(self._comm.require_unbroken)
        try:
            if self.lost:
                old = self._watchdog
                self._watchdog = Watchdog(self._comm.duplicate(), old.timeout)
                old.dismiss()
                rejoin(self._comm)
            work()
            return True
        except Exception as failure:
            # A death also shows as an error of NCCL's, or as a message that will not unpickle.
            patience = _NOTICE_SECONDS if isinstance(failure, DeviceError) else 0
            if not (isinstance(failure, mpi.api().Exception) or self._hears_of_death(patience)):
                raise
            self._failure = failure
            return False
        finally:
            waiting.listeners.clear()

    def _hears_of_death(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with suppress(mpi.api().Exception):
            self._comm.require_unbroken()
            while time.monotonic() < deadline:
                time.sleep(0.05)
                self._comm.require_unbroken()
            return False
        return True

    def _shrink(self) -> None:
        old, smaller = self._comm, self._comm.mpi.Shrink()
        living = smaller.Get_group().Translate_ranks(None, old.mpi.Get_group())
        if not (dead := [rank for rank in range(old.size) if rank not in living]):
            raise CaffeError(f"MPI has failed, though no rank has died: {self._failure}")
        if dead[-1] >= old.size - self._servers:
            raise CaffeError(
                f"The server at rank {self._first_ranks[dead[-1]]} has died, and its weights with "
                "it. Start again with -snapshot latest."
            )
        if len(living) == self._servers:
            raise CaffeError("Every worker has died. Start again with -snapshot latest.")
        self.lost += [self._first_ranks[rank] for rank in dead]
        self._first_ranks = [self._first_ranks[rank] for rank in living]
        self._comm = Group(smaller, old.kind, [old.hosts[rank] for rank in living], old.machine)
