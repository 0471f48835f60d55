"""Counter-based random streams: what a stream draws depends only on its key and its count."""

from __future__ import annotations

import itertools
import operator
import os

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import UsageError

_seed: int | None = None
_ordinals = itertools.count()
restarts = 0


def set_random_seed(seed: int) -> None:
    """Make fillers, dropout, crops and mirrors repeatable. The numbers differ from Caffe's."""
    global restarts
    seed_new_streams(seed)
    restarts += 1


def seed_new_streams(seed: int) -> None:
    """Seed the nets that are built from now on, and leave the others alone."""
    global _seed, _ordinals
    if operator.index(seed) < 0:
        raise UsageError(f"A random seed cannot be negative, but this one is {seed}.")
    _seed, _ordinals = operator.index(seed), itertools.count()


class Stream:
    def __init__(self) -> None:
        self._ordinal = next(_ordinals)
        self.restart()

    def restart(self) -> None:
        """Take a key from the present seed, and count from zero."""
        entropy = int.from_bytes(os.urandom(16)) if _seed is None else _seed
        sequence = np.random.SeedSequence(entropy, spawn_key=[self._ordinal])
        self.key: NDArray[np.uint32] = sequence.generate_state(2).astype(np.uint32)
        self._draws = 0

    def at(self, draw: int) -> np.random.Generator:
        """The generator of one draw, which may take any amount of numbers."""
        key = self.key.astype(np.uint64)
        return np.random.Generator(np.random.Philox(key=key, counter=[0, 0, 0, draw]))

    def next(self) -> np.random.Generator:
        self._draws += 1
        return self.at(self._draws - 1)
