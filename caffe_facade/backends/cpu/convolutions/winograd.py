"""Chooses the tiles of a Winograd convolution, and cuts it into tasks.

With d the inputs of a tile and g the filter, its outputs are A' ((G g) * (B' d)) along each axis.
The filter's gradient for output gradients e is G' ((A e) * (B' d)).

The input's tiles are transformed a *chunk* at a time, into memory that the last cache can hold.
Each task then takes a share of those tiles, and a block of output channels.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import hypot, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu import loops, threads
from caffe_facade.backends.cpu.convolutions.output import Output
from caffe_facade.backends.cpu.gemm import Panels
from caffe_facade.backends.cpu.kernels import packing
from caffe_facade.backends.cpu.kernels import winograd as kernels
from caffe_facade.backends.cpu.kernels.epilogue import STORE
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import LINE, PANEL, WIDEST
from caffe_facade.backends.cpu.kernels.winograd import GRAD_ROWS
from caffe_facade.backends.cpu.memory import odd_lines
from caffe_facade.backends.cpu.program import ProgramBuilder, Words, address_of, array_at
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div, even_share
from caffe_facade.ops.protocol import FLOAT_BYTES, Array

# Where the polynomials are evaluated, besides infinity, by the number of inputs. These six round
# half as much as the customary 0, ±1, ±2, and these seven about as much as those.
_POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.25, -0.25, 0.75, -0.75, 2, -2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
_CHUNK_FLOATS = 2**21
_SUM_FLOATS = 2**15  # A task's sums, where the filters are packed already.
_MAX_SUM_POINTS = 2048  # Over all tiles of a task whose filters are large.
_OWN_FILTER_TILES = 256  # A task that transforms its own filters needs many tiles to pay for that.
_GRAD_FLOATS = 80000  # A task's transformed dy.
_MAX_PACKED_FLOATS = 2**20  # More would leave the cache between being written and read.
_SPREAD_FLOATS = 2**15  # By one task.
_PARTIAL_FLOATS = 2**21
_MIN_TILES = 8
# Costs in multiplications, fitted to timings.
_IMAGE_COST = 14  # Of transforming an image, for each point and channel.
_NEAR_FILTER_COST, _FAR_FILTER_COST = 7, 21  # Of a transformed weight, in a cache or from memory.
_DIRECT_FILTER_COST = 10  # Of fetching a weight for the direct method.
_NEAR_FLOATS = 2**18  # So many transformed weights stay in a cache.
_MIN_GAIN = 1.15


class Axis(NamedTuple):
    """A tile's numbers of outputs and of taps."""

    outputs: int
    taps: int

    @property
    def inputs(self) -> int:
        return self.outputs + self.taps - 1


class _Transforms(NamedTuple):
    a: NDArray[np.float64]
    g: NDArray[np.float64]
    b: NDArray[np.float64]  # B', whose rows are the polynomials that vanish at all points but one.


@functools.cache
def _transforms_of(axis: Axis) -> _Transforms:
    points = np.array(_POINTS[axis.inputs], float)

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    roots = [np.delete(points, i) for i in range(len(points))]
    norms = [np.prod(point - others) for point, others in zip(points, roots, strict=True)]
    rows = [np.atleast_1d(np.poly(some))[::-1] for some in (*roots, points)]
    b = np.array([np.pad(row, (0, axis.inputs - len(row))) for row in rows])
    return _Transforms(powers(axis.outputs), powers(axis.taps) / np.c_[[*norms, 1.0]], b)


def _constants(matrices: Iterable[NDArray[np.float64]]) -> tuple[kernels.Matrix, ...]:
    return tuple(tuple(map(tuple, matrix.astype(np.float32).tolist())) for matrix in matrices)


def choose_tiles(shape: Convolution, direct_speed: float) -> tuple[Axis, ...] | None:
    """The cheapest, by the shape alone, or None if the direct method is about as good.

    `direct_speed` is how many times faster that method runs than it does in float32.
    """
    axes = zip(shape.stride, shape.dilation, shape.pad, shape.kernel, strict=True)
    if len(shape.kernel) != 2 or any((s, d) != (1, 1) or p >= taps for s, d, p, taps in axes):
        return None
    inputs, outputs = map(_whole_vectors, (shape.group_inputs, shape.group_outputs))

    def cost(axes: Sequence[Axis]) -> float:
        tiles = shape.images * prod(map(ceil_div, shape.out_size, (a.outputs for a in axes)))
        # A product of little depth costs as much again to begin and end.
        per_tile = (shape.group_inputs + 8) * outputs + _IMAGE_COST * (inputs + outputs)
        points = prod(a.inputs for a in axes)
        weights = points * inputs * outputs
        fetching = weights * (_NEAR_FILTER_COST if weights <= _NEAR_FLOATS else _FAR_FILTER_COST)
        return hypot(points * tiles * per_tile, fetching)  # They overlap, but not fully.

    best = min(product(*map(_candidates, shape.kernel)), key=cost, default=None)
    pixels = shape.images * prod(shape.out_size)
    direct = (pixels + _DIRECT_FILTER_COST) * shape.fan_in * outputs / direct_speed
    return best if best and prod(shape.kernel) > 1 and cost(best) * _MIN_GAIN < direct else None


