"""A list of kernel launches and library calls, with their arguments packed ahead of time."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cuda import compiler, cublas, cudnn, driver, options, profiler
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.cublas import Matrix, PrivateCublas
from caffe_facade.backends.cuda.cudnn_engines import EngineConfig, RankingLookup, ranking_lookup
from caffe_facade.backends.cuda.driver import call
from caffe_facade.backends.cuda.memory import CudaMemory, ElasticWorkspace, affordable_bytes
from caffe_facade.backends.cuda.passes import Operands
from caffe_facade.backends.cuda.streams import Graph, Step
from caffe_facade.errors import DeviceError
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import FLOAT_BYTES, Program
from caffe_facade.util import glog

BLOCK_THREADS = 256
WARP_THREADS = 32
_MAX_BLOCKS = 8192  # Fills the largest GPU several times; kernels stride over the rest.

# A pointer or an integer, a float, or a struct of ints passed by value.
Argument = int | float | Sequence[int]


class Libraries:
    """The handles of one net. They are not the users', whose stream and modes may change."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.why_no_dnn = ""  # Once cuDNN has failed to start for this net.

    @functools.cached_property
    def blas(self) -> PrivateCublas:
        return PrivateCublas(self.context)

    @functools.cached_property
    def dnn(self) -> cudnn.Handle:
        with self.context.entered():
            return cudnn.Handle(self.context)

    @functools.cached_property
    def dnn_rankings(self) -> RankingLookup:
        return ranking_lookup(self.dnn)


class Resources:
    """What the programs of one net share."""

    def __init__(self, libraries: Libraries) -> None:
        self.libraries, self.context = libraries, libraries.context
        self._workspace = self._copies = CudaMemory(self.context, 0)
        self.dnn_workspace = ElasticWorkspace(self.context)

    def affordable_floats(self) -> int:
        """For an op that can do with a smaller `workspace`, and calls cuBLAS."""
        self.libraries.blas  # noqa: B018 (Its own memory is taken first, as it needs all of that.)
        return affordable_bytes(self.context, self._workspace) // FLOAT_BYTES

    def workspace(self, count: int) -> CudaMemory:
        self._workspace = self._grown(self._workspace, count)
        return self._workspace

    def room_for_copies(self, count: int) -> CudaMemory:
        self._copies = self._grown(self._copies, count)
        return self._copies

    def _grown(self, memory: CudaMemory, count: int) -> CudaMemory:
        if count <= memory.count:
            return memory
        # Programs keep the blocks that were outgrown. Powers of two bound their sum.
        return CudaMemory(self.context, 1 << (count - 1).bit_length())


class _Entry(NamedTuple):
    name: str  # For profiles.
    bind: Callable[[int], Step]  # Given the address of cuDNN's workspace.
    dnn_workspace_bytes: int | None = None  # None if it is not cuDNN's.


