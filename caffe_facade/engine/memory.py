"""Places a list's temporaries in one arena, where those that are never alive together overlap."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from caffe_facade.blob.storage import Storage
from caffe_facade.engine.recorder import Op
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import FLOAT_BYTES, Array

_ALIGNMENT = 256 // FLOAT_BYTES  # That of a GPU's own allocations, which cuDNN relies on.


class MemoryPlan(NamedTuple):
    """Both are in floats."""

    offsets: dict[Storage, int]
    size: int


def plan_memory(ops: Sequence[Op], temporaries: Collection[Storage]) -> MemoryPlan:
    """A temporary lives from the first op that uses it to the last, both included."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    sizes: dict[Storage, int] = defaultdict(int)
    for index, op in enumerate(ops):
        for array, _, _ in op.uses:
            if (storage := array.storage) in temporaries:
                first.setdefault(storage, index)
                last[storage] = index
                size = ceil_div(array.extent.stop, _ALIGNMENT * _per_float(array)) * _ALIGNMENT
                sizes[storage] = max(sizes[storage], size)
    births = [(index, False, storage) for storage, index in first.items()]
    deaths = [(index, True, storage) for storage, index in last.items()]
    heap, offsets = _Heap(), dict[Storage, int]()
    for _, dies, storage in sorted(births + deaths, key=lambda event: event[:2]):
        if dies:
            heap.free(offsets[storage], sizes[storage])
        else:
            offsets[storage] = heap.allocate(sizes[storage])
    return MemoryPlan(offsets, heap.size)


def place_in_arena(ops: Sequence[Op], plan: MemoryPlan, arena: Storage) -> list[Op]:
    def place(array: Array) -> Array:
        if array.storage not in plan.offsets:
            return array
        offset = plan.offsets[array.storage] * _per_float(array) + array.offset
        return replace(array, storage=arena, offset=offset, lasting=None)

    return [op.with_arrays(place) for op in ops]


def _per_float(array: Array) -> int:
    return FLOAT_BYTES // array.dtype.size


class _Heap:
    """A best-fit allocator, which grows at its end."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Starts and stops, in order. No two are adjacent.

    def allocate(self, size: int) -> int:
        if fitting := [gap for gap in self._gaps if gap[1] - gap[0] >= size]:
            start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove((start, stop))
            if start + size < stop:
                insort(self._gaps, (start + size, stop))
            return start
        ends_in_gap = self._gaps and self._gaps[-1][1] == self.size
        start = self._gaps.pop()[0] if ends_in_gap else self.size
        self.size = start + size
        return start

    def free(self, start: int, size: int) -> None:
        stop = start + size
        for gap in [gap for gap in self._gaps if gap[1] == start or gap[0] == stop]:
            self._gaps.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        if start < stop:
            insort(self._gaps, (start, stop))
