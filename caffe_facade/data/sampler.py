"""Which records make a batch: their order, a rank's shard of them, and a reader's position."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng


class Shard(NamedTuple):
    """A rank's part of the endless sequence of records that one process would read.

    It is every `size`th record from number `rank` on or, `by_batch`, every `size`th whole batch.
    `key` is not negative and is the same on all ranks. It decides the order of the sequence.
    """

    rank: int
    size: int
    by_batch: bool
    key: int

    def records(self, batch_size: int) -> range:
        """Which of each `size * batch_size` records in a row make this rank's batch."""
        if self.by_batch:
            return range(self.rank * batch_size, (self.rank + 1) * batch_size)
        return range(self.rank, self.size * batch_size, self.size)

    def batch_slice(self, batch: int, batch_size: int) -> BatchSlice:
        """Where one process would have the records of this rank's batch number `batch`."""
        if self.by_batch:
            return BatchSlice(batch * self.size + self.rank, batch_size, slice(None))
        return BatchSlice(batch, batch_size * self.size, slice(self.rank, None, self.size))


class BatchSlice(NamedTuple):
    """Rows of a batch. Ranks draw for all of it and keep their rows, so no two draw alike."""

    batch: int
    batch_size: int
    rows: slice


UNSHARDED = Shard(rank=0, size=1, by_batch=False, key=0)


class Order:
    def __init__(self, shuffle: bool) -> None:
        self._stream = rng.Stream() if shuffle else None
        self.streams = [self._stream] if self._stream else []
        self._latest = (0, 0, 0), np.arange(0)

    @property
    def key(self) -> int:
        return self._stream.name if self._stream else 0

    def follow(self, key: int) -> None:
        """Shuffle as the order with this key does, in any process."""
        if self._stream:
            self._stream.rename(key)

    def of(self, epoch: int, count: int) -> NDArray[np.int_]:
        """The indices of `count` items. They depend on the arguments and the seed alone."""
        arguments, indices = self._latest
        if arguments != (self.key, epoch, count):
            indices = np.arange(count)
            if self._stream:
                self._stream.at(epoch).shuffle(indices)
            self._latest = (self.key, epoch, count), indices
        return indices


class Position(NamedTuple):
    """With a reader's streams, all that decides a batch. Each reader uses the fields it needs."""

    batches: int = 0  # How many came before. This is the draw for the crops and mirrors.
    key: bytes = b""  # Of a database's next record.
    files: int = 0  # How many HDF5 files have been finished, over all epochs,
    row: int = 0  # and how many rows of the next.