class ProgramBuilder:
    def __init__(self, resources: Resources) -> None:
        self.resources, self._context = resources, resources.context
        self._parts: list[_Entry | Callable[[ProgramBuilder], None]] = []
        self._kept_alive: list[CudaMemory] = []

    def add(self, step: Step, name: str) -> None:
        self._parts.append(_Entry(name, lambda _: step))

    def add_cudnn(self, engine: EngineConfig, addresses: Operands, bias: int = 0) -> None:
        bind = functools.partial(engine.bind, self.resources.libraries.dnn, addresses, bias)
        self._parts.append(_Entry(f"cuDNN {engine.task}", bind, engine.workspace_bytes))

    def defer(self, record: Callable[["ProgramBuilder"], None]) -> None:
        """For work that depends on the precision and on free memory, and may be recorded again."""
        self._parts.append(record)

    def launch(
        self, source: str, name: str, threads: int, *arguments: Argument, label: str = ""
    ) -> None:
        """Run a kernel of `source` with up to `threads` threads, in whole blocks."""
        if threads:
            step = Kernel(self._context, source, name).bind(threads, *arguments)
            self.add(step, f"{name} {label}" if label else name)

    def gemm(
        self,
        sizes: tuple[int, int, int],
        a: Matrix,
        b: Matrix,
        out: int,
        add: bool,
        batch: int = 1,
        in_bf16: bool = False,
    ) -> None:
        multiply = self.resources.libraries.blas.gemm
        step = functools.partial(multiply, sizes, a, b, out, add, batch, in_bf16)
        self.add(step, "cuBLAS GEMM {}x{}x{}".format(*sizes))

    def table(self, words: NDArray[np.int64]) -> int:
        """The address of a constant copy of `words` on the device."""
        floats = np.ascontiguousarray(words).reshape(-1).view(np.float32)
        self._kept_alive.append(memory := CudaMemory(self._context, floats.size))
        memory.upload(floats)
        return memory.address

    def workspace(self, count: int, is_for_copies: bool = False) -> int:
        """The address of `count` floats that one op's launches share. It can have both kinds."""
        reserve = self.resources.room_for_copies if is_for_copies else self.resources.workspace
        self._kept_alive.append(memory := reserve(count))
        return memory.address

    def expand(self) -> tuple[list[_Entry], list[CudaMemory]]:
        """Record the deferred work. Gives all the entries, and the memory that they use."""
        expanded = ProgramBuilder(self.resources)
        for part in self._parts:
            if isinstance(part, _Entry):
                expanded._parts.append(part)
            else:
                part(expanded)
        return cast(list[_Entry], expanded._parts), self._kept_alive + expanded._kept_alive

    def finish(self) -> Program:
        return _Program(self)


class _Program:
    """Is recorded again after a change of precision, or when cuDNN's workspace has moved."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder, self._resources = builder, builder.resources
        self._recording: _Recording | None = None
        with self._resources.context.entered():
            self._current()

    def __call__(self) -> None:
        with self._resources.context.entered():
            recording, _workspace = self._current()  # This reference keeps it for the run.
            recording.run()

    def _current(self) -> tuple["_Recording", CudaMemory | None]:
        workspace = self._resources.dnn_workspace.memory
        while self._recording is None or not self._recording.suits(workspace):
            self._recording = workspace = None  # So that their memory can be used again.
            precision, (entries, memory) = cublas.precision(), self._builder.expand()
            sizes = [e.dnn_workspace_bytes for e in entries if e.dnn_workspace_bytes is not None]
            if not sizes or (workspace := self._resources.dnn_workspace.at_least(max(sizes))):
                context = self._resources.context
                self._recording = _Recording(context, precision, entries, memory, workspace)
        return self._recording, workspace


class _Recording:
    """Launches its steps one by one on the first run, and as a graph from the second on."""

    def __init__(
        self,
        context: Context,
        precision: str,
        entries: Sequence[_Entry],
        kept_alive: list[CudaMemory],
        dnn_workspace: CudaMemory | None,
    ) -> None:
        self._context, self._precision, self._kept_alive = context, precision, kept_alive
        self._dnn_workspace = weakref.ref(dnn_workspace) if dnn_workspace else None
        self._names = [entry.name for entry in entries]
        self._steps = [e.bind(dnn_workspace.address if dnn_workspace else 0) for e in entries]
        self._may_capture = options.is_on(options.GRAPHS) and len(self._steps) > 1
        self._has_run = False  # Libraries load and allocate on first use, which a capture forbids.
        self._graph: Graph | None = None

    def suits(self, dnn_workspace: CudaMemory | None) -> bool:
        if self._dnn_workspace and not (dnn_workspace and self._dnn_workspace() is dnn_workspace):
            return False
        return self._precision == cublas.precision()

    def run(self) -> None:
        if profiler.is_on():
            profiler.run_timed(self._context, self._names, self._steps)
            return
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
            glog.warn_once(
                options.GRAPHS,
                f"A pass could not become a CUDA graph, so its kernels are launched one by one: "
                f"{error}\n{options.GRAPHS}=0 chooses that, without this warning.",
            )


class Kernel:
    """A loaded kernel, for any stream. It is launched with the context current."""

    def __init__(self, context: Context, source: str, name: str) -> None:
        self._name, self._function = name, _function(context, source, name)

    def bind(self, threads: int, *arguments: Argument) -> Step:
        blocks = min(_MAX_BLOCKS, ceil_div(threads, BLOCK_THREADS))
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
