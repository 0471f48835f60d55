"""A list of kernel launches that the thread pool runs in a single call."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade.backends.cpu import thread_pool, threads
from caffe_facade.backends.cpu.kernels.runner import SPACING
from caffe_facade.backends.cpu.memory import LINE_FLOATS, aligned_zeros, whole_lines
from caffe_facade.ops.array import Access, Array, Versioned
from caffe_facade.ops.protocol import FLOAT_BYTES, HostArray, Program

Words = int | float | Sequence["Words"]


def words_of(arguments: Sequence[Words]) -> list[int]:
    """A kernel takes a float as its float32 bits, and a sequence item by item."""
    words: list[Words] = []
    for each in arguments:
        if isinstance(each, (tuple, list)):
            words += words_of(each)
        else:
            words.append(int(np.float32(each).view(np.uint32)) if isinstance(each, float) else each)
    return cast("list[int]", words)


def array_at(address: int, *shape: int) -> Array:
    """Within this back end an array's storage is an address, so a workspace can be one too."""
    return Array(address, shape, Access.READ | Access.WRITE)


def address_of(array: Array) -> int:
    return int(array.storage + array.offset * FLOAT_BYTES)


class Workspace:
    """Memory whose contents last for one op. Programs keep the block that they were given."""

    def __init__(self) -> None:
        self._block = aligned_zeros(0)

    def reserve(self, count: int) -> HostArray:
        if count > self._block.size:
            # Doubling bounds the outgrown blocks, and pages that nobody touches cost nothing.
            self._block = aligned_zeros(max(count, 2 * self._block.size))
        return self._block


class _Packed:
    """Weights in a kernel's own layout, which all programs of an engine share."""

    def __init__(self, values: HostArray, pack: Program) -> None:
        self.values, self.pack = values, pack
        self.version: object = None


PackedWeights = WeakKeyDictionary[Versioned, dict[Hashable, _Packed]]


@dataclass
class ProgramBuilder:
    shared: Workspace
    per_thread: Workspace
    lasting: PackedWeights
    _watched: dict[_Packed, Versioned] = field(default_factory=dict)
    _steps: list[tuple[int, int, int]] = field(default_factory=list)
    _arguments: list[int] = field(default_factory=list)
    _kept_alive: list[Any] = field(default_factory=list)
    _total_tasks: int = 0
    _most_tasks: int = 0
    _scratch: int = LINE_FLOATS
    _taken: int = 0  # Floats of the shared workspace.

    def launch(self, kernel: int, tasks: int, *arguments: Words, scratch: int = 0) -> None:
        """Run tasks 0 to `tasks` - 1 in any order, each with `scratch` floats of its own."""
        if tasks == 0:
            return
        self._steps.append((kernel, len(self._arguments), self._total_tasks))
        self._arguments += words_of(arguments)
        self._total_tasks += tasks
        self._most_tasks = max(self._most_tasks, tasks)
        self._scratch = max(self._scratch, whole_lines(scratch))

    def table(self, values: ArrayLike) -> int:
        """The address of a constant list of integers."""
        return self._keep(np.ascontiguousarray(values, np.int64))

    def counting(self, count: int) -> int:
        return self.table(np.arange(count))

    def constant(self, value: float, count: int) -> int:
        return self._keep(np.full(count, value, np.float32))

    @contextmanager
    def workspace(self, *counts: int) -> Iterator[list[int]]:
        """The addresses of so many floats, which the launches in the block share."""
        before = self._taken
        *starts, self._taken = accumulate(map(whole_lines, counts), initial=before)
        first = self._keep(self.shared.reserve(self._taken))
        yield [first + start * FLOAT_BYTES for start in starts]
        self._taken = before

    @contextmanager
    def packed(
        self,
        weights: Array,
        layout: Hashable,
        count: int,
        pack: Callable[["ProgramBuilder", int], None],
    ) -> Iterator[int]:
        """The address of `count` floats that `pack`, given that address, fills from the weights.

        Weights that are `lasting` are packed ahead of a run, and only if they have changed. Layers
        that share them and give equal `layout`s share the result.
        """
        if weights.lasting is None:
            with self.workspace(count) as (address,):
                pack(self, address)
                yield address
            return
        known = self.lasting.setdefault(weights.lasting, {})
        if not (packed := known.get(key := (address_of(weights), layout, count))):
            packing = ProgramBuilder(self.shared, self.per_thread, PackedWeights())
            values = aligned_zeros(count)
            pack(packing, values.ctypes.data)
            packed = known[key] = _Packed(values, packing.finish())
        self._watched[packed] = weights.lasting
        yield self._keep(packed.values)

    def finish(self) -> Program:
        members = max(1, min(threads.thread_count(), self._most_tasks))
        scratch = self._keep(self.per_thread.reserve(members * self._scratch))
        steps = self.table([*self._steps, (0, 0, self._total_tasks)])
        counters = self.table(np.zeros((1 + members) * SPACING))
        tasks = steps, self.table(self._arguments), self._total_tasks
        job = self.table([*tasks, members, counters, scratch, self._scratch])
        return functools.partial(self._run, job, members)

    def _run(self, job: int, members: int) -> None:
        for packed, weights in self._watched.items():
            version = weights.version()
            if version is None or version != packed.version:
                packed.version = None  # In case packing is cut short.
                packed.pack()
                packed.version = version
        thread_pool.run(job, members)  # Being a method keeps alive all that the job points to.

    def _keep(self, array: np.ndarray[Any, Any]) -> int:
        self._kept_alive.append(array)
        return array.ctypes.data
