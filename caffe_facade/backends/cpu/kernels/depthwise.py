"""Depthwise convolution. A task has one channel in each lane, over a band of one image's rows.

In its scratch, tap t of the window of output p lies at taps[t] + pixels[p].
"""

from typing import NamedTuple

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_lanes
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    Ints,
    add,
    at,
    clear,
    fma,
    load,
    splat,
    store,
    subroutine,
)
from caffe_facade.backends.cpu.kernels.transpose import transpose

AT_ONCE = 4  # Sums in flight, to cover the latency of an addition.


class Layout(NamedTuple):
    channels: int
    height: int
    width: int
    out_height: int
    out_width: int
    row_stride: int
    row_pad: int
    row_reach: int
    column_pad: int
    padded_width: int
    tap_count: int
    band: int
    bands: int
    taps: Ints
    pixels: Ints  # With AT_ONCE entries to spare.


@subroutine
def _share(s: Layout, task: int) -> tuple[int, int, int, int]:
    """A task's first channel, their number, the first one's plane, and the first row."""
    whole, band = divmod(task, s.bands)
    image, block = divmod(whole, (s.channels + LANES - 1) // LANES)
    first = block * LANES
    return first, min(LANES, s.channels - first), image * s.channels + first, band * s.band


@subroutine
def _stage(
    s: Layout, x: Floats, plane: int, lanes: int, first: int, rows: int, out: Floats
) -> None:
    """The padded input of so many output rows."""
    top, held = first * s.row_stride - s.row_pad, (rows - 1) * s.row_stride + s.row_reach
    for row in range(top, top + held):
        line = at(out, (row - top) * s.padded_width * LANES)
        width = s.width if 0 <= row < s.height else 0
        for column in range(s.column_pad):
            store(line, column * LANES, splat(0.0))
        for column in range(s.column_pad + width, s.padded_width):
            store(line, column * LANES, splat(0.0))
        source, target = at(x, (plane * s.height + row) * s.width), at(line, s.column_pad * LANES)
        transpose(source, s.height * s.width, lanes, width, target, LANES, LANES)


@subroutine
def _regions(s: Layout, scratch: Floats, outputs: int) -> tuple[Floats, Floats, Floats]:
    """Room for the filters, for the outputs, and for the padded input."""
    results = at(scratch, s.tap_count * LANES)
    return scratch, results, at(results, (outputs + AT_ONCE) * LANES)


@Kernel
def forward(
    task: int, scratch: Floats, s: Layout, x: Floats, weights: Floats, f: KernelEpilogue, y: Floats
) -> None:
    channel, lanes, plane, first = _share(s, task)
    rows, out_plane = min(s.band, s.out_height - first), s.out_height * s.out_width
    count = rows * s.out_width
    filters, results, staged = _regions(s, scratch, count)
    source = at(weights, channel * s.tap_count)
    transpose(source, s.tap_count, lanes, s.tap_count, filters, LANES, LANES)
    _stage(s, x, plane, lanes, first, rows, staged)
    for p in range(0, count, AT_ONCE):
        x0, x1 = at(staged, s.pixels[p]), at(staged, s.pixels[p + 1])
        x2, x3 = at(staged, s.pixels[p + 2]), at(staged, s.pixels[p + 3])
        y0 = y1 = y2 = y3 = splat(0.0)
        for t in range(s.tap_count):
            tap, weight = s.taps[t], load(filters, t * LANES)
            y0, y1 = fma(load(x0, tap), weight, y0), fma(load(x1, tap), weight, y1)
            y2, y3 = fma(load(x2, tap), weight, y2), fma(load(x3, tap), weight, y3)
        store(results, p * LANES, y0)
        store(results, (p + 1) * LANES, y1)
        store(results, (p + 2) * LANES, y2)
        store(results, (p + 3) * LANES, y3)
    apply_to_lanes(f, channel, lanes, results, count, LANES)
    target = at(y, plane * out_plane + first * s.out_width)
    transpose(results, LANES, count, lanes, target, out_plane, count)


@Kernel
def weight_grad_parts(
    task: int, scratch: Floats, s: Layout, x: Floats, dy: Floats, parts: Floats
) -> None:
    """Each band of each image is a part."""
    channel, lanes, plane, first = _share(s, task)
    rows, out_plane = min(s.band, s.out_height - first), s.out_height * s.out_width
    count = rows * s.out_width
    sums, grads, staged = _regions(s, scratch, count)
    source = at(dy, plane * out_plane + first * s.out_width)
    transpose(source, out_plane, lanes, count, grads, LANES, LANES)
    _stage(s, x, plane, lanes, first, rows, staged)
    whole = count // AT_ONCE * AT_ONCE
    for t in range(s.tap_count):
        window = at(staged, s.taps[t])
        w0 = w1 = w2 = w3 = splat(0.0)
        for p in range(0, whole, AT_ONCE):
            w0 = fma(load(window, s.pixels[p]), load(grads, p * LANES), w0)
            w1 = fma(load(window, s.pixels[p + 1]), load(grads, (p + 1) * LANES), w1)
            w2 = fma(load(window, s.pixels[p + 2]), load(grads, (p + 2) * LANES), w2)
            w3 = fma(load(window, s.pixels[p + 3]), load(grads, (p + 3) * LANES), w3)
        for p in range(whole, count):
            w0 = fma(load(window, s.pixels[p]), load(grads, p * LANES), w0)
        store(sums, t * LANES, add(add(w0, w1), add(w2, w3)))
    part = plane // s.channels * s.bands + task % s.bands
    target = at(parts, (part * s.channels + channel) * s.tap_count)
    transpose(sums, LANES, s.tap_count, lanes, target, s.tap_count, s.tap_count)


@Kernel
def input_grad(
    task: int, scratch: Floats, s: Layout, dy: Floats, weights: Floats, dx: Floats
) -> None:
    """Bands are of input rows here, so that no two tasks add to the same element."""
    channel, lanes, plane, top = _share(s, task)
    bottom, out_plane = min(s.height, top + s.band), s.out_height * s.out_width
    first = max(0, (top + s.row_pad - s.row_reach) // s.row_stride + 1)
    rows = max(0, min(s.out_height, (bottom - 1 + s.row_pad) // s.row_stride + 1) - first)
    count, line = rows * s.out_width, s.padded_width * LANES
    filters, grads, staged = _regions(s, scratch, count)
    source = at(weights, channel * s.tap_count)
    transpose(source, s.tap_count, lanes, s.tap_count, filters, LANES, LANES)
    source = at(dy, plane * out_plane + first * s.out_width)
    transpose(source, out_plane, lanes, count, grads, LANES, LANES)
    # The windows reach beyond the band, so there is room for that on both sides.
    band = at(staged, s.row_reach * line)
    clear(staged, (bottom - top + 2 * s.row_reach) * line)
    for t in range(s.tap_count):
        window = at(band, (first * s.row_stride - s.row_pad - top) * line + s.taps[t])
        weight = load(filters, t * LANES)
        for p in range(count):
            pixel = s.pixels[p]
            store(window, pixel, fma(load(grads, p * LANES), weight, load(window, pixel)))
    for row in range(bottom - top):  # Close the gaps, to transpose one long stretch.
        source, closed = (
            at(band, row * line + s.column_pad * LANES),
            at(staged, row * s.width * LANES),
        )
        for column in range(s.width):
            store(closed, column * LANES, load(source, column * LANES))
    count, target = (bottom - top) * s.width, at(dx, (plane * s.height + top) * s.width)
    transpose(staged, LANES, count, lanes, target, s.height * s.width, count)
