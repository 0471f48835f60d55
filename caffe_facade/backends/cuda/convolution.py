"""The built-in convolution: unfolding and cuBLAS GEMM, or else a shorter way for the shape.

A *column* is one output position of one image. The columns of many images go into one GEMM
for each group, which keeps it large even when the images are small.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from caffe_facade.backends.cuda import loops
from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.cublas import Matrix
from caffe_facade.backends.cuda.passes import NO_EPILOGUE, EpilogueArguments, Operands, Pass, Task
from caffe_facade.backends.cuda.program import WARP_THREADS, Argument, ProgramBuilder
from caffe_facade.ops.formula import identity
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import FLOAT_BYTES, Stage

WORKSPACE_FLOATS = 2**25
_ALIGNED_COLUMNS = 64  # Tensor cores want rows that start on an aligned address.
_MIN_PLANE = 128  # A smaller image is too narrow to be a GEMM of its own.
_BUSY_WARPS = 2**12
_MIN_TERMS = 32 * WARP_THREADS  # For each warp, when a sum is split to keep more of them busy.


def record(
    program: ProgramBuilder,
    task: Task,
    addresses: Operands,
    epilogue: EpilogueArguments = NO_EPILOGUE,
) -> None:
    """For a task with no empty operand."""
    shape = task.shape
    if task.channels_last:
        _record_on_copies(program, task, addresses, epilogue)
        return
    if shape.direct and shape.images > 1 and not task.is_depthwise and task.result != "weights":
        _record_by_image(program, task, addresses, epilogue)
        return
    method: type[_Unfolded | _Depthwise] = _Unfolded
    if task.is_depthwise:
        method = _Depthwise
    elif task.kind is not Pass.WEIGHT_GRAD and _is_pointwise(shape):
        _record_pointwise(program, task, addresses, epilogue)
        return
    if task.kind is Pass.FORWARD:
        method(program, task).forward(*addresses, epilogue)
    elif task.kind is Pass.INPUT_GRAD:
        method(program, task).input_grad(*addresses)
    else:
        method(program, task).weight_grad(*addresses)


def _record_on_copies(
    program: ProgramBuilder, task: Task, addresses: Operands, epilogue: EpilogueArguments
) -> None:
    """These kernels know only float32 in Caffe's order."""
    arrays, result = task.arrays(addresses), Operands._fields.index(task.result)
    copies = loops.plain_copies(program, arrays)
    for number, (array, copy) in enumerate(zip(arrays, copies, strict=True)):
        if number != result or task.accumulate:
            loops.launch(program, loops.address_of, Stage(identity, [array], [copy]))
    plain = Task(task.shape, task.kind, task.accumulate)
    record(program, plain, Operands(*map(loops.address_of, copies)), epilogue)
    loops.launch(program, loops.address_of, Stage(identity, [copies[result]], [arrays[result]]))


def _record_by_image(
    program: ProgramBuilder, task: Task, addresses: Operands, epilogue: EpilogueArguments
) -> None:
    """cuBLAS picks its kernels by size, so only equal calls add in the same order in any batch."""
    one = task._replace(shape=replace(task.shape, images=1))
    for image in range(task.shape.images):
        x = addresses.x + image * one.counts.x * FLOAT_BYTES
        y = addresses.y + image * one.counts.y * FLOAT_BYTES
        record(program, one, Operands(x, addresses.weights, y), epilogue)


def apply_epilogue(
    program: ProgramBuilder, shape: Convolution, y: int, epilogue: EpilogueArguments
) -> None:
    """The epilogue as one pass of its own."""
    if epilogue != NO_EPILOGUE:
        plane = prod(shape.out_size)
        count = shape.images * shape.out_channels * plane
        arguments = shape.out_channels, plane, count, y, *epilogue
        program.launch(_source(shape), "apply_epilogue", count, *arguments)


def _source(shape: Convolution) -> str:
    return kernel_source("convolution", RANK=max(1, len(shape.kernel)))


def _is_pointwise(shape: Convolution) -> bool:
    """Whether an image is its own unfolded matrix, and worth a GEMM."""
    plain = {shape.groups, *shape.kernel, *shape.stride} == {1} and not any(shape.pad)
    return plain and (shape.images == 1 or prod(shape.in_size) >= _MIN_PLANE)


def _record_pointwise(
    program: ProgramBuilder, task: Task, addresses: Operands, epilogue: EpilogueArguments
) -> None:
    shape, (x, weights, y), plane = task.shape, addresses, prod(task.shape.in_size)
    if task.kind is Pass.FORWARD:
        sizes = shape.out_channels, plane, shape.in_channels
        program.gemm(sizes, Matrix(weights, shared=True), Matrix(x), y, False, shape.images)
        apply_epilogue(program, shape, y, epilogue)
    else:
        sizes = shape.in_channels, plane, shape.out_channels
        turned = Matrix(weights, transposed=True, shared=True)
        program.gemm(sizes, turned, Matrix(y), x, False, shape.images)


