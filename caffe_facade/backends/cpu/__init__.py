"""The CPU back end: Numba kernels, run by a small pool of threads."""

import functools
from collections.abc import Callable
from typing import ClassVar

from caffe_facade.ops.array import DType
from caffe_facade.ops.protocol import DeviceMemory, Engine, Preferences
from caffe_facade.util.fork_safety import undisturbed

_PREFERENCES = [Preferences(DType.FLOAT32, True, bf16) for bf16 in (False, True)]


class CpuDevice:
    is_host: ClassVar[bool] = True
    wants_bf16 = False

    def preferences(self) -> Preferences:
        return _PREFERENCES[self.wants_bf16]

    def allocate(self, count: int) -> DeviceMemory:
        raise TypeError("the CPU has no memory apart from the host's")

    def new_engine(self) -> Engine:
        return _engine_class()()

    def synchronize(self) -> None:
        """Programs have finished when they return."""


@functools.cache
def _engine_class() -> Callable[[], Engine]:
    """Numba is slow to import, so it waits for the first pass."""
    with undisturbed():
        from caffe_facade.backends.cpu.ops import CpuEngine
    return CpuEngine


CPU = CpuDevice()
