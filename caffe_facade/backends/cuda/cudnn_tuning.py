"""Times cuDNN's engines and the built-in kernels for a pass, and keeps the winner on disk."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice

from caffe_facade.backends.cache import cache_folder, digest, store
from caffe_facade.backends.cuda import convolution, cublas, cudnn
from caffe_facade.backends.cuda.compiler import C_TYPES, kernel_source
from caffe_facade.backends.cuda.cudnn_choice import Chooser
from caffe_facade.backends.cuda.cudnn_engines import EngineConfig
from caffe_facade.backends.cuda.memory import CudaMemory, sparing_workspaces
from caffe_facade.backends.cuda.passes import Operands, Task
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.backends.cuda.streams import Event

_MAX_CANDIDATES, _ROUNDS = 10, 5
_AMPLE_BYTES = 2**30
_BUILT_IN = "built-in"


def fastest(libraries: Libraries, chooser: Chooser, task: Task) -> EngineConfig | None:
    """None stands for the built-in kernels. Raises `OutOfMemory` if there is no room to time."""
    room = min(chooser.workspace_limit, _AMPLE_BYTES)  # A winner for lack of room is kept apart.
    key = cudnn.describe_device(libraries.context), cublas.precision(), repr(task), room
    folder = cache_folder("cuda", "engines-cudnn-{}.{}".format(*cudnn.version()))
    path, kept = folder / digest(repr(key)), None
    with suppress(OSError):
        kept = path.read_bytes().decode(errors="replace")
    if kept == _BUILT_IN:
        return None
    if engine := next(chooser.candidates(task, lambda engine: _name(engine) == kept), None):
        return engine
    engines = [*islice(chooser.candidates(task, lambda engine: True), _MAX_CANDIDATES), None]
    with sparing_workspaces():
        winner = min(engines, key=_timer(libraries, task))
    store(path, _name(winner).encode())
    return winner


def _name(engine: EngineConfig | None) -> str:
    if engine is None:
        return _BUILT_IN
    return f"engine {engine.number}, ranked {engine.rank[1]} by heuristic {engine.rank[0].name}"


def _timer(libraries: Libraries, task: Task) -> Callable[[EngineConfig | None], float]:
    """On random operands, since tensor cores run faster on zeros."""
    context = libraries.context
    operands = [CudaMemory(context, count) for count in (*task.counts, task.shape.out_channels)]
    program = ProgramBuilder(Resources(libraries))
    source = kernel_source("trial", T=C_TYPES[task.dtype])
    for seed, memory in enumerate(operands):
        program.launch(source, "scramble", memory.count, memory.address, memory.count, seed)
    program.finish()()
    return partial(_milliseconds, libraries, task, operands)


def _milliseconds(
    libraries: Libraries, task: Task, operands: list[CudaMemory], engine: EngineConfig | None
) -> float:
    *addresses, bias = (memory.address for memory in operands)
    builder, context = ProgramBuilder(Resources(libraries)), libraries.context
    if engine:
        builder.add_cudnn(engine, Operands(*addresses), bias)
    else:
        convolution.record(builder, task, Operands(*addresses))
    program, times = builder.finish(), []
    for _ in range(_ROUNDS):  # The first two load the kernels and capture them.
        start, end = Event(context, timed=True), Event(context, timed=True)
        start.record(context.stream)
        program()
        end.record(context.stream)
        end.wait()
        times.append(end.milliseconds_since(start))
    return min(times)
