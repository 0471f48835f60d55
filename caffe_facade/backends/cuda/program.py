"""A list of kernel launches and cuBLAS calls, with their arguments packed ahead of time."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cuda import compiler, driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.cublas import Cublas, Matrix
from caffe_facade.backends.cuda.driver import call
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.backends.loops import ceil_div
from caffe_facade.backends.protocol import Program

BLOCK_THREADS = 256
WARP_THREADS = 32
_MOST_BLOCKS = 8192  # Fills the largest GPU several times; kernels stride over the rest.

# A pointer or an integer, a float, or a struct of ints passed by value.
Argument = int | float | Sequence[int]


class Resources:
    """What the programs of one net share."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._workspace = CudaMemory(context, 0)

    @functools.cached_property
    def blas(self) -> Cublas:
        # Not the users' handle, whose stream and modes they may change.
        handle = Cublas(self.context)
        handle.move_to_runtime_stream()
        return handle

    def workspace(self, count: int) -> CudaMemory:
        if count > self._workspace.count:
            # Programs keep the blocks that were outgrown. Powers of two bound their sum.
            self._workspace = CudaMemory(self.context, 1 << (count - 1).bit_length())
        return self._workspace


class ProgramBuilder:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._context = resources, resources.context
        self._steps: list[Callable[[], None]] = []
        self._kept_alive: list[CudaMemory] = []

    def launch(self, source: str, name: str, threads: int, *arguments: Argument) -> None:
        """Run a kernel of `source` with up to `threads` threads, in whole blocks."""
        if threads:
            kernel = Kernel(self._context, source, name)
            self._steps.append(kernel.bind(self._context.stream, threads, *arguments))

    def gemm(
        self, sizes: tuple[int, int, int], a: Matrix, b: Matrix, out: int, add: bool, batch: int = 1
    ) -> None:
        blas = self._resources.blas
        self._steps.append(functools.partial(blas.gemm, sizes, a, b, out, add, batch))

    def table(self, words: NDArray[np.int64]) -> int:
        """The address of a constant copy of `words` on the device."""
        floats = np.ascontiguousarray(words).reshape(-1).view(np.float32)
        self._kept_alive.append(memory := CudaMemory(self._context, floats.size))
        memory.upload(floats)
        return memory.address

    def workspace(self, count: int) -> int:
        """The address of `count` floats that one op's launches share."""
        self._kept_alive.append(memory := self._resources.workspace(count))
        return memory.address

    def finish(self) -> Program:
        return self._run

    def _run(self) -> None:
        with self._context.entered():
            for step in self._steps:
                step()


class Kernel:
    """A loaded kernel, for any stream. It is launched with the context current."""

    def __init__(self, context: Context, source: str, name: str) -> None:
        self._name, self._function = name, _function(context, source, name)

    def bind(self, stream: Any, threads: int, *arguments: Argument) -> Callable[[], None]:
        blocks = min(_MOST_BLOCKS, ceil_div(threads, BLOCK_THREADS))
        return _Launch(self._name, self._function, blocks, stream, arguments)

    def launch(self, stream: Any, threads: int, *arguments: Argument) -> None:
        self.bind(stream, threads, *arguments)()


class _Launch:
    def __init__(
        self, name: str, function: Any, blocks: int, stream: Any, arguments: Sequence[Argument]
    ) -> None:
        self._name = name
        self._values = [_c_value(argument) for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        self._launch = functools.partial(
            driver.api().cuLaunchKernel,
            *(function, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream),
            *(ctypes.addressof(self._pointers), 0),
        )

    def __call__(self) -> None:
        (status,) = self._launch()
        if status:
            raise driver.failure(f"Launching {self._name}", status)


def _c_value(argument: Argument) -> Any:
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, int):
        # The driver copies as many bytes as the parameter has, and the low ones come first.
        return ctypes.c_int64(argument)
    return (ctypes.c_int * len(argument))(*argument)


@functools.cache
def _function(context: Context, source: str, name: str) -> Any:
    with context.entered():
        return call("cuModuleGetFunction", _module(context, source), name.encode())


@functools.cache
def _module(context: Context, source: str) -> Any:
    major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return call("cuModuleLoadData", compiler.cubin(source, 10 * major + minor))
