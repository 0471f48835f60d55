"""Winograd convolution, for any size of tile: the transforms are *sweeps* that it calls.

A *strip* is one row of tiles of one image. Transformed, a tile has some *points*, each of which
is a plain matrix product over channels. Channels lie in the lanes, a BLOCK at a time.
"""

from typing import Any, NamedTuple

from numba import float32, types

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_lanes
from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I64,
    INTS,
    LANES,
    Floats,
    Ints,
    at,
    clear,
    emit_call_address,
    entries_from,
    primitive,
    subroutine,
)
from caffe_facade.backends.cpu.kernels.tiles import multiply_two_wide
from caffe_facade.backends.cpu.kernels.transpose import transpose

BLOCK = 2 * LANES
GRAD_ROWS = 3 * BLOCK  # Input channels at a time in a weight gradient. Tile heights divide it.
DEPTH = 4096 // BLOCK  # So much of a panel stays in the L1 cache.


class Side(NamedTuple):
    """One group's channels of x or y, and how their strips are transformed."""

    start: Floats
    image_step: int
    channels: int
    height: int
    width: int
    strips: int  # Of one image.
    tiles: int  # Of one strip.
    row_step: int
    row_count: int
    row_pad: int
    column_pad: int
    padded_width: int
    point_rows: int
    down: Ints  # The two sweeps.
    across: Ints


class Filters(NamedTuple):
    """One group's weights. Their transform is a panel of (point, input, lane) for each BLOCK."""

    start: Floats
    inputs: int
    outputs: int
    taps: int
    is_transposed: int  # The inputs are the weights' first axis, as for the gradient of x.
    points: int
    point_step: int
    down: Ints
    across: Ints


class Tiles(NamedTuple):
    """The transformed strips `first` to `last`. A task takes a `share` of them."""

    start: Floats
    first: int
    last: int
    share: int
    point_step: int
    tiles: Ints  # Offsets of each tile, and of each channel.
    channels: Ints


@primitive(types.void(INTS, FLOATS, FLOATS))
def sweep(builder: Any, table: Any, source: Any, target: Any) -> None:
    """`table` holds a kernel's address, and then the grid that it is to go over."""
    emit_call_address(builder, builder.load(table), builder.ptrtoint(target, I64), source, table)


@subroutine
def _strips_of(t: Tiles, share: int, number: int) -> tuple[int, int]:
    first = t.first + number * share
    return first, min(t.last, first + share)


@subroutine
def _spread(
    s: Side, channel: int, first: int, last: int, scratch: Floats, out: Floats, tile_step: int
) -> None:
    """Transform some strips of a block of channels. Lanes without a channel hold zeros."""
    lanes, plane, line = min(BLOCK, s.channels - channel), s.height * s.width, s.width * BLOCK
    staged, halfway = scratch, at(scratch, s.row_count * line)
    clear(scratch, s.row_count * line + s.point_rows * s.padded_width * BLOCK)
    for strip in range(first, last):
        image, number = divmod(strip, s.strips)
        top = number * s.row_step - s.row_pad
        start = min(max(0, -top), s.row_count)
        end = max(start, min(s.row_count, s.height - top))
        clear(staged, start * line)
        clear(at(staged, end * line), (s.row_count - end) * line)
        source = at(s.start, image * s.image_step + channel * plane + (top + start) * s.width)
        transpose(
            source, plane, lanes, (end - start) * s.width, at(staged, start * line), BLOCK, BLOCK
        )
        sweep(s.down, staged, at(halfway, s.column_pad * BLOCK))
        sweep(s.across, halfway, at(out, (strip - first) * s.tiles * tile_step))


