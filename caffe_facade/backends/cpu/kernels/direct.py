"""Direct convolution: products whose left matrix is the windows of a padded, channels-last image.

A *line* is a stretch of pixels along the last spatial axis. A *run* is a stretch of a window that
is contiguous in memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.bf16 import narrow_if
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    Table,
    greatest,
    least,
    loop,
    select,
    vectors_of,
    when,
)
from caffe_facade.backends.cpu.kernels.epilogue import matrix_words
from caffe_facade.backends.cpu.kernels.packing import Packer, Rows, copy_row
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import (
    LINE,
    PANEL,
    Ahead,
    Columns,
    Left,
    Multiplier,
    Target,
)
from caffe_facade.ops.array import DType
from caffe_facade.ops.protocol import FLOAT_BYTES


class Windows(NamedTuple):
    """That of output pixel i of a line begins at start + lines[line] + i * step, in group 0."""

    start: Pointer
    lines: Table
    length: Int
    step: Int
    group_step: Int

    def corner(self, pixel: Int) -> Int:
        line, i = divmod(pixel, self.length)
        return self.lines[line] + i * self.step


class Blocks(NamedTuple):
    """The blocks of all groups' outputs, of which a task takes a `share`."""

    groups: Int
    columns: Columns
    share: Int

    @property
    def tasks(self) -> Int:
        return (self.groups * self.columns.blocks).parts_of(self.share)

    def of(self, task: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Each one's group, and then what `Columns.block` gives."""
        stop = least(self.groups * self.columns.blocks, (task + 1) * self.share)
        for number in loop(task * self.share, stop):
            group, block = divmod(number, self.columns.blocks)
            yield group, *self.columns.block(block)


def _padded(columns: Columns) -> Int:
    return columns.width.parts_of(LANES) * LANES


@Generated
def pad(
    task: Int,
    _: Pointer,
    x: Rows,
    lines: Int,
    share: Int,
    places: Table,
    out: Pointer,
    *,
    is_bf16: bool,
) -> None:
    """Copy each line to its place, with zeros around. A last entry of `places` is the end."""
    out = narrow_if(is_bf16, out)
    for line in loop(task * share, least(lines, (task + 1) * share)):
        start, stop = places[line], places[line] + x.step
        for i, lanes in vectors_of(x.step):
            (out + start + i).store(x.at(line, i).load(lanes), lanes)
        for first, end in (select(line > 0, start, Int.of(0)), start), (stop, places[line + 1]):
            for i, lanes in vectors_of(end - first):
                (out + first + i).store(Real.of(0), lanes)


@Generated
def forward(
    task: Int,
    scratch: Pointer,
    x: Windows,
    runs: Table,
    run_count: Int,
    run_length: Int,
    first_pixel: Int,
    pixels: Int,
    pixel_block: Int,
    blocks: Blocks,
    packed: Pointer,
    multiply: Multiplier,
    words: Table,
    pitch: Int,
    *,
    dtype: DType,
    rounds: bool,
) -> None:
    """y[pixel, output] = the sum over the window of x * filters[:, output].

    A thread keeps its table of the windows for its next task. If it `rounds`, each window is one
    pixel, and the table points to the thread's own bf16 copies, which lie `pitch` elements apart.
    """
    down, across = divmod(task, blocks.tasks)
    first, image = down * pixel_block, narrow_if(dtype is DType.BFLOAT16, x.start)
    count, depth = least(pixels - first, pixel_block), run_count * run_length
    memo, rows = scratch.as_table(), (scratch + LINE).as_table()
    copy = narrow_if(True, scratch + LINE + (2 * pixel_block).parts_of(LINE) * LINE)
    with when(~memo[0].equals(down)):
        memo[0] = down
        for line in loop(first // x.length, (first + count).parts_of(x.length)):
            corner, skipped = x.lines[line], line * x.length - first
            for i in loop(greatest(0 - skipped, 0), least(count - skipped, x.length)):
                row, offset = skipped + i, corner + i * x.step
                rows[row] = row * pitch if rounds else offset
                if rounds:
                    copy_row(image + offset, blocks.groups * x.group_step, copy + row * pitch)
    # The tasks of a block of pixels each fetch a share of the next block.
    share = count * x.step // blocks.tasks
    coming = image + x.corner(first + count - 1) + runs[run_count - 1] + across * share
    next_pixels = Ahead(coming, share * dtype.size // FLOAT_BYTES)
    for group, start, panels, tail in blocks.of(across):
        windows = (copy if rounds else image) + group * x.group_step
        left = Left(windows, rows, count, runs, run_count, run_length, Int.of(1))
        filters = packed + (group * _padded(blocks.columns) + start) * depth
        floats = (panels * PANEL + tail) * depth
        out = Target(words, first_pixel + first, group * blocks.columns.width + start)
        multiply(left, filters, panels, tail, out, Ahead(filters + floats, floats), next_pixels)


@Generated
def weight_grad(
    task: Int,
    scratch: Pointer,
    x: Windows,
    taps: Table,
    fan_in: Int,
    lines: Int,
    line_block: Int,
    part_count: Int,
    blocks: Blocks,
    dy: Rows,
    packer: Packer,
    multiply: Multiplier,
    parts: Pointer,
) -> None:
    """parts[part, group, tap, output] += the sum of x * dy[pixel, output] over a share of lines."""
    part, across = divmod(task, blocks.tasks)
    begin, end = (n * lines // part_count for n in (part, part + 1))
    outputs, width = blocks.columns.width, _padded(blocks.columns)
    for line in loop(begin, end, line_block):
        count = least(end - line, line_block)
        for group, start, panels, tail in blocks.of(across):
            grads = dy.corner(line * x.length, group * outputs + start)
            packer(grads, count * x.length, panels, tail, scratch, scratch)
            windows = x.start + group * x.group_step
            left = Left(windows, taps, fan_in, x.lines + line, count, x.length, x.step)
            sums = matrix_words(parts + (part * blocks.groups + group) * fan_in * width, width)
            following = Ahead(grads.at(count * x.length, 0), count * x.length * dy.step)
            multiply(left, scratch, panels, tail, Target(sums, Int.of(0), start), following)


class Bands(NamedTuple):
    """dx, cut along its first spatial axis. A *row* is one index of that axis."""

    rows: Int
    band: Int
    stride: Int
    pad: Int
    out_rows: Int
    out_row_pixels: Int
    padded_row_pixels: Int
    line_count: Int  # Of a row.
    line_length: Int
    lines: Table  # Where each begins in a padded row.
    corners: Int  # A table of where the windows begin in a padded band, from an output row on.
    grads: Table  # Where those outputs' gradients lie.


@Generated
def input_grad(
    task: Int,
    scratch: Pointer,
    s: Bands,
    groups: Int,
    inputs: Int,
    outputs: Int,
    runs: Table,
    run_count: Int,
    columns: Columns,
    dy: Pointer,
    packed: Pointer,
    multiply: Multiplier,
    counting: Table,
    dx: Pointer,
) -> None:
    """dx[window + run, (tap, input)] += the sum over outputs of dy[pixel, output] * filters.

    A run's taps lie side by side in the lanes, so even few channels fill those. A task adds into
    its own padded copy of a band of one group. Each entry of `runs` is a row and a pixel in that.
    """
    rest, group = divmod(task, groups)
    image, band = divmod(rest, s.rows.parts_of(s.band))
    top = band * s.band
    rows = least(s.rows - top, s.band)
    scratch.clear(rows * s.padded_row_pixels * inputs)
    for run in loop(0, run_count):
        # The output rows whose windows put this run inside the band.
        shift = runs[2 * run] - s.pad - top
        first = greatest(0 - shift, 0).parts_of(s.stride)
        stop = least(greatest(rows - shift, 0).parts_of(s.stride), s.out_rows)
        pixel = (image * s.out_rows + first) * s.out_row_pixels
        grads, count = dy + (pixel * groups + group) * outputs, (stop - first) * s.out_row_pixels
        left = Left(grads, s.grads, count, counting, Int.of(1), outputs, Int.of(1))
        corner = (first * s.stride + shift) * s.padded_row_pixels + runs[2 * run + 1]
        with when(count > 0):
            for block in loop(0, columns.blocks):
                start, panels, tail = columns.block(block)
                filters = packed + ((group * run_count + run) * _padded(columns) + start) * outputs
                out = Target(matrix_words(scratch + corner * inputs, inputs), s.corners, start)
                floats = (panels * PANEL + tail) * outputs
                multiply(left, filters, panels, tail, out, Ahead(filters + floats, floats))
    # With one group, a line is contiguous in dx too.
    pieces = select(groups > 1, s.line_length, Int.of(1))
    for line in loop(0, rows * s.line_count):
        row, number = divmod(line, s.line_count)
        source = scratch + (row * s.padded_row_pixels + s.lines[number]) * inputs
        pixel = ((image * s.rows + top) * s.line_count + line) * s.line_length
        for piece in loop(0, pieces):
            target = dx + ((pixel + piece) * groups + group) * inputs
            for i, lanes in vectors_of(s.line_length // pieces * inputs):
                (target + i).store((source + piece * inputs + i).load(lanes), lanes)
