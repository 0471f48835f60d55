"""Cuts a convolution into tasks, and builds the offset tables that its kernels read.

A task copies a padded band of one image into its scratch. There, tap t of the window of output
p lies at taps[t] + pixels[p], whatever the strides, dilations and number of axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.kernels import direct as kernels
from caffe_facade.backends.cpu.kernels.epilogue import EpilogueWords
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import PANEL_FLOATS, panel_starts
from caffe_facade.backends.cpu.program import ProgramBuilder, Weights
from caffe_facade.ops.geometry import Convolution, Shape
from caffe_facade.ops.loops import ceil_div


def grid_offsets(extents: Sequence[int], steps: Sequence[int]) -> NDArray[np.int64]:
    """The offset of each point of a grid, in C order."""
    offsets = np.zeros(1, np.int64)
    for extent, step in zip(extents, steps, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * step).ravel()
    return offsets


_BAND_FLOATS = 65536  # A band's share of the L2 cache.
_MIN_BAND_PIXELS = 96  # Fewer would not pay for reading the weights.
_WANTED_TASKS = 32
_MIN_PART_PIXELS = 512  # Fewer would not pay for a private copy of the weight gradient.


class Direct:
    """For any shape at all."""

    def __init__(self, program: ProgramBuilder, shape: Convolution) -> None:
        self._program = program
        self._shape = shape = _with_two_axes(shape)
        padded = [size + 2 * pad for size, pad in zip(shape.in_size, shape.pad, strict=True)]
        self._steps = [prod(padded[axis + 1 :]) for axis in range(len(padded))]
        self._out_row_size = prod(shape.out_size[1:])
        self._planes = shape.images * shape.groups

    def forward(self, x: int, weights: Weights, epilogue_words: EpilogueWords, y: int) -> None:
        shape, program = self._shape, self._program
        panels = panel_starts(shape.group_outputs)
        layout, taps, staged = self._output_bands(panels)
        key = "direct", shape.groups, shape.fan_in
        packed, is_stale = program.packed(weights, key, shape.groups * panels[-1] * shape.fan_in)
        tasks = shape.groups * layout.panel_count
        program.launch(
            kernels.pack_weights.address, tasks, *layout, weights.address, packed, is_stale
        )
        program.launch(
            kernels.forward.address,
            self._planes * layout.bands,
            *(*layout, taps, x, packed, *epilogue_words, y),
            scratch=kernels.PIXEL_BLOCK * PANEL_FLOATS + staged,
        )

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape, program = self._shape, self._program
        panels = panel_starts(shape.group_outputs)
        layout, taps, staged = self._output_bands(panels)
        columns = shape.groups * layout.panel_count
        part_count = min(
            ceil_div(_WANTED_TASKS, columns),
            ceil_div(shape.images * prod(shape.out_size), _MIN_PART_PIXELS),
            shape.images * layout.bands,
        )
        parts = program.workspace(part_count * shape.groups * panels[-1] * shape.fan_in)
        program.launch(
            kernels.weight_grad_parts.address,
            part_count * columns,
            *(*layout, taps, x, dy, parts, part_count, shape.images),
            scratch=layout.band * self._out_row_size * PANEL_FLOATS + staged,
        )
        program.launch(
            kernels.add_weight_grad.address,
            columns * ceil_div(shape.fan_in, kernels.TAP_BLOCK),
            *(*layout, parts, part_count, out, adds),
            scratch=2 * kernels.TAP_BLOCK * PANEL_FLOATS,
        )

    def input_grad(self, dy: int, weights: int, dx: int) -> None:
        shape, program = self._shape, self._program
        # Taps along the last axis are contiguous, and so one run, unless they are dilated.
        runs = (*shape.kernel[:-1], 1) if shape.dilation[-1] == 1 else shape.kernel
        run_count = prod(runs)
        panels = panel_starts(shape.fan_in // run_count)
        row_floats = shape.group_inputs * self._steps[0]
        band = self._band(shape.in_size[0], row_floats, self._out_row_size / shape.stride[0])
        layout = self._layout(shape.in_size[0], band, panels)
        packed = program.workspace(shape.groups * run_count * panels[-1] * shape.group_outputs)
        program.launch(
            kernels.pack_weight_runs.address,
            shape.out_channels,
            *(*layout, run_count, weights, packed),
            scratch=shape.fan_in + LANES,
        )
        run_rows = grid_offsets(runs, [shape.dilation[0]] + [0] * (len(runs) - 1))
        run_offsets = grid_offsets(runs, [0, *self._scaled(shape.dilation)[1:]])
        out_planes = np.arange(shape.group_outputs) * prod(shape.out_size)
        tables = map(program.table, (run_rows, run_offsets, out_planes))
        program.launch(
            kernels.input_grad.address,
            self._planes * layout.bands,
            *(*layout, run_count, *tables, dy, packed, dx),
            scratch=band * row_floats + LANES,
        )

    def _output_bands(self, panels: Sequence[int]) -> tuple[Any, int, int]:
        """The layout for bands of output rows, the table of taps, and a staged band's size."""
        shape = self._shape
        staged_row = shape.group_inputs * self._steps[0] * shape.stride[0]
        row_floats = staged_row + self._out_row_size * min(panels[-1], PANEL_FLOATS)
        band = self._band(shape.out_size[0], row_floats, self._out_row_size)
        channel = ((band - 1) * shape.stride[0] + shape.reach[0]) * self._steps[0]
        taps = grid_offsets(
            (shape.group_inputs, *shape.kernel), [channel, *self._scaled(shape.dilation)]
        )
        layout = self._layout(shape.out_size[0], band, panels)
        return layout, self._program.table(taps), shape.group_inputs * channel + LANES

    def _band(self, rows: int, row_floats: int, row_pixels: float) -> int:
        """Rows a band: few enough for the cache and to share out, yet worth a task."""
        most = min(_BAND_FLOATS // max(1, row_floats), rows * self._planes // _WANTED_TASKS)
        bands = ceil_div(rows, max(1, most, int(_MIN_BAND_PIXELS / row_pixels)))
        return ceil_div(rows, max(1, bands)) or 1

    def _layout(self, rows: int, band: int, panels: Sequence[int]) -> Any:
        shape, table = self._shape, self._program.table
        pixels = grid_offsets((band, *shape.out_size[1:]), self._scaled(shape.stride))
        lines = grid_offsets(shape.in_size[1:-1], self._steps[1:-1]) + sum(
            self._scaled(shape.pad)[1:]
        )
        fields: dict[str, Any] = {
            "lines": table(lines),
            "pixels": table(pixels),
            "counting": table(np.arange(max(pixels.size, shape.fan_in))),
            "panels": table(panels),
        }
        return kernels.Layout(
            groups=shape.groups,
            inputs=shape.group_inputs,
            outputs=shape.group_outputs,
            fan_in=shape.fan_in,
            rows=shape.in_size[0],
            out_rows=shape.out_size[0],
            out_row_size=self._out_row_size,
            row_stride=shape.stride[0],
            row_pad=shape.pad[0],
            row_reach=shape.reach[0],
            padded_row_size=self._steps[0],
            line_count=lines.size,
            line_length=shape.in_size[-1],
            band=band,
            bands=ceil_div(rows, band),
            panel_count=len(panels) - 1,
            **fields,
        )

    def _scaled(self, distances: Shape) -> list[int]:
        """Distances along each axis, as offsets in a padded band."""
        return [distance * step for distance, step in zip(distances, self._steps, strict=True)]


def _with_two_axes(shape: Convolution) -> Convolution:
    """The kernels need an axis to cut into bands and another for lines."""
    ones = (1,) * (2 - len(shape.in_size))
    return replace(
        shape,
        in_size=ones + shape.in_size,
        kernel=ones + shape.kernel,
        stride=ones + shape.stride,
        pad=(0,) * len(ones) + shape.pad,
        dilation=ones + shape.dilation,
    )
