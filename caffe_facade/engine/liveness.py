"""Which ops of a list use each storage, and so which values are still needed after an op."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.recorder import Op, Use
from caffe_facade.ops.protocol import Access, Array


def find_temporaries(ops: Sequence[Op], observed: Collection[Storage]) -> set[Storage]:
    """The storages that a layer fills afresh in this list, and that nothing reads after it.

    One that the list reads first holds a value from an earlier run, so it is never temporary.
    """
    first_uses: dict[Storage, bool] = {}
    for op in ops:
        for array, reads, _ in op.uses:
            fills = bool(op.layers) and not reads and array.access is Access.WRITE
            first_uses.setdefault(array.storage, fills)
    return {storage for storage, fills in first_uses.items() if fills and storage not in observed}


class Liveness:
    def __init__(self, ops: Sequence[Op], temporaries: Collection[Storage]) -> None:
        """What any other storage holds at the end of the list counts as needed."""
        self._temporaries = temporaries
        self._uses: dict[Storage, list[tuple[int, Use]]] = defaultdict(list)
        for index, op in enumerate(ops):
            for use in op.uses:
                self._uses[use.array.storage].append((index, use))

    def uses_from(self, index: int, storage: Storage) -> Iterator[tuple[int, Use]]:
        """By op `index` and those after it, each with its op's index."""
        uses = self._uses[storage]
        return map(uses.__getitem__, range(self._position(index, storage), len(uses)))

    def uses_before(self, index: int, storage: Storage) -> Iterator[tuple[int, Use]]:
        """The latest first."""
        return map(self._uses[storage].__getitem__, reversed(range(self._position(index, storage))))

    def uses_between(self, start: int, stop: int, storage: Storage) -> list[Use]:
        span = slice(self._position(start, storage), self._position(stop, storage))
        return [use for _, use in self._uses[storage][span]]

    def is_needed_after(self, index: int, array: Array) -> bool:
        """Whether anything reads what `array` holds once op `index` has run."""
        for _, use in self.uses_from(index + 1, array.storage):
            if use.reads:
                return True
            if use.array.covers(array):
                return False
        return array.storage not in self._temporaries

    def is_whole(self, array: Array) -> bool:
        """Whether it has all that the list uses of its storage, as a part of a Concat has not."""
        return all(array.covers(use.array) for _, use in self._uses[array.storage])

    def _position(self, index: int, storage: Storage) -> int:
        return bisect_left(self._uses[storage], index, key=lambda entry: entry[0])