def _candidates(taps: int) -> list[Axis]:
    if taps == 1:
        return [Axis(1, 1)]
    # Eight points round four times as much as six, which short filters do not need to accept.
    return [Axis(n - taps + 1, taps) for n in _POINTS if taps < n <= (8 if taps > 3 else 7)]


def _whole_vectors(count: int) -> int:
    return ceil_div(count, LANES) * LANES


class Winograd:
    def __init__(self, program: ProgramBuilder, shape: Convolution, axes: Sequence[Axis]) -> None:
        self._program, self._shape, self._axes = program, shape, axes
        self._transforms = list(map(_transforms_of, axes))
        self._steps = tuple(axis.outputs for axis in axes)
        self._grid = tuple(map(ceil_div, shape.out_size, self._steps))
        self._tiles, self._points = shape.images * prod(self._grid), prod(a.inputs for a in axes)
        self._inputs = _whole_vectors(shape.group_inputs)
        self._group_bytes = shape.group_outputs * shape.fan_in * FLOAT_BYTES

    def forward(self, x: int, weights: Array, output: Output) -> None:
        self._convolve(x, weights, output, is_transposed=False)

    def input_grad(self, dy: int, weights: int, output: Output) -> None:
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
        plan._convolve(dy, array_at(weights), output, is_transposed=True)

    def _convolve(self, x: int, weights: Array, output: Output, is_transposed: bool) -> None:
        shape, program, points = self._shape, self._program, self._points
        is_small = points * self._inputs * shape.group_outputs <= _MAX_PACKED_FLOATS
        packs = weights.lasting is not None or is_small
        panels = Panels.of(shape.group_outputs, PANEL)
        share = self._forward_share(panels, packs)
        block_step = points * odd_lines(panels.widest_block * shape.group_inputs + LINE)
        sum_step = odd_lines(points * panels.widest_block)
        matrices = _constants(t.g[:, ::-1] if is_transposed else t.g for t in self._transforms)
        transform = kernels.transform_filters.address(
            matrices=matrices, is_transposed=is_transposed
        )
        gather = kernels.gather.address(
            matrices=_constants(t.a.T for t in self._transforms),
            finish=output.finish,
            is_ragged=shape.group_outputs % LANES > 0,
        )
        spare = max(points, kernels.FILTER_INPUTS * prod(shape.kernel)) * panels.widest_block
        offsets = program.table(np.arange(share) * self._inputs)
        multiplier = panels._replace(columns=panels.padded).multiplier(STORE)
        most = _CHUNK_FLOATS // (share * points * self._inputs)
        chunk = self._tiles if self._is_own(share, self._tiles) else self._chunk(share, most)
        for group in range(shape.groups):
            start = address_of(weights) + group * self._group_bytes
            transposer = packing.transpose.address(adds=False)
            filters = start, shape.group_inputs, panels, points, transform, transposer

            def pack(program: ProgramBuilder, out: int, filters: Words = filters) -> None:
                tasks = panels.blocks * packs
                program.launch(transform, tasks, filters, out, block_step, scratch=spare)

            key = "winograd", *self._axes, shape.group_inputs, shape.groups, group
            with program.packed(weights, key, panels.blocks * block_step * packs, pack) as packed:
                for tiles, shares, room in self._inputs_of(x, group, share, chunk, self._inputs):
                    program.launch(
                        kernels.forward.address(is_packed=packs),
                        shares * panels.blocks,
                        (tiles, offsets, filters, packed, block_step, multiplier),
                        (program.counting(1), sum_step, gather, *shape.out_size, *self._grid),
                        (group * shape.group_outputs, program.table(output.words)),
                        scratch=room + share * sum_step + block_step * (not packs) + spare,
                    )

    def _forward_share(self, panels: Panels, packs: bool) -> int:
        """No sum is split, so it may follow the number of threads."""
        # Each share reads all the filters, so large ones are worth more sums in the cache.
        for_filters = min(self._inputs // 2, _MAX_SUM_POINTS // self._points)
        most = max(_SUM_FLOATS // (self._points * PANEL), for_filters)
        most = most if packs else _OWN_FILTER_TILES
        shares, count = ceil_div(self._tiles, most), threads.thread_count()
        if shares > 1 or self._tiles > self._shape.group_outputs or panels.blocks < 2 * count:
            shares = max(shares, min(shares + -shares % count, self._tiles // _MIN_TILES))
        return min(self._tiles, 2 * ceil_div(self._tiles, 2 * shares))

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape, program, points = self._shape, self._program, self._points
        panels, size = Panels.of(shape.group_outputs, PANEL), shape.group_outputs * shape.fan_in
        shares = ceil_div(self._tiles, _GRAD_FLOATS // (points * PANEL))
        share = ceil_div(self._tiles, shares + shares % 2 * (shares > 1))
        most = min(_CHUNK_FLOATS // (share * points * self._inputs), _PARTIAL_FLOATS // size)
        chunk = self._chunk(share, most)
        parts = ceil_div(chunk, share)
        grad_step, sum_step = odd_lines(share * panels.widest_block), odd_lines(points * WIDEST)
        after_grads = GRAD_ROWS * (sum_step + prod(shape.kernel) * WIDEST) + self._spread_scratch
        kernel = kernels.weight_grad.address(matrices=_constants(t.g.T for t in self._transforms))
        multiplier = panels._replace(columns=panels.padded).multiplier(STORE, is_strided=True)
        spreader = self._spreader([t.a for t in self._transforms], shape.group_outputs)
        for group in range(shape.groups):
            target = out + group * self._group_bytes
            grads = self._source(dy, group, shape.out_channels, shape.out_size, (0, 0))
            with program.workspace(parts * size * (parts > 1)) as (partial,):
                chunks = self._inputs_of(x, group, share, chunk, GRAD_ROWS)
                for number, (tiles, shares, room) in enumerate(chunks):
                    transposer = packing.transpose.address(adds=number > 0 or (adds and parts == 1))
                    program.launch(
                        kernel,
                        shares * panels.blocks,
                        (tiles, grads, spreader, program.table(np.arange(0, WIDEST, LANES))),
                        (partial if parts > 1 else target, shape.group_inputs, panels, points),
                        (0, transposer, multiplier),
                        (program.counting(GRAD_ROWS), grad_step, sum_step),
                        scratch=room + points * grad_step + after_grads,
                    )
                if parts > 1:
                    sums = array_at(partial, parts, size)
                    loops.launch_sum(program, sums, array_at(target, size), adds)

    def _chunk(self, share: int, most: int) -> int:
        """Its tiles: up to so many shares, and an even number of them if that is several."""
        shares = even_share(ceil_div(self._tiles, share), max(1, most))
        return min(self._tiles, share * (shares + shares % 2 * (shares > 1)))

    def _is_own(self, share: int, chunk: int) -> bool:
        """Whether threads transform tiles for themselves. Passing them between cores is slow."""
        is_small = share * self._points * self._inputs <= _CHUNK_FLOATS
        return is_small and threads.thread_count() <= 2 * ceil_div(chunk, share)

    def _inputs_of(
        self, x: int, group: int, share: int, chunk: int, width: int
    ) -> Iterator[tuple[Words, int, int]]:
        """Each chunk as `kernels.Input`, with its shares and the scratch that it takes.

        The transformed tiles are (blocks of channels, points, tiles, a block's `width`).
        """
        shape, program, is_own = self._shape, self._program, self._is_own(share, chunk)
        kernel = self._spreader([t.b for t in self._transforms], shape.group_inputs)
        source = self._source(x, group, shape.in_channels, shape.in_size, shape.pad)
        point_step = odd_lines((share if is_own else chunk) * width)
        blocks, lanes = np.divmod(np.arange(0, self._inputs, LANES), width)
        layout = point_step, width, program.table(blocks * self._points * point_step + lanes)
        floats = ceil_div(self._inputs, width) * self._points * point_step
        some = ceil_div(_SPREAD_FLOATS, self._points * self._inputs)
        some = min(some, ceil_div(chunk, threads.thread_count()))
        room = LINE + (floats + self._spread_scratch) * is_own
        with program.workspace(floats * (not is_own)) as (start,):
            for first in range(0, self._tiles, chunk):
                count = min(chunk, self._tiles - first)
                tiles, tasks = (start, first, first + count), ceil_div(count, some) * (not is_own)
                program.launch(
                    kernel, tasks, source, tiles, some, layout, scratch=self._spread_scratch
                )
                fields = tiles, share, layout, source, kernel, floats * is_own
                yield fields, ceil_div(count, share), room

    @property
    def _spread_scratch(self) -> int:
        return self._points * kernels.SPREAD_CHANNELS

    def _spreader(self, matrices: Sequence[NDArray[np.float64]], channels: int) -> int:
        return kernels.spread.address(
            matrices=_constants(matrices), steps=self._steps, is_ragged=channels % LANES > 0
        )

    def _source(
        self, address: int, group: int, channels: int, size: Sequence[int], pad: Sequence[int]
    ) -> Words:
        """The fields of `kernels.Source`."""
        own = channels // self._shape.groups
        pixels = address + group * own * FLOAT_BYTES, channels
        return pixels, own, size, self._grid, pad, self._program.constant(0, own + LANES)
