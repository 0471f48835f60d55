"""A list of kernel launches and library calls, with their arguments packed ahead of time."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cuda import compiler, cublas, driver, options
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.cublas import Matrix, PrivateCublas
from caffe_facade.backends.cuda.cudnn import Cudnn
from caffe_facade.backends.cuda.driver import call
from caffe_facade.backends.cuda.graphs import Graph, Step
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.backends.loops import ceil_div
from caffe_facade.backends.protocol import Program
from caffe_facade.errors import DeviceError

BLOCK_THREADS = 256
WARP_THREADS = 32
_MOST_BLOCKS = 8192  # Fills the largest GPU several times; kernels stride over the rest.

# A pointer or an integer, a float, or a struct of ints passed by value.
Argument = int | float | Sequence[int]


class Libraries:
    """The handles of one net. They are not the users', whose stream and modes may change."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @functools.cached_property
    def blas(self) -> PrivateCublas:
        return PrivateCublas(self.context)

    @functools.cached_property
    def dnn(self) -> Cudnn:
        with self.context.entered():
            return Cudnn(self.context)


class Resources:
    """What the programs of one net share."""

    def __init__(self, libraries: Libraries) -> None:
        self.libraries, self.context = libraries, libraries.context
        self._workspace = CudaMemory(self.context, 0)

    def workspace(self, count: int) -> CudaMemory:
        if count > self._workspace.count:
            # Programs keep the blocks that were outgrown. Powers of two bound their sum.
            self._workspace = CudaMemory(self.context, 1 << (count - 1).bit_length())
        return self._workspace


class _ForEachPrecision:
    """A part of a program that is recorded when a precision first needs it."""

    def __init__(self, resources: Resources, record: Callable[["ProgramBuilder"], None]) -> None:
        self._resources, self._record = resources, record
        self._recorded: dict[bool, ProgramBuilder] = {}

    def steps(self) -> list[Step]:
        if (tf32 := cublas.allows_tf32()) not in self._recorded:
            self._record(builder := ProgramBuilder(self._resources))
            self._recorded[tf32] = builder
        return self._recorded[tf32].steps()


class ProgramBuilder:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._context = resources, resources.context
        self.libraries = resources.libraries
        self._parts: list[Step | _ForEachPrecision] = []
        self._kept_alive: list[CudaMemory] = []

    def add(self, step: Step) -> None:
        self._parts.append(step)

    def for_each_precision(self, record: Callable[["ProgramBuilder"], None]) -> None:
        self._parts.append(_ForEachPrecision(self._resources, record))

    def launch(self, source: str, name: str, threads: int, *arguments: Argument) -> None:
        """Run a kernel of `source` with up to `threads` threads, in whole blocks."""
        if threads:
            self.add(Kernel(self._context, source, name).bind(threads, *arguments))

    def gemm(
        self, sizes: tuple[int, int, int], a: Matrix, b: Matrix, out: int, add: bool, batch: int = 1
    ) -> None:
        self.add(functools.partial(self.libraries.blas.gemm, sizes, a, b, out, add, batch))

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

    def steps(self) -> list[Step]:
        """For the present precision. They are valid while this builder lives."""
        steps: list[Step] = []
        for part in self._parts:
            steps += part.steps() if isinstance(part, _ForEachPrecision) else [part]
        return steps

    def finish(self) -> Program:
        return _Program(self._context, self)


class _Program:
    """Launches its steps one by one on the first run, and as a graph from the second on."""

    def __init__(self, context: Context, builder: ProgramBuilder) -> None:
        self._context, self._builder = context, builder
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._tf32, self._steps = cublas.allows_tf32(), self._builder.steps()
        self._may_capture = options.is_on(options.GRAPHS) and len(self._steps) > 1
        self._has_run = False  # Libraries load and allocate on first use, which a capture forbids.
        self._graph: Graph | None = None

    def __call__(self) -> None:
        with self._context.entered():
            if self._tf32 != cublas.allows_tf32():
                self._start_afresh()
            if self._has_run and self._may_capture:
                self._capture()
            if self._graph:
                self._graph.launch(self._context.stream)
                return
            for step in self._steps:
                step(self._context.stream)
            self._has_run = True

    def _capture(self) -> None:
        try:
            with self._context.kept_quiet() as quiet:
                if quiet:  # Or else the next run tries again.
                    self._may_capture = False
                    self._graph = Graph(self._context, self._steps)
        except DeviceError as error:
            options.warn_once(
                options.GRAPHS,
                f"A pass could not become a CUDA graph, so its kernels are launched one by one: "
                f"{error}\n{options.GRAPHS}=0 chooses that, without this warning.",
            )


class Kernel:
    """A loaded kernel, for any stream. It is launched with the context current."""

    def __init__(self, context: Context, source: str, name: str) -> None:
        self._name, self._function = name, _function(context, source, name)

    def bind(self, threads: int, *arguments: Argument) -> Step:
        blocks = min(_MOST_BLOCKS, ceil_div(threads, BLOCK_THREADS))
        return _Launch(self._name, self._function, blocks, arguments)

    def launch(self, stream: Any, threads: int, *arguments: Argument) -> None:
        self.bind(threads, *arguments)(stream)


class _Launch:
    def __init__(
        self, name: str, function: Any, blocks: int, arguments: Sequence[Argument]
    ) -> None:
        self._name = name
        self._values = [_c_value(argument) for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        self._launch = functools.partial(
            driver.api().cuLaunchKernel, function, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0
        )

    def __call__(self, stream: Any) -> None:
        (status,) = self._launch(stream, ctypes.addressof(self._pointers), 0)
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
