"""A list of kernel launches that the thread team runs in a single call."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade.backends.cpu import team
from caffe_facade.backends.cpu.kernels.runner import COUNTER_WORDS, take_tasks
from caffe_facade.backends.cpu.memory import aligned_zeros, whole_lines
from caffe_facade.backends.protocol import FLOAT_BYTES, HostArray, Program

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Workspace:
    """Memory whose contents last for one op. Programs keep the block that they were given."""

    def __init__(self) -> None:
        self._block = aligned_zeros(0)

    def reserve(self, count: int) -> HostArray:
        if count > self._block.size:
            # Doubling bounds the outgrown blocks, and pages that nobody touches cost nothing.
            self._block = aligned_zeros(max(count, 2 * self._block.size))
        return self._block


@dataclass
class ProgramBuilder:
    shared: Workspace
    per_thread: Workspace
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
        self._arguments += [_float_bits(a) if isinstance(a, float) else a for a in arguments]
        self._total_tasks += tasks
        self._most_tasks = max(self._most_tasks, tasks)
        self._scratch = max(self._scratch, whole_lines(scratch))

    def table(self, values: ArrayLike) -> int:
        """The address of a constant list of integers."""
        return self._keep(np.ascontiguousarray(values, np.int64))

    def workspace(self, count: int) -> int:
        """The address of `count` floats that one op's launches share."""
        return self._keep(self.shared.reserve(count))

    def finish(self) -> Program:
        members = max(1, min(team.thread_count(), self._most_tasks))
        scratch = self._keep(self.per_thread.reserve(members * self._scratch))
        steps = self.table([*self._steps, (0, 0, self._total_tasks)])
        return _CpuProgram(
            [scratch + member * self._scratch * FLOAT_BYTES for member in range(members)],
            (steps, self.table(self._arguments), self._total_tasks),
            self._kept_alive,
        )

    def _keep(self, array: np.ndarray[Any, Any]) -> int:
        self._kept_alive.append(array)
        return array.ctypes.data


class _CpuProgram:
    def __init__(self, scratches: Sequence[int], tasks: tuple[int, int, int], memory: object):
        self._scratches, self._tasks, self._memory = scratches, tasks, memory
        self._take_tasks = _ENTRY(take_tasks.address)
        self._give_way = team.give_way_address()

    def __call__(self) -> None:
        # Counters are new for each run, as a helper may still arrive for an earlier one.
        counters = (ctypes.c_int64 * COUNTER_WORDS)()
        team.TEAM.run(functools.partial(self._join, counters), len(self._scratches))

    def _join(self, counters: "ctypes.Array[ctypes.c_int64]", member: int) -> None:
        arguments = (ctypes.c_int64 * 5)(*self._tasks, ctypes.addressof(counters), self._give_way)
        self._take_tasks(member, self._scratches[member], arguments)


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
