"""Compares a cuDNN engine with the built-in kernels, before it is trusted with a net."""

from math import prod, sqrt

import numpy as np

from caffe_facade.backends.cuda import convolution, cublas
from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.cudnn_engines import Engine
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.backends.cuda.passes import Operands, Pass, Task
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.errors import DeviceError

# Shares of the largest result. Float32's are below TF32's error, so they check the precision too.
_TF32_TOLERANCE, _SHORT_SUM_TOLERANCE, _LONG_SUM_TOLERANCE = 1e-2, 1e-5, 1e-4
_COMPARING_THREADS = 2**15

# For the whole process, as later nets repeat the same shapes. An engine that passed has "".
_complaints: dict[tuple[object, ...], str] = {}


def check(libraries: Libraries, engine: Engine) -> None:
    """Raise `DeviceError` unless the engine gives the built-in result. Each is tried only once.

    `OutOfMemory` says nothing about the engine, so it is not remembered.
    """
    key = libraries.context, engine.task, engine.rank, engine.number, cublas.allows_tf32()
    if key not in _complaints:
        try:
            _complaints[key] = _complaint_about(libraries, engine)
        except OutOfMemory:
            raise
        except DeviceError as error:
            _complaints[key] = str(error)
    if _complaints[key]:
        raise DeviceError(_complaints[key])


def _complaint_about(libraries: Libraries, engine: Engine) -> str:
    """The very plan is run, at its full size, on random data. A net's own might well be zeros."""
    task, context = engine.task, libraries.context
    operands = [CudaMemory(context, count) for count in task.counts]
    addresses = Operands(*(memory.address for memory in operands))
    result = Operands._fields.index(task.result)
    actual, expected = operands[result], CudaMemory(context, operands[result].count)
    threads = min(_COMPARING_THREADS, actual.count)
    extremes = CudaMemory(context, 2 * threads)

    program, source = ProgramBuilder(Resources(libraries)), kernel_source("trial")
    # Both results start with the same noise, which is to be added to, or else ignored.
    for seed, memory in [*enumerate(operands), (result, expected)]:
        program.launch(source, "scramble", memory.count, memory.address, memory.count, seed)
    convolution.record(program, task, addresses._replace(**{task.result: expected.address}))
    program.add_cudnn(engine, addresses)
    arrays = actual.address, expected.address, extremes.address
    program.launch(source, "find_extremes", threads, *arrays, actual.count, threads)
    program.finish()()

    extremes.download(found := np.empty((2, threads), np.float32))
    difference, largest = found.max(axis=1)
    # Operands are of order 1, so a lone result may be near 0 only by cancellation.
    if difference <= _tolerance(task) * max(largest, 0.1):
        return ""
    return f"it differs from the built-in result by {difference:.3g}, in {largest:.3g} at most."


def _tolerance(task: Task) -> float:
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
