"""Chooses the tiles of a Winograd convolution, and cuts it into tasks.

The input's tiles are transformed a *chunk* of strips at a time, into memory that the last cache
can hold. Each task then takes a share of those strips, and a block of output channels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from caffe_facade.backends.cpu.convolutions.transforms import POINTS, Axis, Matrix, sweep_kernel
from caffe_facade.backends.cpu.gemm import launch_sum
from caffe_facade.backends.cpu.kernels import winograd as kernels
from caffe_facade.backends.cpu.kernels.epilogue import NO_EPILOGUE, EpilogueWords
from caffe_facade.backends.cpu.kernels.winograd import BLOCK
from caffe_facade.backends.cpu.memory import LINE_FLOATS
from caffe_facade.backends.cpu.program import ProgramBuilder, Weights
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div, even_share
from caffe_facade.ops.protocol import FLOAT_BYTES

_CHUNK_FLOATS = 2**20
_SUM_FLOATS = 2**15  # A task's sums, where the filters are packed already.
_OWN_FILTER_TILES = 256  # A task that transforms its own filters needs many tiles to pay for that.
_GRAD_FLOATS = 2**16
_MAX_PACKED_FLOATS = 2**20  # More would leave the cache between being written and read.
_SPREAD_TILES = 48
# What a transform costs for each point and channel, in multiplications.
_IMAGE_COST, _FILTER_COST = 14, 10
_MIN_GAIN = 1.2
_Grid = Sequence[tuple[int, int, int]]  # For each of two loops: its count and its two steps.


def choose_tiles(shape: Convolution) -> tuple[Axis, ...] | None:
    """The cheapest, by the shape alone, or None if the direct method is about as good."""
    axes = zip(shape.stride, shape.dilation, shape.pad, shape.kernel, strict=True)
    if len(shape.kernel) != 2 or any((s, d) != (1, 1) or p >= taps for s, d, p, taps in axes):
        return None
    inputs, outputs = (
        BLOCK * ceil_div(n, BLOCK) for n in (shape.group_inputs, shape.group_outputs)
    )

    def cost(axes: Sequence[Axis]) -> float:
        tiles = shape.images * prod(map(ceil_div, shape.out_size, (a.outputs for a in axes)))
        per_tile = shape.group_inputs * outputs + _IMAGE_COST * (inputs + outputs)
        return prod(a.inputs for a in axes) * (tiles * per_tile + _FILTER_COST * inputs * outputs)

    best = min(product(*map(_candidates, shape.kernel)), key=cost, default=None)
    direct = shape.images * prod(shape.out_size) * shape.fan_in * shape.group_outputs
    return best if best and cost(best) * _MIN_GAIN < direct else None


def _candidates(taps: int) -> list[Axis]:
    if taps == 1:
        return [Axis(1, 1)]
    # Eight points round four times as much as six, which short filters do not need to accept.
    return [Axis(n - taps + 1, taps) for n in POINTS if taps < n <= (8 if taps > 3 else 6)]


class Winograd:
    def __init__(self, program: ProgramBuilder, shape: Convolution, axes: Sequence[Axis]) -> None:
        self._program, self._shape, self._axes = program, shape, axes
        self._down, self._across = down, across = axes
        self._strips, self._tiles = map(ceil_div, shape.out_size, (down.outputs, across.outputs))
        self._points, self._taps = down.inputs * across.inputs, down.taps * across.taps
        self._inputs = BLOCK * ceil_div(shape.group_inputs, BLOCK)
        self._blocks = ceil_div(shape.group_outputs, BLOCK)
        self._padded_width = self._tiles * across.outputs + across.taps - 1
        # Enough for the steps of any one transform.
        self._spare = 2 * BLOCK * max(down.inputs * self._padded_width, BLOCK * self._points)

    def forward(self, x: int, weights: Weights, epilogue_words: EpilogueWords, y: int) -> None:
        self._convolve(x, weights, epilogue_words, y, is_transposed=False)

    def input_grad(self, dy: int, weights: int, dx: int) -> None:
        """It is the convolution of dy with the filters turned round."""
        shape = self._shape
        turned = replace(
            shape,
            in_channels=shape.out_channels,
            out_channels=shape.in_channels,
            in_size=shape.out_size,
            pad=tuple(taps - 1 - pad for taps, pad in zip(shape.kernel, shape.pad, strict=True)),
        )
        plan = Winograd(self._program, turned, self._axes)
        plan._convolve(dy, Weights(weights), NO_EPILOGUE, dx, is_transposed=True)

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape, program = self._shape, self._program
        share, chunk = self._cut(_GRAD_FLOATS // (self._points * BLOCK))
        parts, size = ceil_div(chunk, share), shape.group_outputs * shape.fan_in
        tiles, partial = program.workspaces(self._chunk_floats(chunk), parts * size * (parts > 1))
        grad_step, sum_step = (
            _odd_lines(share * self._tiles * BLOCK),
            _odd_lines(kernels.GRAD_ROWS * BLOCK),
        )
        counting = program.table(np.arange(kernels.GRAD_ROWS))
        for group in range(shape.groups):
            target = out + group * size * FLOAT_BYTES
            side = self._side(dy, group, True, [a.a for a in self._axes], grad_step, BLOCK)
            filters = self._filters(
                partial if parts > 1 else target,
                [a.g.T for a in self._axes],
                sum_step,
                is_inverse=True,
            )
            for number, (some, shares) in enumerate(self._spread(x, group, tiles, share, chunk)):
                program.launch(
                    kernels.weight_grad.address,
                    shares * self._blocks,
                    *(*some, *side, grad_step, *filters, counting, number or (adds and parts == 1)),
                    scratch=self._points * (grad_step + sum_step) + self._spare,
                )
            if parts > 1:
                launch_sum(program, partial, parts, size, target, adds)

    def _convolve(
        self, x: int, weights: Weights, epilogue_words: EpilogueWords, y: int, is_transposed: bool
    ) -> None:
        shape, program = self._shape, self._program
        point_step = _odd_lines(self._inputs * BLOCK)
        packed_floats = self._blocks * self._points * point_step
        packs = weights.owner is not None or packed_floats <= _MAX_PACKED_FLOATS
        share, chunk = self._cut(
            _SUM_FLOATS // (self._points * BLOCK) if packs else _OWN_FILTER_TILES
        )
        chunk_floats, sum_step = self._chunk_floats(chunk), _odd_lines(share * self._tiles * BLOCK)
        counting = program.table(np.arange(share * self._tiles))
        matrices = [axis.g[:, ::-1] if is_transposed else axis.g for axis in self._axes]
        for group in range(shape.groups):
            key = "winograd", *self._axes, shape.group_inputs, shape.groups, group
            packed, is_stale = program.packed(
                weights, key, packed_floats * packs, after=chunk_floats
            )
            tiles = program.workspace(chunk_floats)
            start = weights.address + group * shape.group_outputs * shape.fan_in * FLOAT_BYTES
            filters = self._filters(start, matrices, point_step, is_transposed=is_transposed)
            if packs:
                program.launch(
                    kernels.pack_filters.address,
                    self._blocks,
                    *filters,
                    packed,
                    is_stale,
                    scratch=self._spare,
                )
            side = self._side(
                y, group, True, [a.a.T for a in self._axes], sum_step, BLOCK, is_inverse=True
            )
            is_needed, *vectors, slope = epilogue_words
            vectors = [start + group * shape.group_outputs * FLOAT_BYTES for start in vectors]
            for some, shares in self._spread(x, group, tiles, share, chunk):
                program.launch(
                    kernels.forward.address,
                    shares * self._blocks,
                    *(
                        *some,
                        *filters,
                        packed,
                        packs,
                        *side,
                        sum_step,
                        counting,
                        is_needed,
                        *vectors,
                        slope,
                    ),
                    scratch=self._points * (sum_step + point_step * (not packs)) + self._spare,
                )

    def _cut(self, tiles: int) -> tuple[int, int]:
        """The strips of a share of about so many tiles, and those of a chunk."""
        strips = self._shape.images * self._strips
        share = even_share(strips, max(1, tiles // self._tiles))
        return share, min(strips, share * max(1, _CHUNK_FLOATS // self._chunk_floats(share)))

    def _point_step(self, strips: int) -> int:
        return _odd_lines(strips * self._tiles * self._inputs)

    def _chunk_floats(self, strips: int) -> int:
        return self._points * self._point_step(strips)

    def _spread(
        self, x: int, group: int, out: int, share: int, chunk: int
    ) -> Iterator[tuple[Sequence[int], int]]:
        """Launches the transform of each chunk. Yields it as `kernels.Tiles`, with its shares."""
        program, strips = self._program, self._shape.images * self._strips
        point_step, tile_step = self._point_step(chunk), self._inputs
        side = self._side(x, group, False, [axis.b for axis in self._axes], point_step, tile_step)
        tiles = program.table(np.arange(chunk * self._tiles + 1) * tile_step)
        channels, some = (
            program.table(np.arange(self._inputs)),
            ceil_div(_SPREAD_TILES, self._tiles),
        )
        for first in range(0, strips, chunk):
            count = min(chunk, strips - first)
            fields = out, first, first + count, share, point_step, tiles, channels
            tasks = ceil_div(count, some) * self._inputs // BLOCK
            program.launch(kernels.spread.address, tasks, *side, *fields, some, scratch=self._spare)
            yield fields, ceil_div(count, share)

    def _side(
        self,
        address: int,
        group: int,
        is_output: bool,
        matrices: Sequence[Matrix],
        point_step: int,
        tile_step: int,
        is_inverse: bool = False,
    ) -> Sequence[int]:
        """The fields of `kernels.Side`."""
        shape, down, across = self._shape, self._down, self._across
        channels = shape.group_outputs if is_output else shape.group_inputs
        (height, width), pad = (shape.out_size, (0, 0)) if is_output else (shape.in_size, shape.pad)
        line, plane = self._padded_width * BLOCK, height * width
        columns = [(1, width * BLOCK, line), (1, 0, 0), (width, BLOCK, BLOCK)]
        rows = [
            (1, BLOCK, point_step),
            (down.inputs, line, across.inputs * point_step),
            (self._tiles, across.outputs * BLOCK, tile_step),
        ]
        return (
            address + group * channels * plane * FLOAT_BYTES,
            *(shape.groups * channels * plane, channels, height, width, self._strips, self._tiles),
            *(down.outputs, down.outputs if is_output else down.inputs, *pad),
            *(self._padded_width, down.inputs),
            *(
                self._sweep(*pair, is_inverse)
                for pair in zip(matrices, (columns, rows), strict=True)
            ),
        )

    def _filters(
        self,
        address: int,
        matrices: Sequence[Matrix],
        point_step: int,
        is_transposed: bool = False,
        is_inverse: bool = False,
    ) -> Sequence[int]:
        """The fields of `kernels.Filters`."""
        shape, down, across = self._shape, self._down, self._across
        line = across.taps * BLOCK
        columns = [
            (1, line, line),
            (BLOCK, down.taps * line, down.inputs * line),
            (across.taps, BLOCK, BLOCK),
        ]
        rows = [
            (1, BLOCK, point_step),
            (down.inputs, line, across.inputs * point_step),
            (BLOCK, down.inputs * line, BLOCK),
        ]
        return (
            *(address, shape.group_inputs, shape.group_outputs, self._taps, is_transposed),
            *(self._points, point_step),
            *(
                self._sweep(*pair, is_inverse)
                for pair in zip(matrices, (columns, rows), strict=True)
            ),
        )

    def _sweep(self, matrix: Matrix, grid: _Grid, is_inverse: bool) -> int:
        """The first entry of `grid` gives the steps along the matrix's own axis."""
        steps = [(n, b, a) if is_inverse else (n, a, b) for n, a, b in grid]
        return self._program.table([sweep_kernel(matrix), *steps[0][1:], *steps[1], *steps[2]])


def _odd_lines(count: int) -> int:
    """A step by which many arrays can follow one another without competing for cache sets."""
    return (ceil_div(count, BLOCK) * BLOCK // min(BLOCK, LINE_FLOATS) | 1) * min(BLOCK, LINE_FLOATS)
