"""Feeds any number of items through a net of fixed batch size."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.ops.protocol import HostArray


class Batches:
    """Cuts arrays into batches, padding the last with zeros."""

    def __init__(self, arrays: Mapping[str, ArrayLike], size: int) -> None:
        self._arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
        lengths = {name: array.shape[:1] for name, array in self._arrays.items()}
        if not lengths:
            raise UsageError("The items to run are given as keywords, such as data=images.")
        if len(set(lengths.values())) > 1 or () in lengths.values() or size < 1:
            raise ShapeError(f"Batches of {size} need arrays of one length, not {lengths}.")
        (self.items,), self.size = next(iter(lengths.values())), size

    def __iter__(self) -> Iterator[dict[str, HostArray]]:
        for start in range(0, self.items, self.size):
            yield {n: self._padded(a[start : start + self.size]) for n, a in self._arrays.items()}

    def _padded(self, part: HostArray) -> HostArray:
        if len(part) == self.size:
            return part
        return np.pad(part, [(0, self.size - len(part))] + [(0, 0)] * (part.ndim - 1))


class Results:
    """Joins what the batches give, and drops what belongs to the padding."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._parts: dict[str, list[HostArray]] = {}

    def add(self, arrays: Mapping[str, HostArray]) -> None:
        for name, array in arrays.items():
            self._parts.setdefault(name, []).append(array.copy())

    def joined(self) -> dict[str, HostArray]:
        """A blob with no batch axis, such as a loss, gives all its values for each batch."""
        size, items, results = self._batches.size, self._batches.items, {}
        for name, parts in self._parts.items():
            whole = np.concatenate([np.atleast_1d(part) for part in parts])
            results[name] = whole[:items] if parts[0].shape[:1] == (size,) else whole
        return results
