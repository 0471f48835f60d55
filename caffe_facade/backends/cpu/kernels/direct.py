"""Direct convolution, with channels in the vector lanes. `convolutions.direct` explains the tables.

An image is cut into *bands* along its first spatial axis. A *row* is one index of that axis,
and a *line* is a stretch along the last axis.
"""

from typing import NamedTuple

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_lanes
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    Ints,
    at,
    clear,
    entries_from,
    load,
    load_first,
    store,
    subroutine,
)
from caffe_facade.backends.cpu.kernels.tiles import PANEL_FLOATS, multiply
from caffe_facade.backends.cpu.kernels.transpose import transpose

# Outputs are finished in blocks that stay in the L1 cache. All tile heights divide this.
PIXEL_BLOCK = 96
TAP_BLOCK = 256


class Layout(NamedTuple):
    """Sizes and tables of one convolution. Channels are counted within a group."""

    groups: int
    inputs: int
    outputs: int
    fan_in: int
    rows: int
    out_rows: int
    out_row_size: int
    row_stride: int
    row_pad: int
    row_reach: int
    padded_row_size: int
    line_count: int
    line_length: int
    band: int
    bands: int
    panel_count: int
    lines: Ints  # Where each line of a row starts in the padded row.
    pixels: Ints  # Where the window of each output of a band starts in the padded band.
    counting: Ints  # 0, 1, 2...
    panels: Ints  # The first column of each panel, and then the padded width.


@subroutine
def _stage(s: Layout, x: Floats, plane: int, band: int, out: Floats) -> int:
    """Copy the padded input rows of an output band to `out`. Returns the band's output count."""
    out_rows = min(s.band, s.out_rows - band * s.band)
    held = (s.band - 1) * s.row_stride + s.row_reach
    top = band * s.band * s.row_stride - s.row_pad
    clear(out, s.inputs * held * s.padded_row_size)
    for channel in range(s.inputs):
        for row in range(max(top, 0), min(top + held, s.rows)):
            source_row = ((plane * s.inputs + channel) * s.rows + row) * s.line_count
            target_row = at(out, (channel * held + row - top) * s.padded_row_size)
            for line in range(s.line_count):
                source = at(x, (source_row + line) * s.line_length)
                target = at(target_row, s.lines[line])
                # The zeros past a line's end fall on padding, or where a later line will go.
                for i in range(0, s.line_length, LANES):
                    store(target, i, load_first(source, i, s.line_length - i))
    return out_rows * s.out_row_size


@subroutine
def _panel(s: Layout, number: int) -> tuple[int, int, int]:
    """A panel's first output channel, how many it holds, and its padded width."""
    start, end = s.panels[number], s.panels[number + 1]
    return start, min(end, s.outputs) - start, end - start


@Kernel
def pack_weights(
    task: int, scratch: Floats, s: Layout, weights: Floats, packed: Floats, is_stale: Ints
) -> None:
    if not is_stale[0]:
        return
    group, number = divmod(task, s.panel_count)
    start, channels, width = _panel(s, number)
    source = at(weights, (group * s.outputs + start) * s.fan_in)
    target = at(packed, (group * s.panels[s.panel_count] + start) * s.fan_in)
    transpose(source, s.fan_in, channels, s.fan_in, target, width, width)


@Kernel
def forward(
    task: int,
    scratch: Floats,
    s: Layout,
    taps: Ints,
    x: Floats,
    packed: Floats,
    epilogue_words: KernelEpilogue,
    y: Floats,
) -> None:
    """y[pixel, output] = sum over taps of x[pixel + tap] * weights[tap, output]."""
    plane, band = divmod(task, s.bands)
    group, out_plane = plane % s.groups, s.out_rows * s.out_row_size
    block, staged = scratch, at(scratch, PIXEL_BLOCK * PANEL_FLOATS)
    pixels = _stage(s, x, plane, band, staged)
    for number in range(s.panel_count):
        start, channels, width = _panel(s, number)
        panel = at(packed, (group * s.panels[s.panel_count] + start) * s.fan_in)
        target = at(y, (plane * s.outputs + start) * out_plane + band * s.band * s.out_row_size)
        for first in range(0, pixels, PIXEL_BLOCK):
            count = min(PIXEL_BLOCK, pixels - first)
            windows = entries_from(s.pixels, first)
            multiply(
                staged, windows, count, taps, s.fan_in, panel, width, block, s.counting, width, 0
            )
            apply_to_lanes(epilogue_words, group * s.outputs + start, channels, block, count, width)
            transpose(block, width, count, channels, at(target, first), out_plane, count)


