"""How workers agree on the iteration after which they obey a signal."""

import numpy as np

from caffe_facade.distributed.comm import mpi, waiting
from caffe_facade.solvers.signals import Effect

_EFFECTS = (Effect.STOP, Effect.SNAPSHOT)
_NOTHING = np.empty(0, np.uint8)


class Agreement:
    """Has all workers obey a signal to rank 0 after the same iteration, at no cost until one comes.

    Rank 0 calls a vote. Each worker answers, at its next safe point or while it waits for the
    others, with the number of the first safe point that it has not passed. The highest counts.
    """

    def __init__(self, comm: mpi.MpiComm) -> None:
        self._mpi = comm
        self.wishes: list[Effect] = []
        self._proposed: list[Effect] = []
        self._passed = 0
        self._calls: list[mpi.Request] = []
        self._vote: mpi.Request = None
        self._ballot = np.zeros(1 + len(_EFFECTS), np.int64)
        waiting.listeners.append(self._listen)

    def at_safe_point(self) -> set[Effect]:
        """What all workers do here."""
        if self._mpi.rank == 0 and self.wishes and self._vote is None:
            self._proposed, self.wishes = self.wishes, []
            self._calls = [self._mpi.Isend(_NOTHING, rank) for rank in range(1, self._mpi.size)]
            self._answer(self._proposed)
        waiting.listen()
        self._passed += 1
        if self._vote is None:
            return set()
        waiting.wait([*self._calls, self._vote])
        point, *chosen = self._ballot
        if self._passed < point:
            return set()
        self._vote, self._proposed = None, []
        return {effect for effect, wanted in zip(_EFFECTS, chosen, strict=True) if wanted}

    @property
    def unfulfilled(self) -> list[Effect]:
        return self._proposed + self.wishes

    def close(self) -> None:
        waiting.listeners.remove(self._listen)

    def _listen(self) -> None:
        if self._vote is None and self._mpi.rank and self._mpi.Iprobe(0):
            self._mpi.Recv(_NOTHING, 0)
            self._answer([])

    def _answer(self, wishes: list[Effect]) -> None:
        self._ballot[...] = [self._passed + 1, *(effect in wishes for effect in _EFFECTS)]
        self._vote = self._mpi.Iallreduce(mpi.api().IN_PLACE, self._ballot, mpi.api().MAX)
