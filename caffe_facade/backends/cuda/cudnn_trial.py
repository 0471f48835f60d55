"""Compares a cuDNN engine with the built-in kernels, before it is trusted with a net."""

from dataclasses import replace
from math import prod, sqrt

import numpy as np

from caffe_facade.backends.cuda import convolution, cublas
from caffe_facade.backends.cuda.compiler import C_TYPES, kernel_source
from caffe_facade.backends.cuda.cudnn_engines import EngineConfig
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.memory import CudaMemory, sparing_workspaces
from caffe_facade.backends.cuda.passes import NO_EPILOGUE, EpilogueArguments, Operands, Pass, Task
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.errors import DeviceError
from caffe_facade.ops.array import DType, packed

MISMATCH = "it differs from the built-in result"
# Shares of the largest result. Float32's are below TF32's error, so they check the precision too.
_TF32_TOLERANCE, _SHORT_SUM_TOLERANCE, _LONG_SUM_TOLERANCE = 1e-2, 1e-5, 1e-4
_BF16_TOLERANCE = 2e-2  # Both results are rounded to 8 bits.
_COMPARING_THREADS = 2**15

# For the whole process, as later nets repeat the same shapes. An engine that agreed has "".
_mismatches: dict[tuple[object, ...], str] = {}


def check(libraries: Libraries, engine: EngineConfig) -> None:
    """Raise `DeviceError` unless the engine gives the built-in result.

    Only a comparison is remembered. A call that failed may have lacked memory, whatever it said.
    """
    key = libraries.context, engine.task, engine.rank, engine.number, cublas.precision()
    if key not in _mismatches:
        with sparing_workspaces():
            _mismatches[key] = _mismatch_at_largest_batch(libraries, engine)
    if _mismatches[key]:
        raise DeviceError(_mismatches[key])


def _mismatch_at_largest_batch(libraries: Libraries, engine: EngineConfig) -> str:
    """The very plan is tried if there is room, and else the same engine on fewer images.

    A trial needs more memory than the real pass, and that should not change what is chosen.
    """
    task, shortage = engine.task, ""
    for halvings in range(task.shape.images.bit_length()):
        smaller = task._replace(shape=replace(task.shape, images=task.shape.images >> halvings))
        candidates = libraries.dnn_rankings(smaller) if halvings else [engine]
        if tried := next((c for c in candidates if c.number == engine.number), None):
            try:
                return _mismatch(libraries, tried)
            except OutOfMemory as error:
                shortage = str(error)
    raise OutOfMemory(f"There is no room to try an engine. {shortage}")


def _mismatch(libraries: Libraries, engine: EngineConfig) -> str:
    """On random data, as a net's own might well be zeros. Empty if the results agree."""
    task, context = engine.task, libraries.context
    operands = [CudaMemory(context, count) for count in task.counts]
    addresses = Operands(*(memory.address for memory in operands))
    result = Operands._fields.index(task.result)
    actual, expected = operands[result], CudaMemory(context, operands[result].count)
    threads = min(_COMPARING_THREADS, actual.count)
    extremes = CudaMemory(context, 2 * threads)

    program = ProgramBuilder(Resources(libraries))
    source = kernel_source("trial", T=C_TYPES[task.dtype])
    # Both results start with the same noise, which is to be added to, or else ignored.
    for seed, memory in [*enumerate(operands), (result, expected)]:
        program.launch(source, "scramble", memory.count, memory.address, memory.count, seed)
    bias, epilogue = 0, NO_EPILOGUE
    if task.adds_bias:
        values = np.linspace(-4, 4, task.shape.out_channels, dtype=np.float32).round()
        values[1:2] = np.nan  # A ReLU that made this 0 would hide a net's divergence.
        words = packed(values, task.dtype)
        bias, plain = (
            program.table(np.resize(x, 2 * x.size).view(np.int64)) for x in (words, values)
        )
        epilogue = EpilogueArguments(bias=plain, rectify=task.rectifies)
    convolution.record(
        program, task, addresses._replace(**{task.result: expected.address}), epilogue
    )
    program.add_cudnn(engine, addresses, bias)
    arrays = actual.address, expected.address, extremes.address
    program.launch(source, "find_extremes", threads, *arrays, actual.count, threads)
    program.finish()()

    extremes.download(found := np.empty((2, threads), np.float32))
    difference, largest = found.max(axis=1)
    # Operands are of order 1, so a lone result may be near 0 only by cancellation.
    if difference <= _tolerance(task) * max(largest, 0.1):
        return ""
    return f"{MISMATCH} by {difference:.3g}, in {largest:.3g} at most."


def _tolerance(task: Task) -> float:
    if task.dtype is DType.BFLOAT16:
        return _BF16_TOLERANCE
    if cublas.allows_tf32():
        return _TF32_TOLERANCE
    shape = task.shape
    terms = {
        Pass.FORWARD: shape.fan_in,
        Pass.INPUT_GRAD: shape.group_outputs * prod(shape.kernel),
        Pass.WEIGHT_GRAD: shape.images * prod(shape.out_size),
    }[task.kind]
    # The rounding error of a sum that is added in order grows as the root of its length.
    rounding = float(np.finfo(np.float32).eps) * sqrt(terms)
    return min(max(_SHORT_SUM_TOLERANCE, rounding), _LONG_SUM_TOLERANCE)
