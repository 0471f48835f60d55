"""A list of kernel launches that the thread pool runs in a single call."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade.backends.cpu import thread_pool, threads
from caffe_facade.backends.cpu.kernels.runner import SPACING
from caffe_facade.backends.cpu.memory import aligned_zeros, whole_lines
from caffe_facade.ops.array import Versioned
from caffe_facade.ops.protocol import FLOAT_BYTES, HostArray, Program


class Workspace:
    """Memory whose contents last for one op. Programs keep the block that they were given."""

    def __init__(self) -> None:
        self._block = aligned_zeros(0)

    def reserve(self, count: int) -> HostArray:
        if count > self._block.size:
            # Doubling bounds the outgrown blocks, and pages that nobody touches cost nothing.
            self._block = aligned_zeros(max(count, 2 * self._block.size))
        return self._block


class Weights(NamedTuple):
    address: int
    owner: Versioned | None = None  # Given if they seldom change, so that packing them lasts.


class _Packed:
    """Weights in a kernel's own layout, which all programs of an engine share."""

    def __init__(self, count: int) -> None:
        self.values, self.is_stale = aligned_zeros(count), np.ones(1, np.int64)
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
    _scratch: int = 0

    def launch(self, kernel: int, tasks: int, *arguments: int | float, scratch: int = 0) -> None:
        """Run tasks 0 to `tasks` - 1 in any order, each with `scratch` floats of its own."""
        if tasks == 0:
            return
        self._steps.append((kernel, len(self._arguments), self._total_tasks))
        self._arguments += map(as_word, arguments)
        self._total_tasks += tasks
        self._most_tasks = max(self._most_tasks, tasks)
        self._scratch = max(self._scratch, whole_lines(scratch))

    def table(self, values: ArrayLike) -> int:
        """The address of a constant list of integers."""
        return self._keep(np.ascontiguousarray(values, np.int64))

    def constant(self, value: float, count: int) -> int:
        return self._keep(np.full(count, value, np.float32))

    def workspace(self, count: int) -> int:
        """The address of `count` floats that one op's launches share."""
        return self._keep(self.shared.reserve(count))

    def workspaces(self, *counts: int) -> list[int]:
        """The addresses of several such blocks, which do not overlap."""
        *starts, total = accumulate(map(whole_lines, counts), initial=0)
        first = self.workspace(total)
        return [first + start * FLOAT_BYTES for start in starts]

    def packed(
        self, weights: Weights, layout: Hashable, count: int, after: int = 0
    ) -> tuple[int, int]:
        """Room for weights in some layout, and the address of a word that says to pack them.

        Layers that share the weights and give equal `layout`s share the room. Unless the weights
        last, it is in the workspace, `after` so many floats.
        """
        if weights.owner is None:
            return self.workspaces(after, count)[1], self.table([1])
        known = self.lasting.setdefault(weights.owner, {})
        packed = known[layout, count] = known.get((layout, count)) or _Packed(count)
        self._watched[packed] = weights.owner
        return self._keep(packed.values), self._keep(packed.is_stale)

    def finish(self) -> Program:
        members = max(1, min(threads.thread_count(), self._most_tasks))
        scratch = self._keep(self.per_thread.reserve(members * self._scratch))
        steps = self.table([*self._steps, (0, 0, self._total_tasks)])
        counters = self.table(np.zeros((1 + members) * SPACING))
        tasks = steps, self.table(self._arguments), self._total_tasks
        job = self.table([*tasks, members, counters, scratch, self._scratch])
        return functools.partial(self._run, job, members)

    def _run(self, job: int, members: int) -> None:
        versions = {packed: owner.version() for packed, owner in self._watched.items()}
        for packed, version in versions.items():
            packed.is_stale[0] = version is None or version != packed.version
            packed.version = None  # In case this run is cut short.
        thread_pool.run(job, members)  # Being a method keeps alive all that the job points to.
        for packed, version in versions.items():
            packed.version = version

    def _keep(self, array: np.ndarray[Any, Any]) -> int:
        self._kept_alive.append(array)
        return array.ctypes.data


def as_word(argument: int | float) -> int:
    """A kernel takes a float as its float32 bits."""
    return int(np.float32(argument).view(np.uint32)) if isinstance(argument, float) else argument