@Kernel
def weight_grad_parts(
    task: int,
    scratch: Floats,
    s: Layout,
    taps: Ints,
    x: Floats,
    dy: Floats,
    parts: Floats,
    part_count: int,
    images: int,
) -> None:
    """part[tap, output] = sum of x[tap + pixel] * dy[pixel, output], over a share of the bands."""
    whole, number = divmod(task, s.panel_count)
    part, group = divmod(whole, s.groups)
    start, channels, width = _panel(s, number)
    total = at(parts, (whole * s.panels[s.panel_count] + start) * s.fan_in)
    clear(total, s.fan_in * width)
    out_plane, pieces = s.out_rows * s.out_row_size, images * s.bands
    panel, staged = scratch, at(scratch, s.band * s.out_row_size * PANEL_FLOATS)
    for piece in range(part * pieces // part_count, (part + 1) * pieces // part_count):
        image, band = divmod(piece, s.bands)
        plane = image * s.groups + group
        pixels = _stage(s, x, plane, band, staged)
        source = at(dy, (plane * s.outputs + start) * out_plane + band * s.band * s.out_row_size)
        transpose(source, out_plane, channels, pixels, panel, width, width)
        multiply(
            staged, taps, s.fan_in, s.pixels, pixels, panel, width, total, s.counting, width, 1
        )


@Kernel
def add_weight_grad(
    task: int, scratch: Floats, s: Layout, parts: Floats, part_count: int, out: Floats, adds: int
) -> None:
    """Adds the parts in a fixed order, so that the result does not depend on the threads."""
    whole, block = divmod(task, (s.fan_in + TAP_BLOCK - 1) // TAP_BLOCK)
    group, number = divmod(whole, s.panel_count)
    start, channels, width = _panel(s, number)
    first = block * TAP_BLOCK
    count, padded = min(TAP_BLOCK, s.fan_in - first), s.panels[s.panel_count]
    total, turned = scratch, at(scratch, TAP_BLOCK * PANEL_FLOATS)
    clear(total, count * width)
    for part in range(part_count):
        source = at(parts, ((part * s.groups + group) * padded + start) * s.fan_in + first * width)
        for i in range(count * width):
            total[i] += source[i]
    transpose(total, width, count, channels, turned, TAP_BLOCK, count)
    for channel in range(channels):
        target = at(out, (group * s.outputs + start + channel) * s.fan_in + first)
        for i in range(count):
            target[i] = turned[channel * TAP_BLOCK + i] + (target[i] if adds else float32(0))


@Kernel
def pack_weight_runs(
    task: int, scratch: Floats, s: Layout, runs: int, weights: Floats, packed: Floats
) -> None:
    """Rearrange one output's weights from (input, run, tap) to panels of (tap, input) a run."""
    group, output = divmod(task, s.outputs)
    taps, padded = s.fan_in // s.inputs, s.panels[s.panel_count]
    length = s.fan_in // runs
    transpose(at(weights, task * s.fan_in), taps, s.inputs, taps, scratch, s.inputs, s.inputs)
    for run in range(runs):
        for number in range(s.panel_count):
            start, end = s.panels[number], s.panels[number + 1]
            panel = at(packed, ((group * runs + run) * padded + start) * s.outputs)
            for i in range(start, end, LANES):
                values = load_first(scratch, run * length + i, length - i)
                store(panel, output * (end - start) + i - start, values)


@Kernel
def input_grad(
    task: int,
    scratch: Floats,
    s: Layout,
    runs: int,
    run_rows: Ints,
    run_offsets: Ints,
    out_planes: Ints,
    dy: Floats,
    packed: Floats,
    dx: Floats,
) -> None:
    """dx[pixel + run, (tap, input)] += sum over outputs of dy[pixel, output] * weights.

    With channels last, the neighbouring taps of a *run* are contiguous in dx, so even few
    channels fill the lanes. Bands are of input rows, so no two tasks add to the same element.
    """
    plane, band = divmod(task, s.bands)
    top = band * s.band
    rows, padded = min(s.band, s.rows - top), s.panels[s.panel_count]
    clear(scratch, rows * s.padded_row_size * s.inputs + LANES)
    for run in range(runs):
        # The output rows whose windows put this run inside the band.
        shift = run_rows[run] - s.row_pad - top
        first = max(0, -(shift // s.row_stride))
        last = min(s.out_rows, (rows - 1 - shift) // s.row_stride + 1)
        pixels = (last - first) * s.out_row_size
        source = at(dy, (plane * s.outputs * s.out_rows + first) * s.out_row_size)
        corner = (first * s.row_stride + shift) * s.padded_row_size + run_offsets[run]
        for number in range(s.panel_count):
            start, width = s.panels[number], s.panels[number + 1] - s.panels[number]
            panel = at(packed, ((plane % s.groups * runs + run) * padded + start) * s.outputs)
            target = at(scratch, corner * s.inputs + start)
            multiply(
                source,
                s.counting,
                pixels,
                out_planes,
                s.outputs,
                panel,
                width,
                target,
                s.pixels,
                s.inputs,
                1,
            )
    _unstage(s, scratch, rows, dx, plane, top)


@subroutine
def _unstage(s: Layout, band: Floats, rows: int, dx: Floats, plane: int, top: int) -> None:
    """Copy a padded band with channels last to its place in dx."""
    row_size = s.line_count * s.line_length
    target = at(dx, (plane * s.inputs * s.rows + top) * row_size)
    # Close the gaps first, so that the transposition works on long stretches.
    length = s.line_length * s.inputs
    if s.padded_row_size != row_size:
        for line in range(rows * s.line_count):
            start = line // s.line_count * s.padded_row_size + s.lines[line % s.line_count]
            source, closed = at(band, start * s.inputs), at(band, line * length)
            whole = length // LANES * LANES
            for i in range(0, whole, LANES):
                store(closed, i, load(source, i))
            for i in range(whole, length):
                closed[i] = source[i]
    transpose(band, s.inputs, rows * row_size, s.inputs, target, s.rows * row_size, rows * row_size)
