"""Cuts a convolution of any shape into tasks, and builds the tables that its kernels read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu import gemm, loops, threads
from caffe_facade.backends.cpu.convolutions.output import Output
from caffe_facade.backends.cpu.gemm import Panels
from caffe_facade.backends.cpu.kernels import direct as kernels
from caffe_facade.backends.cpu.kernels.epilogue import ADD, Finish
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import LINE, PANEL, ROW_STEP
from caffe_facade.backends.cpu.memory import odd_lines, whole_lines
from caffe_facade.backends.cpu.program import ProgramBuilder, address_of, array_at
from caffe_facade.ops.array import DType
from caffe_facade.ops.geometry import Convolution, Shape
from caffe_facade.ops.loops import ceil_div, even_share
from caffe_facade.ops.protocol import FLOAT_BYTES, Array

_BLOCK_FLOATS = 32768  # Of filters. The L2 cache holds such a block, the next, and some pixels.
_PIXEL_BLOCK, _MIN_PIXELS = 16 * ROW_STEP, 48
_SHORT_RUN = 15  # As in a filter of 5x5 on a colour image.
_TASKS_A_THREAD = 4
_MIN_PRODUCTS = 320_000  # Of a task. Fewer would not pay for passing the results between cores.
_COPIED_FLOATS = 2**20  # At a time, so that the last cache holds them.
_PADDED_FLOATS = 8192  # By one task.
_BAND_FLOATS = 32768
_MIN_BAND_PIXELS = 96  # Fewer would not pay for reading the filters.
_WANTED_TASKS = 32
_MIN_PART_PIXELS = 512  # Fewer would not pay for a private copy of the weight gradient.
_GRAD_PIXELS = 256  # Of dy, packed at a time.
# A weight gradient steps from pixel to pixel. Beyond so many floats that thrashes the caches, and
# from so many outputs on it pays to copy the windows instead.
_NEAR_PIXELS, _MANY_OUTPUTS = 64, 32


def grid_offsets(extents: Sequence[int], steps: Sequence[int]) -> NDArray[np.int64]:
    """The offset of each point of a grid, in C order."""
    offsets = np.zeros(1, np.int64)
    for extent, step in zip(extents, steps, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * step).ravel()
    return offsets


class Direct:
    def __init__(self, program: ProgramBuilder, shape: Convolution, is_bf16: bool) -> None:
        self._program, self._is_bf16 = program, is_bf16
        self._shape = shape = _with_two_axes(shape)
        self._padded = [size + 2 * pad for size, pad in zip(shape.in_size, shape.pad, strict=True)]
        self._pixel_steps = [prod(self._padded[axis + 1 :]) for axis in range(len(self._padded))]
        self._image_floats = prod(self._padded) * shape.in_channels
        self._taps, self._out_pixels = prod(shape.kernel), prod(shape.out_size)
        self._is_pointwise = self._taps == 1 and not any(shape.pad)
        self._window_runs = self._runs(joins=shape.groups == 1)
        self._run_floats = shape.fan_in // prod(self._window_runs)
        self._run_steps = ceil_div(self._run_floats, 1 + is_bf16)
        self.depth = prod(self._window_runs) * self._run_steps  # Of the forward pass's product.

    def forward(self, x: int, weights: Array, output: Output, is_transposed: bool = False) -> None:
        """If transposed, a 1x1 convolution's weights have its inputs as their first axis."""
        shape, program = self._shape, self._program
        offsets = grid_offsets(self._window_runs, self._floats(shape.dilation))
        # Overlapping windows are rounded once, beforehand. Single pixels can wait for their task.
        rounds = self._is_bf16 and self._is_pointwise
        dtype = DType.BFLOAT16 if self._is_bf16 and not rounds else DType.FLOAT32
        pitch = odd_lines(ceil_div(shape.in_channels, 2)) * rounds
        with self.packed_filters(weights, is_transposed) as (packed, panels):
            for first, images, start in self._padded_images(x, dtype):
                pixels = images * self._out_pixels
                pixel_block, blocks = self._cut_forward(pixels, panels)
                program.launch(
                    kernels.forward.address(dtype=dtype, rounds=rounds),
                    ceil_div(pixels, pixel_block) * _task_count(*blocks),
                    self._windows(start, images),
                    (program.table(offsets), len(offsets), self._run_steps),
                    (first * self._out_pixels, pixels, pixel_block, blocks, packed),
                    (
                        self.multiplier(panels, output.finish),
                        program.table(output.words),
                        2 * pitch,
                    ),
                    scratch=2 * LINE + whole_lines(2 * pixel_block) + pixel_block * pitch,
                )

    def multiplier(self, panels: Panels, finish: Finish) -> tuple[int, int]:
        """For the forward pass."""
        steps = self._run_steps
        short = steps if steps <= _SHORT_RUN else None
        return panels.multiplier(
            finish, is_bf16=self._is_bf16, is_odd=self._is_odd, run_length=short
        )

    @property
    def _is_odd(self) -> bool:
        return self._is_bf16 and self._run_floats % 2 == 1

    @contextmanager
    def packed_filters(
        self, weights: Array, is_transposed: bool = False
    ) -> Iterator[tuple[int, Panels]]:
        shape = self._shape
        panels = Panels.of(shape.group_outputs, _BLOCK_FLOATS // self.depth)
        pack = partial(self._pack_filters, weights, is_transposed, panels)
        form = shape.groups, shape.group_inputs, shape.kernel, self._window_runs, is_transposed
        floats = shape.groups * panels.padded * self.depth
        with self._program.packed(weights, ("direct", form, self._is_bf16), floats, pack) as packed:
            yield packed, panels

    def _cut_forward(self, pixels: int, panels: Panels) -> tuple[int, tuple[int, Panels, int]]:
        """The pixels of a task, and the blocks. No sum is split, so these may follow the threads.

        A thread that keeps to its own pixels finds them in its cache from the layer before.
        """
        shape, count = self._shape, threads.thread_count()
        most = ceil_div(pixels * shape.out_channels * shape.fan_in, _MIN_PRODUCTS)
        down = count * ceil_div(pixels, count * _PIXEL_BLOCK)
        down = max(1, min(down, most, pixels // _MIN_PIXELS))
        wanted = min(_TASKS_A_THREAD * count, most)
        blocks = self._blocks(panels.with_blocks(ceil_div(wanted, down * shape.groups)))
        down = max(down, ceil_div(wanted, _task_count(*blocks)))
        return 2 * ceil_div(pixels, 2 * down), blocks

    def _blocks(self, panels: Panels) -> tuple[int, Panels, int]:
        """The fields of `kernels.Blocks`. Small groups go together, as they share cache lines."""
        return self._shape.groups, panels, max(1, 4 * PANEL // panels.columns)

    def _pack_filters(
        self, weights: Array, is_transposed: bool, panels: Panels, program: ProgramBuilder, out: int
    ) -> None:
        shape, start, depth = self._shape, address_of(weights), self._shape.fan_in
        is_reordered = min(self._taps, shape.group_inputs) > 1
        runs, length = shape.out_channels * prod(self._window_runs), self._run_floats
        has_gaps = self._is_odd and length < depth  # Each run must begin a new pair.
        counts = runs * length * is_reordered, runs * (length + 1) * has_gaps
        with program.workspace(*counts) as (reordered, spaced):
            if is_reordered:
                sizes = shape.out_channels, shape.group_inputs, self._taps
                gemm.launch_transpose(program, start, sizes, reordered)
                start = reordered
            if has_gaps:
                _launch_pad(program, start, length, np.arange(runs + 1) * (length + 1), spaced)
                start, depth = spaced, 2 * self.depth
            if is_transposed:
                filters = array_at(start, shape.groups, depth, shape.group_outputs)
            else:
                filters = array_at(start, shape.groups, shape.group_outputs, depth)
                filters = filters.transpose(0, 2, 1)
            gemm.launch_pack(program, filters, panels, out, self._is_bf16)

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape = self._shape
        is_far = shape.stride[-1] * shape.in_channels > _NEAR_PIXELS
        # Windows are copied in whole rows, and a signal along one axis is a single row.
        row_fits = prod(shape.out_size[1:]) * shape.groups * shape.fan_in <= 8 * _COPIED_FLOATS
        is_worth_it = (is_far and row_fits) or self._is_dense_product
        if shape.group_outputs >= _MANY_OUTPUTS and is_worth_it:
            self._weight_grad_by_gemm(x, dy, out, adds)
        else:
            self._weight_grad_in_place(x, dy, out, adds)

    @property
    def _is_dense_product(self) -> bool:
        shape = self._shape
        return (
            self._is_pointwise and shape.in_size == shape.out_size and shape.group_inputs >= PANEL
        )

    def _weight_grad_in_place(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape, program = self._shape, self._program
        length, inputs = shape.out_size[-1], shape.group_inputs
        line_block = ceil_div(_GRAD_PIXELS, length)
        panels = Panels.of(shape.group_outputs, _BLOCK_FLOATS // (line_block * length))
        blocks, pixels = self._blocks(panels), shape.images * self._out_pixels
        parts = ceil_div(_WANTED_TASKS, _task_count(*blocks))
        parts = min(parts, ceil_div(pixels, _MIN_PART_PIXELS), pixels // length)
        taps = grid_offsets((*shape.kernel, inputs), [*self._floats(shape.dilation), 1])
        sizes = parts, shape.groups, self._taps, inputs, panels.padded
        with program.workspace(prod(sizes)) as (partial,):
            sums = array_at(partial, *sizes)
            loops.launch_clear(program, sums)
            for first, images, start in self._padded_images(x):
                grads = dy + first * self._out_pixels * shape.out_channels * FLOAT_BYTES
                program.launch(
                    kernels.weight_grad.address(),
                    parts * _task_count(*blocks),
                    (self._windows(start, images), program.table(taps), shape.fan_in),
                    (images * self._out_pixels // length, line_block, parts, blocks),
                    (grads, shape.out_channels, gemm.packer(is_transposed=False)),
                    panels._replace(columns=panels.padded).multiplier(ADD, is_strided=True),
                    partial,
                    scratch=line_block * length * panels.widest_block,
                )
            result = array_at(out, shape.groups, shape.group_outputs, inputs, self._taps)
            sums = sums[:, :, :, :, : shape.group_outputs]
            loops.launch_sum(program, sums, result.transpose(0, 3, 2, 1), adds)

    def _weight_grad_by_gemm(self, x: int, dy: int, out: int, adds: bool) -> None:
        shape, program = self._shape, self._program
        sizes = shape.groups, shape.group_outputs, shape.fan_in
        grads = array_at(dy, shape.images * self._out_pixels, shape.groups, shape.group_outputs)
        with program.workspace(prod(sizes) * (self._taps > 1)) as (reordered,):
            sums = array_at(reordered if self._taps > 1 else out, *sizes)
            for first, windows in self._unfolded(x):
                some = grads[first : first + windows.shape[0]]
                for group in range(shape.groups):
                    a, b = some[:, group].transpose(1, 0), windows[:, group]
                    goes_on = first > 0 or (adds and self._taps == 1)
                    gemm.launch_gemm(program, a, b, sums[group], goes_on, is_bf16=self._is_bf16)
            if self._taps > 1:
                by_tap = sums.reshape(shape.out_channels, self._taps, shape.group_inputs)
                result = array_at(out, shape.out_channels, shape.group_inputs, self._taps)
                loops.launch_copy(program, by_tap, result.transpose(0, 2, 1), adds)

    def _unfolded(self, x: int) -> Iterator[tuple[int, Array]]:
        """Some output pixels at a time: the first one's number, and (pixels, groups, fan_in)."""
        shape, program = self._shape, self._program
        if self._is_pointwise and shape.in_size == shape.out_size:
            yield 0, array_at(x, shape.images * self._out_pixels, shape.groups, shape.fan_in)
            return
        row_pixels, pixel_floats = prod(shape.out_size[1:]), shape.groups * shape.fan_in
        most = max(1, 2 * _COPIED_FLOATS // (row_pixels * pixel_floats))
        rows, together = even_share(shape.out_size[0], most), max(1, most // shape.out_size[0])
        sizes = *shape.out_size, shape.groups, *shape.kernel, shape.group_inputs
        steps = *self._floats(shape.stride), shape.group_inputs, *self._floats(shape.dilation), 1
        floats = min(together, shape.images) * rows * row_pixels * pixel_floats
        with program.workspace(floats) as (copy,):
            for first, images, start in self._padded_images(x):
                every = array_at(start).strided((images, *sizes), (self._image_floats, *steps))
                for image in range(0, images, together):
                    for row in range(0, shape.out_size[0], rows):
                        some = every[image : image + together, row : row + rows]
                        loops.launch_copy(program, some, array_at(copy, *some.shape))
                        pixel = (first + image) * self._out_pixels + row * row_pixels
                        matrix = some.size // pixel_floats, shape.groups, shape.fan_in
                        yield pixel, array_at(copy, *matrix)

    def input_grad(self, dy: int, weights: int, output: Output) -> None:
        shape, program = self._shape, self._program
        is_product = self._is_pointwise and shape.group_inputs >= LANES
        if is_product and shape.in_size == shape.out_size:
            self._pointwise_input_grad(dy, weights, output)
            return
        with output.after_plain_sums(program, shape.operand_sizes[0]) as dx:
            if not is_product:
                self._input_grad_in_bands(dy, weights, dx)
                return
            whole = array_at(dx, shape.images, *shape.in_size, shape.in_channels)
            sampled = whole[slice(None), *(slice(None, None, step) for step in shape.stride)]
            with program.workspace(sampled.size) as (dense,):
                self._pointwise_input_grad(dy, weights, Output.plain(dense, shape.in_channels))
                loops.launch_clear(program, whole)
                loops.launch_copy(program, array_at(dense, *sampled.shape), sampled)

    def _pointwise_input_grad(self, dy: int, weights: int, output: Output) -> None:
        """Where the stride lands, it is dy convolved with the filters transposed."""
        shape = self._shape
        turned = replace(
            shape,
            in_channels=shape.out_channels,
            out_channels=shape.in_channels,
            in_size=shape.out_size,
            stride=(1,) * len(shape.stride),
        )
        Direct(self._program, turned, self._is_bf16).forward(dy, array_at(weights), output, True)

    def _input_grad_in_bands(self, dy: int, weights: int, dx: int) -> None:
        shape, program = self._shape, self._program
        inputs, outputs, runs = shape.group_inputs, shape.group_outputs, self._runs(joins=True)
        run_count, run_floats = prod(runs), shape.fan_in // prod(runs)
        # With one panel at a time, each element gets its terms in an order that no cut changes.
        panels = Panels.of(run_floats, PANEL)
        rows = grid_offsets(runs, [shape.dilation[0]] + [0] * (len(runs) - 1))
        places = np.c_[rows, grid_offsets(runs, [0, *self._pixels(shape.dilation)[1:]])]
        band = self._band()
        floats = shape.groups * run_count * outputs * panels.padded
        with program.workspace(shape.out_channels * shape.fan_in, floats) as (reordered, packed):
            sizes = shape.groups, outputs, inputs, run_count, self._taps // run_count
            filters = array_at(weights, *sizes).transpose(0, 3, 1, 4, 2)
            loops.launch_copy(program, filters, array_at(reordered, *filters.shape))
            stack = array_at(reordered, shape.groups * run_count, outputs, run_floats)
            gemm.launch_pack(program, stack, panels, packed)
            program.launch(
                kernels.input_grad.address(),
                shape.images * ceil_div(shape.in_size[0], band) * shape.groups,
                (self._bands(band), shape.groups, inputs, outputs),
                (program.table(places), run_count, panels, dy, packed),
                (panels.multiplier(ADD, is_scattered=True), program.counting(1), dx),
                scratch=band * self._pixel_steps[0] * inputs + LANES,
            )

    def _band(self) -> int:
        """Its rows: few enough for the cache and to share out, yet worth a task."""
        shape = self._shape
        rows, row_floats = shape.in_size[0], shape.group_inputs * self._pixel_steps[0]
        most = min(_BAND_FLOATS // row_floats, rows * shape.images * shape.groups // _WANTED_TASKS)
        least = _MIN_BAND_PIXELS * shape.stride[0] // prod(shape.out_size[1:])
        return even_share(rows, max(1, most, least))

    def _bands(self, band: int) -> tuple[int, ...]:
        """The fields of `kernels.Bands`."""
        shape, table = self._shape, self._program.table
        corners = grid_offsets((band, *shape.out_size[1:]), self._pixels(shape.stride))
        lines = grid_offsets(shape.in_size[1:-1], self._pixel_steps[1:-1])
        return (
            *(shape.in_size[0], band, shape.stride[0], shape.pad[0], shape.out_size[0]),
            *(prod(shape.out_size[1:]), self._pixel_steps[0], lines.size, shape.in_size[-1]),
            table(lines + sum(self._pixels(shape.pad)[1:])),
            table(corners),
            table(np.arange(corners.size) * shape.out_channels),
        )

    def _padded_images(
        self, x: int, dtype: DType = DType.FLOAT32
    ) -> Iterator[tuple[int, int, int]]:
        """Some at a time: the first one's number, their count and their address."""
        shape, program, image = self._shape, self._program, self._image_floats
        if not any(shape.pad) and dtype is DType.FLOAT32:
            yield 0, shape.images, x
            return
        most = even_share(shape.images, max(1, _COPIED_FLOATS // image))
        steps = self._floats((1,) * len(shape.pad))[:-1]
        # Half a pair may be loaded from just past the end.
        with program.workspace(most * image * dtype.size // FLOAT_BYTES + 1) as (padded,):
            for first in range(0, shape.images, most):
                count = min(most, shape.images - first)
                lines = grid_offsets((count, *shape.in_size[:-1]), [image, *steps])
                places = np.append(lines + sum(self._floats(shape.pad)), count * image)
                start = x + first * prod(shape.in_size) * shape.in_channels * FLOAT_BYTES
                length = shape.in_size[-1] * shape.in_channels
                _launch_pad(program, start, length, places, padded, dtype)
                yield first, count, padded

    def _windows(self, start: int, images: int) -> tuple[int, ...]:
        """The fields of `kernels.Windows`."""
        shape = self._shape
        *steps, step = self._floats(shape.stride)
        lines = grid_offsets((images, *shape.out_size[:-1]), [self._image_floats, *steps])
        return start, self._program.table(lines), shape.out_size[-1], step, shape.group_inputs

    def _runs(self, joins: bool) -> Shape:
        """How many a window has along each axis. Those along the last may join into one."""
        shape = self._shape
        return (*shape.kernel[:-1], 1) if joins and shape.dilation[-1] == 1 else shape.kernel

    def _pixels(self, distances: Shape) -> list[int]:
        """Distances along each axis, as offsets in a padded image."""
        return [n * step for n, step in zip(distances, self._pixel_steps, strict=True)]

    def _floats(self, distances: Shape) -> list[int]:
        return [pixels * self._shape.in_channels for pixels in self._pixels(distances)]


def _launch_pad(
    program: ProgramBuilder,
    start: int,
    length: int,
    places: NDArray[np.int64],
    out: int,
    dtype: DType = DType.FLOAT32,
) -> None:
    """Lines of that length lie one after another. `kernels.pad` says where they go."""
    lines, share = len(places) - 1, ceil_div(_PADDED_FLOATS, length)
    kernel = kernels.pad.address(is_bf16=dtype is DType.BFLOAT16)
    arguments = start, length, lines, share, program.table(places), out
    program.launch(kernel, ceil_div(lines, share), arguments)


def _task_count(groups: int, panels: Panels, share: int) -> int:
    return ceil_div(groups * panels.blocks, share)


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
