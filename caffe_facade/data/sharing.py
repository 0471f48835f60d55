"""Which records each of several processes reads."""

from typing import NamedTuple


class Share(NamedTuple):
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

    def portion(self, batch: int, batch_size: int) -> "Portion":
        """Where one process would have the records of this rank's batch number `batch`."""
        if self.by_batch:
            return Portion(batch * self.size + self.rank, batch_size, slice(None))
        return Portion(batch, batch_size * self.size, slice(self.rank, None, self.size))


class Portion(NamedTuple):
    """Rows of a batch. Ranks draw for all of it and keep their rows, so no two draw alike."""

    batch: int
    batch_size: int
    rows: slice


EVERYTHING = Share(rank=0, size=1, by_batch=False, key=0)
