"""Convolution as unfolding and cuBLAS GEMM.

A *column* is one output position of one image. The columns of many images go into one GEMM
for each group, which keeps it large even when the images are small.
"""

from collections.abc import Iterator
from math import prod

from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.cublas import Matrix
from caffe_facade.backends.cuda.program import ProgramBuilder
from caffe_facade.backends.geometry import Convolution
from caffe_facade.backends.loops import ceil_div
from caffe_facade.backends.protocol import FLOAT_BYTES

WORKSPACE_FLOATS = 2**25
_ALIGNED_COLUMNS = 64  # Tensor cores want rows that start on an aligned address.


class ConvolutionPlan:
    def __init__(self, program: ProgramBuilder, shape: Convolution) -> None:
        self._program, self._shape = program, shape
        self._source = kernel_source("convolution", RANK=max(1, len(shape.kernel)))
        self._in_plane, self._out_plane = prod(shape.in_size), prod(shape.out_size)
        axes = shape.in_size, shape.out_size, shape.kernel, shape.stride, shape.dilation
        self._geometry = [
            *(shape.in_channels, prod(shape.kernel), self._in_plane, self._out_plane),
            *(size for sizes in axes for size in sizes or (1,)),
            *(shape.pad or (0,)),
        ]
        self._columns = shape.images * self._out_plane
        window_rows = shape.groups * shape.fan_in
        rows = window_rows + shape.out_channels
        fitting = max(1, WORKSPACE_FLOATS // rows // _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS
        self._chunk = min(
            fitting, ceil_div(self._columns or 1, _ALIGNED_COLUMNS) * _ALIGNED_COLUMNS
        )
        self._windows = program.workspace(rows * self._chunk)
        self._outputs = self._windows + window_rows * self._chunk * FLOAT_BYTES

    def forward(self, x: int, weights: int, bias: int | None, y: int) -> None:
        shape = self._shape
        for first, count in self._chunks():
            self._unfold(x, first, count)
            sizes = shape.group_outputs, count, shape.fan_in
            self._gemm(sizes, Matrix(weights), Matrix(self._windows), self._outputs)
            self._move_outputs("scatter_outputs", first, count, y, bias or 0)

    def weight_grad(self, x: int, dy: int, out: int) -> None:
        shape = self._shape
        for first, count in self._chunks():
            self._unfold(x, first, count)
            self._move_outputs("gather_outputs", first, count, dy)
            sizes = shape.group_outputs, shape.fan_in, count
            windows = Matrix(self._windows, transposed=True)
            self._gemm(sizes, Matrix(self._outputs), windows, out, add=True)

    def input_grad(self, dy: int, weights: int, dx: int) -> None:
        shape = self._shape
        for first, count in self._chunks():
            self._move_outputs("gather_outputs", first, count, dy)
            sizes = shape.fan_in, count, shape.group_outputs
            self._gemm(
                sizes, Matrix(weights, transposed=True), Matrix(self._outputs), self._windows
            )
            images = ceil_div(first + count, self._out_plane) - first // self._out_plane
            threads = images * shape.in_channels * self._in_plane
            arguments = self._geometry, self._windows, first, count, threads, dx
            self._program.launch(self._source, "fold", threads, *arguments)

    def _chunks(self) -> Iterator[tuple[int, int]]:
        for first in range(0, self._columns, self._chunk):
            yield first, min(self._chunk, self._columns - first)

    def _unfold(self, x: int, first: int, count: int) -> None:
        arguments = self._geometry, x, first, count, self._windows
        self._program.launch(self._source, "unfold", self._shape.in_channels * count, *arguments)

    def _move_outputs(self, kernel: str, first: int, count: int, *arrays: int) -> None:
        channels = self._shape.out_channels
        arguments = channels, self._out_plane, first, count, self._outputs, *arrays
        self._program.launch(self._source, kernel, channels * count, *arguments)

    def _gemm(
        self, sizes: tuple[int, int, int], a: Matrix, b: Matrix, out: int, add: bool = False
    ) -> None:
        self._program.gemm(sizes, a, b, out, add, batch=self._shape.groups)
