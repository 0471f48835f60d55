"""Gives a convolution to cuDNN, by an algorithm that has agreed with the built-in path."""

import functools
from dataclasses import replace

import numpy as np

from caffe_facade.backends.cuda import convolution, cublas, cudnn, options
from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.backends.cuda.passes import Epilogue, Operands, Task
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.backends.loops import ceil_div
from caffe_facade.backends.protocol import FLOAT_BYTES
from caffe_facade.errors import DeviceError

WORKSPACE_BYTES = 2**28
TRIAL_FLOATS = 2**25  # A batch whose inputs and outputs come to more is tried on fewer images.
# Shares of the largest result. The first is below TF32's error, so it also checks the precision.
_FLOAT32_TOLERANCE, _TF32_TOLERANCE = 1e-4, 1e-2
_ALIGNMENT = 16  # As in the trial. cuDNN may refuse less, or choose another kernel.
_COMPARING_THREADS = 4096

# For the whole process, as a solver's nets and later ones repeat the same shapes.
_choices: dict[tuple[Context, Task, bool], int | None] = {}
_unusable: set[Context] = set()


def record(task: Task, addresses: Operands, epilogue: Epilogue, program: ProgramBuilder) -> None:
    """By cuDNN if it can be trusted with this task at the present precision, else built in."""
    with program.libraries.context.entered():
        given = _suits_cudnn(task, addresses) and _try_cudnn(program, task, addresses)
    if given:
        convolution.finish_outputs(program, task.shape, addresses.y, epilogue)
    else:
        convolution.record(program, task, addresses, epilogue)


def _suits_cudnn(task: Task, addresses: Operands) -> bool:
    aligned = not any(address % _ALIGNMENT for address in addresses)
    return options.is_on(options.CUDNN) and aligned and 1 <= len(task.shape.kernel) <= 3


def _try_cudnn(program: ProgramBuilder, task: Task, addresses: Operands) -> bool:
    libraries, tf32 = program.libraries, cublas.allows_tf32()
    if not _has_cudnn(libraries):
        return False
    key = libraries.context, task, tf32
    try:
        if key not in _choices:
            _choices[key] = _choose(libraries, task, tf32)
        if (algorithm := _choices[key]) is None:
            return False
        _record_cudnn(program, cudnn.Problem(task, tf32), algorithm, addresses)
    except DeviceError as error:
        _choices[key] = None
        options.warn_once(
            task.kind.name,
            f"cuDNN is dropped for the {task.kind.value} of {task.shape}: {error} The built-in "
            "kernels do that, and the same for any other shape that fails, with no more warnings.",
        )
        return False
    return True


def _has_cudnn(libraries: Libraries) -> bool:
    if libraries.context in _unusable:
        return False
    try:
        return bool(libraries.dnn)
    except DeviceError as error:
        _unusable.add(libraries.context)
        options.warn_once(
            options.CUDNN,
            f"Convolutions use the built-in kernels, and not cuDNN: {error} "
            f"{options.CUDNN}=0 chooses that, without this warning.",
        )
        return False


def _choose(libraries: Libraries, task: Task, tf32: bool) -> int | None:
    """The best algorithm that passes, or None if none fits. Raises if all that fit fail."""
    dnn, problem = libraries.dnn, cudnn.Problem(task, tf32)
    sizes = {n: dnn.workspace_bytes(problem, n) for n in dnn.algorithms(problem)}
    fitting = [n for n, size in sizes.items() if size is not None and size <= WORKSPACE_BYTES]
    if not fitting:
        return None
    trial = _Trial(libraries, task, tf32)
    for algorithm in fitting:
        if not (complaint := trial.complaint_about(algorithm)):
            return algorithm
    raise DeviceError(complaint)


def _record_cudnn(
    program: ProgramBuilder, problem: cudnn.Problem, algorithm: int, addresses: Operands
) -> None:
    dnn = program.libraries.dnn
    size = dnn.workspace_bytes(problem, algorithm)
    if size is None or size > WORKSPACE_BYTES:
        raise DeviceError(f"its algorithm {algorithm} does not suit this batch size.")
    workspace = program.workspace(ceil_div(size, FLOAT_BYTES)), size
    program.add(functools.partial(dnn.convolve, problem, algorithm, workspace, addresses))


class _Trial:
    """Random operands and the built-in result for them. A net's own might well be zeros."""

    def __init__(self, libraries: Libraries, task: Task, tf32: bool) -> None:
        images = task.shape.images
        images = min(images, max(1, TRIAL_FLOATS * images // (task.counts.x + task.counts.y)))
        task = task._replace(shape=replace(task.shape, images=images))
        self._problem = cudnn.Problem(task, tf32)
        self._tolerance = _TF32_TOLERANCE if tf32 else _FLOAT32_TOLERANCE
        self._resources, context = Resources(libraries), libraries.context
        self._operands = [CudaMemory(context, count) for count in task.counts]
        self._addresses = Operands(*(memory.address for memory in self._operands))
        self._seed = Operands._fields.index(task.result)
        self._actual = self._operands[self._seed]
        self._expected = CudaMemory(context, self._actual.count)
        self._extremes = CudaMemory(context, 2 * min(_COMPARING_THREADS, self._actual.count))
        program = ProgramBuilder(self._resources)
        for seed, memory in enumerate(self._operands):
            _scramble(program, self._expected if memory is self._actual else memory, seed)
        reference = self._addresses._replace(**{task.result: self._expected.address})
        convolution.record(program, task, reference)
        program.finish()()

    def complaint_about(self, algorithm: int) -> str:
        """Empty if it gives the built-in result."""
        program, threads = ProgramBuilder(self._resources), self._extremes.count // 2
        extremes = np.empty((2, threads), np.float32)
        try:
            _scramble(program, self._actual, self._seed)  # To be added to, or else ignored.
            _record_cudnn(program, self._problem, algorithm, self._addresses)
            arrays = self._actual.address, self._expected.address, self._extremes.address
            arguments = *arrays, self._actual.count, threads
            program.launch(kernel_source("trial"), "find_extremes", threads, *arguments)
            program.finish()()
            self._extremes.download(extremes)
        except DeviceError as error:
            return str(error)
        difference, largest = extremes.max(axis=1)
        # Operands are of order 1, so a lone result may be near 0 only by cancellation.
        if difference <= self._tolerance * max(largest, 0.1):
            return ""
        return f"it differs from the built-in result by {difference:.3g}, in {largest:.3g} at most."


def _scramble(program: ProgramBuilder, memory: CudaMemory, seed: int) -> None:
    arguments = memory.address, memory.count, seed
    program.launch(kernel_source("trial"), "scramble", memory.count, *arguments)
