"""A list of kernel launches that the thread team runs in a single call."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe_facade.backends.cpu import team
from caffe_facade.backends.cpu.kernels.runner import SPACING
from caffe_facade.backends.cpu.memory import aligned_zeros, whole_lines
from caffe_facade.backends.protocol import HostArray, Program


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
        counters = self.table(np.zeros((1 + members) * SPACING))
        tasks = steps, self.table(self._arguments), self._total_tasks
        job = self.table([*tasks, members, counters, scratch, self._scratch])
        return functools.partial(self._run, job, members)

    def _run(self, job: int, members: int) -> None:
        team.run(job, members)  # Being a method keeps alive all that the job points to.

    def _keep(self, array: np.ndarray[Any, Any]) -> int:
        self._kept_alive.append(array)
        return array.ctypes.data


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