class _Method:
    def __init__(self, program: ProgramBuilder, task: Task) -> None:
        self._program, self._task = program, task
        self._shape = shape = task.shape
        self._in_plane, self._out_plane = prod(shape.in_size), prod(shape.out_size)
        self._columns = shape.images * self._out_plane
        axes = shape.in_size, shape.out_size, shape.kernel, shape.stride, shape.dilation
        self._geometry = [
            *(shape.in_channels, prod(shape.kernel), self._in_plane, self._out_plane),
            *(size for sizes in axes for size in sizes or (1,)),
            *(shape.pad or (0,)),
        ]

    def _launch(self, name: str, threads: int, *arguments: Argument) -> None:
        self._program.launch(_source(self._shape), name, threads, *arguments)


class _Depthwise(_Method):
    """Direct, as a GEMM for each channel would be too thin."""

    def forward(self, x: int, weights: int, y: int, epilogue: EpilogueArguments) -> None:
        count = self._task.counts.y
        self._launch_direct("depthwise", count, count, x, weights, y, *epilogue)

    def input_grad(self, dx: int, weights: int, dy: int) -> None:
        count = self._task.counts.x
        self._launch_direct("depthwise_input_grad", count, count, dx, weights, dy)

    def weight_grad(self, x: int, out: int, dy: int) -> None:
        count = self._task.counts.weights
        splits = max(1, min(self._columns // _MIN_TERMS, _BUSY_WARPS // count))
        parts = self._program.workspace(count * splits) if splits > 1 else 0
        sums = count, splits, parts, out, self._task.accumulate
        threads = count * splits * WARP_THREADS
        self._launch_direct("depthwise_weight_grad", threads, self._columns, x, dy, *sums)
        if splits > 1:
            self._launch("add_parts", count, *sums)

    def _launch_direct(self, name: str, threads: int, *arguments: Argument) -> None:
        self._launch(name, threads, self._geometry, self._shape.group_outputs, *arguments)


class _Unfolded(_Method):
    def __init__(self, program: ProgramBuilder, task: Task) -> None:
        super().__init__(program, task)
        window_rows = task.shape.groups * task.shape.fan_in
        rows = window_rows + task.shape.out_channels
        room = min(WORKSPACE_FLOATS, program.resources.affordable_floats())
        fitting = max(1, room // rows // _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS
        self._chunk = min(fitting, ceil_div(self._columns, _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS)
        self._windows = program.workspace(rows * self._chunk)
        self._outputs = self._windows + window_rows * self._chunk * FLOAT_BYTES

    def forward(self, x: int, weights: int, y: int, epilogue: EpilogueArguments) -> None:
        shape = self._shape
        for first, count in self._chunks():
            self._unfold(x, first, count)
            sizes = shape.group_outputs, count, shape.fan_in
            self._gemm(sizes, Matrix(weights), Matrix(self._windows), self._outputs)
            self._move_outputs("scatter_outputs", first, count, y, *epilogue)

    def weight_grad(self, x: int, out: int, dy: int) -> None:
        shape = self._shape
        for first, count in self._chunks():
            self._unfold(x, first, count)
            self._move_outputs("gather_outputs", first, count, dy)
            sizes = shape.group_outputs, shape.fan_in, count
            windows = Matrix(self._windows, transposed=True)
            self._gemm(
                sizes, Matrix(self._outputs), windows, out, self._task.accumulate or first > 0
            )

    def input_grad(self, dx: int, weights: int, dy: int) -> None:
        shape = self._shape
        for first, count in self._chunks():
            self._move_outputs("gather_outputs", first, count, dy)
            sizes = shape.fan_in, count, shape.group_outputs
            self._gemm(
                sizes, Matrix(weights, transposed=True), Matrix(self._outputs), self._windows
            )
            images = ceil_div(first + count, self._out_plane) - first // self._out_plane
            threads = images * shape.in_channels * self._in_plane
            self._launch("fold", threads, self._geometry, self._windows, first, count, threads, dx)

    def _chunks(self) -> Iterator[tuple[int, int]]:
        for first in range(0, self._columns, self._chunk):
            yield first, min(self._chunk, self._columns - first)

    def _unfold(self, x: int, first: int, count: int) -> None:
        arguments = self._geometry, x, first, count, self._windows
        self._launch("unfold", self._shape.in_channels * count, *arguments)

    def _move_outputs(self, kernel: str, first: int, count: int, *others: Argument) -> None:
        channels = self._shape.out_channels
        arguments = channels, self._out_plane, first, count, self._outputs, *others
        self._launch(kernel, channels * count, *arguments)

    def _gemm(
        self, sizes: tuple[int, int, int], a: Matrix, b: Matrix, out: int, add: bool = False
    ) -> None:
        self._program.gemm(sizes, a, b, out, add, batch=self._shape.groups)
