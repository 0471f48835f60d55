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
_ORDINALS = 2**64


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


def is_seeded() -> bool:
    return _seed is not None


class Stream:
    """`name` decides what it draws. Streams made in a row under a seed have consecutive names."""

    def __init__(self) -> None:
        self._ordinal, self._rank = next(_ordinals), 0
        self.restart()

    def restart(self) -> None:
        """Take a key from the present seed, and count from zero."""
        entropy = int.from_bytes(os.urandom(16)) if _seed is None else _seed
        self.rename(entropy * _ORDINALS + self._ordinal)

    def rename(self, name: int, draws: int = 0) -> None:
        """Draw what a stream of this name draws after so many draws, in any process."""
        self.name, self.draws = name, draws
        self._derive_key()

    def vary_by_rank(self, rank: int) -> None:
        """Differ from other ranks' streams of the same name, under later seeds too."""
        self._rank = rank
        self._derive_key()

    def _derive_key(self) -> None:
        entropy, ordinal = divmod(self.name, _ORDINALS)
        path = [ordinal, self._rank] if self._rank else [ordinal]
        sequence = np.random.SeedSequence(entropy, spawn_key=path)
        self.key: NDArray[np.uint32] = sequence.generate_state(2).astype(np.uint32)

    def at(self, draw: int) -> np.random.Generator:
        """The generator of one draw, which may take any amount of numbers."""
        key = self.key.astype(np.uint64)
        return np.random.Generator(np.random.Philox(key=key, counter=[0, 0, 0, draw]))

    def next(self) -> np.random.Generator:
        self.draws += 1
        return self.at(self.draws - 1)
