"""Cuts a convolution with a filter for each channel into tasks."""

from math import prod

import numpy as np

from caffe_facade.backends.cpu.convolutions.direct import grid_offsets
from caffe_facade.backends.cpu.gemm import launch_sum
from caffe_facade.backends.cpu.kernels import depthwise as kernels
from caffe_facade.backends.cpu.kernels.epilogue import EpilogueWords
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.program import ProgramBuilder, Weights
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div, even_share

_BAND_FLOATS = 16384


class Depthwise:
    def __init__(self, program: ProgramBuilder, shape: Convolution) -> None:
        self._program, self._shape = program, shape
        self._padded_width = shape.in_size[1] + 2 * shape.pad[1]
        self._band_rows = max(2 * shape.reach[0], _BAND_FLOATS // LANES // self._padded_width)

    @staticmethod
    def suits(shape: Convolution) -> bool:
        return (
            len(shape.kernel) == 2 and shape.in_channels == shape.out_channels == shape.groups > 1
        )

    def forward(self, x: int, weights: Weights, epilogue_words: EpilogueWords, y: int) -> None:
        band = self._output_band()
        self._launch(
            kernels.forward.address,
            self._shape.out_size[0],
            band,
            band,
            x,
            weights.address,
            *epilogue_words,
            y,
        )

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape, band = self._shape, self._output_band()
        count, size = shape.images * ceil_div(shape.out_size[0], band), shape.groups * shape.fan_in
        parts = self._program.workspace(count * size)
        self._launch(kernels.weight_grad_parts.address, shape.out_size[0], band, band, x, dy, parts)
        launch_sum(self._program, parts, count, size, out, adds)

    def input_grad(self, dy: int, weights: int, dx: int) -> None:
        shape = self._shape
        band = even_share(shape.in_size[0], self._band_rows)
        out_rows = ceil_div(band + shape.reach[0], shape.stride[0])
        self._launch(kernels.input_grad.address, shape.in_size[0], band, out_rows, dy, weights, dx)

    def _output_band(self) -> int:
        return even_share(self._shape.out_size[0], ceil_div(self._band_rows, self._shape.stride[0]))

    def _launch(self, kernel: int, rows: int, band: int, out_rows: int, *arguments: float) -> None:
        shape, table = self._shape, self._program.table
        steps = np.array([self._padded_width, 1]) * LANES
        pixels = grid_offsets((out_rows, shape.out_size[1]), (steps * shape.stride).tolist())
        layout = (
            *(shape.groups, *shape.in_size, *shape.out_size),
            *(shape.stride[0], shape.pad[0], shape.reach[0], shape.pad[1], self._padded_width),
            *(prod(shape.kernel), band, ceil_div(rows, band)),
            table(grid_offsets(shape.kernel, (steps * shape.dilation).tolist())),
            table(np.pad(pixels, (0, kernels.AT_ONCE))),
        )
        staged = (out_rows * shape.stride[0] + 2 * shape.reach[0]) * self._padded_width
        self._program.launch(
            kernel,
            shape.images * ceil_div(shape.groups, LANES) * ceil_div(rows, band),
            *(*layout, *arguments),
            scratch=(prod(shape.kernel) + pixels.size + kernels.AT_ONCE + staged) * LANES,
        )
