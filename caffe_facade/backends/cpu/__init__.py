"""The CPU back end: Numba kernels and BLAS, run by a small team of threads."""

from typing import ClassVar

from caffe_facade.backends.protocol import DeviceMemory, Engine


class CpuDevice:
    is_host: ClassVar[bool] = True

    def allocate(self, count: int) -> DeviceMemory:
        raise TypeError("the CPU has no memory apart from the host's")

    def new_engine(self) -> Engine:
        # Numba and SciPy take most of a second to import, so they wait for the first pass.
        from caffe_facade.backends.cpu.ops import CpuEngine

        return CpuEngine()

    def synchronize(self) -> None:
        """Programs have finished when they return."""


CPU = CpuDevice()