@Kernel
def spread(task: int, scratch: Floats, x: Side, t: Tiles, share: int) -> None:
    number, block = divmod(task, (x.channels + BLOCK - 1) // BLOCK)
    first, last = _strips_of(t, share, number)
    out = at(t.start, t.channels[block * BLOCK] + t.tiles[(first - t.first) * x.tiles])
    _spread(x, block * BLOCK, first, last, scratch, out, t.tiles[1])


@subroutine
def _transform_filters(f: Filters, output: int, scratch: Floats, panel: Floats) -> None:
    lanes, halfway = min(BLOCK, f.outputs - output), at(scratch, BLOCK * f.taps * BLOCK)
    clear(scratch, BLOCK * f.taps * BLOCK)
    for first in range(0, f.inputs, BLOCK):
        count = min(BLOCK, f.inputs - first)
        if f.is_transposed:
            for i in range(count):
                source = at(f.start, ((first + i) * f.outputs + output) * f.taps)
                transpose(
                    source, f.taps, lanes, f.taps, at(scratch, i * f.taps * BLOCK), BLOCK, BLOCK
                )
        else:
            source = at(f.start, (output * f.inputs + first) * f.taps)
            transpose(source, f.inputs * f.taps, lanes, count * f.taps, scratch, BLOCK, BLOCK)
        sweep(f.down, scratch, halfway)
        sweep(f.across, halfway, at(panel, first * BLOCK))


@Kernel
def pack_filters(task: int, scratch: Floats, f: Filters, packed: Floats, is_stale: Ints) -> None:
    if is_stale[0]:
        _transform_filters(f, task * BLOCK, scratch, at(packed, task * f.points * f.point_step))


@Kernel
def forward(
    task: int,
    scratch: Floats,
    t: Tiles,
    f: Filters,
    packed: Floats,
    is_packed: int,
    y: Side,
    sum_step: int,
    counting: Ints,
    epilogue_words: KernelEpilogue,
) -> None:
    """A block of outputs for a share of the strips. `sum_step` lies between two points' sums."""
    number, block = divmod(task, (f.outputs + BLOCK - 1) // BLOCK)
    first, last = _strips_of(t, t.share, number)
    sums, spare = scratch, at(scratch, f.points * sum_step)
    panel = at(packed, block * f.points * f.point_step)
    if not is_packed:
        panel, spare = spare, at(spare, f.points * f.point_step)
        _transform_filters(f, block * BLOCK, spare, panel)
    tiles, count = entries_from(t.tiles, (first - t.first) * y.tiles), (last - first) * y.tiles
    for point in range(f.points):
        left, out = at(t.start, point * t.point_step), at(sums, point * sum_step)
        for c in range(0, f.inputs, DEPTH):
            channels, depth = entries_from(t.channels, c), min(DEPTH, f.inputs - c)
            right = at(panel, point * f.point_step + c * BLOCK)
            multiply_two_wide(
                left, tiles, count, channels, depth, right, BLOCK, out, counting, BLOCK, c
            )
    lanes, plane = min(BLOCK, y.channels - block * BLOCK), y.height * y.width
    staged, halfway = spare, at(spare, y.row_count * y.width * BLOCK)
    for strip in range(first, last):
        image, row = strip // y.strips, strip % y.strips * y.row_step
        sweep(y.across, at(sums, (strip - first) * y.tiles * BLOCK), halfway)
        sweep(y.down, halfway, staged)
        pixels = min(y.row_count, y.height - row) * y.width
        apply_to_lanes(epilogue_words, block * BLOCK, lanes, staged, pixels, BLOCK)
        target = at(y.start, image * y.image_step + block * BLOCK * plane + row * y.width)
        transpose(staged, BLOCK, pixels, lanes, target, plane, pixels)


@Kernel
def weight_grad(
    task: int,
    scratch: Floats,
    t: Tiles,
    dy: Side,
    grad_step: int,
    f: Filters,
    counting: Ints,
    adds: int,
) -> None:
    """A block of outputs. Each share of the strips has a whole gradient, from `f.start` on."""
    number, block = divmod(task, (f.outputs + BLOCK - 1) // BLOCK)
    first, last = _strips_of(t, t.share, number)
    grads, sums = scratch, at(scratch, f.points * grad_step)
    _spread(dy, block * BLOCK, first, last, sums, grads, BLOCK)
    filters = at(sums, f.points * f.point_step)
    halfway = at(filters, BLOCK * f.taps * BLOCK)
    clear(sums, f.points * f.point_step)
    tiles, count = entries_from(t.tiles, (first - t.first) * dy.tiles), (last - first) * dy.tiles
    lanes, fan_in = min(BLOCK, f.outputs - block * BLOCK), f.inputs * f.taps
    result = at(f.start, (number * f.outputs + block * BLOCK) * fan_in)
    for c in range(0, f.inputs, GRAD_ROWS):
        channels, rows = entries_from(t.channels, c), min(GRAD_ROWS, f.inputs - c)
        for point in range(f.points):
            left, out = at(t.start, point * t.point_step), at(sums, point * f.point_step)
            right = at(grads, point * grad_step)
            multiply_two_wide(
                left, channels, rows, tiles, count, right, BLOCK, out, counting, BLOCK, 0
            )
        for row in range(0, rows, BLOCK):
            sweep(f.across, at(sums, row * BLOCK), halfway)
            sweep(f.down, halfway, filters)
            length = min(BLOCK, rows - row) * f.taps
            transpose(filters, BLOCK, length, lanes, halfway, length, length)
            for lane in range(lanes):
                source, target = (
                    at(halfway, lane * length),
                    at(result, lane * fan_in + (c + row) * f.taps),
                )
                for i in range(length):
                    target[i] = source[i] + (target[i] if adds else float32(0))
