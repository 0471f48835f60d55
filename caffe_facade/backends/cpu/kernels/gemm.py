"""Matrix products whose left factor is read where it lies. Only the right one is packed."""

from typing import NamedTuple

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_run
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    Ints,
    address_of,
    at,
    entries_from,
    ints_at,
    load,
    load_first,
    store,
    subroutine,
)
from caffe_facade.backends.cpu.kernels.tiles import multiply
from caffe_facade.backends.cpu.kernels.transpose import transpose

ROW_STEP = 24  # All tile heights divide this.
SUMMED_FLOATS = 8192
TURNED_SIDE = 64
_ROWS_AT_ONCE = 8  # As many runs as the hardware's prefetcher follows with ease.


class Matrix(NamedTuple):
    """Element (i, k) lies `across` * i + `along` * k on, within a segment of the depth."""

    start: Floats
    across: int
    along: int
    segment_step: int
    item_step: int


class Layout(NamedTuple):
    """Each *item* is a product of its own, and each of its *parts* sums a share of the depth."""

    rows: int
    columns: int
    depth: int
    segment: int
    parts: int
    row_block: int
    depth_block: int
    block_count: int
    panel_count: int
    panels: Ints  # The first column of each panel, and then the padded width.
    row_offsets: Ints  # Of a block's rows in the left factor.
    counting: Ints


@subroutine
def _pack(
    s: Layout,
    b: Matrix,
    source: Floats,
    length: int,
    first: int,
    last: int,
    depth: int,
    done: int,
    out: Floats,
) -> None:
    """Copy `length` rows of the panels `first` to `last`, as the rows from `done` on of `depth`."""
    origin = s.panels[first]
    if b.along == 1:
        for number in range(first, last):
            start, end = s.panels[number], s.panels[number + 1]
            target = at(out, (start - origin) * depth + done * (end - start))
            count = min(end, s.columns) - start
            transpose(
                at(source, start * b.across),
                b.across,
                count,
                length,
                target,
                end - start,
                end - start,
            )
        return
    step = b.along
    for top in range(0, length, _ROWS_AT_ONCE):
        rows, height = at(source, top * step), min(_ROWS_AT_ONCE, length - top)
        for number in range(first, last):
            start, width = s.panels[number], s.panels[number + 1] - s.panels[number]
            target = at(out, (start - origin) * depth + (done + top) * width - start)
            for j in range(start, start + width, LANES):
                if height == _ROWS_AT_ONCE and j + LANES <= s.columns:
                    for k in range(_ROWS_AT_ONCE):
                        store(target, k * width + j, load(rows, k * step + j))
                else:
                    for k in range(height):
                        store(target, k * width + j, load_first(rows, k * step + j, s.columns - j))


@Kernel
def product(
    task: int,
    scratch: Floats,
    s: Layout,
    a: Matrix,
    b: Matrix,
    out: Floats,
    adds: int,
    epilogue_words: KernelEpilogue,
) -> None:
    """out[i, j] = or += the sum of a(i, k) * b(j, k). Either of b's two steps is 1."""
    rest, down = divmod(task, (s.rows + s.row_block - 1) // s.row_block)
    whole, across = divmod(rest, s.block_count)
    item, part = divmod(whole, s.parts)
    top, first = down * s.row_block, across * s.panel_count // s.block_count
    rows, last = min(s.row_block, s.rows - top), (across + 1) * s.panel_count // s.block_count
    left, right = at(a.start, item * a.item_step + top * a.across), at(b.start, item * b.item_step)
    out, origin = at(out, (whole * s.rows + top) * s.columns), s.panels[first]
    columns, packed = ints_at(address_of(scratch)), at(scratch, 2 * s.depth_block)
    begin, end = part * s.depth // s.parts, (part + 1) * s.depth // s.parts
    passes = (end - begin + s.depth_block - 1) // s.depth_block
    for number in range(passes):
        start = begin + number * (end - begin) // passes
        depth, done = begin + (number + 1) * (end - begin) // passes - start, 0
        while done < depth:
            segment, k = divmod(start + done, s.segment)
            length = min(s.segment - k, depth - done)
            for i in range(length):
                columns[done + i] = segment * a.segment_step + (k + i) * a.along
            source = at(right, segment * b.segment_step + k * b.along)
            _pack(s, b, source, length, first, last, depth, done, packed)
            done += length
        for row in range(0, rows, ROW_STEP):
            count, offsets = min(ROW_STEP, rows - row), entries_from(s.row_offsets, row)
            for panel in range(first, last):
                column = s.panels[panel]
                width = min(s.panels[panel + 1], s.columns) - column
                source, target = (
                    at(packed, (column - origin) * depth),
                    at(out, row * s.columns + column),
                )
                multiply(
                    left,
                    offsets,
                    count,
                    columns,
                    depth,
                    source,
                    width,
                    target,
                    s.counting,
                    s.columns,
                    adds + number,
                )
            if epilogue_words.is_needed and number == passes - 1:
                width = min(s.panels[last], s.columns) - origin
                for i in range(row, row + count):
                    apply_to_run(epilogue_words, top + i, at(out, i * s.columns + origin), width)


@Kernel
def sum_parts(
    task: int, scratch: Floats, parts: Floats, part_count: int, size: int, out: Floats, adds: int
) -> None:
    """In a fixed order, so that the result does not depend on the threads."""
    first = task * SUMMED_FLOATS
    target, count = at(out, first), min(SUMMED_FLOATS, size - first)
    for i in range(0 if adds else count):
        target[i] = float32(0)
    for part in range(part_count):
        source = at(parts, part * size + first)
        for i in range(count):
            target[i] += source[i]


@Kernel
def turn(task: int, scratch: Floats, source: Floats, rows: int, columns: int, out: Floats) -> None:
    """Transpose a matrix."""
    down, across = divmod(task, (columns + TURNED_SIDE - 1) // TURNED_SIDE)
    row, column = down * TURNED_SIDE, across * TURNED_SIDE
    height, width = min(TURNED_SIDE, rows - row), min(TURNED_SIDE, columns - column)
    corner, target = at(source, row * columns + column), at(out, column * rows + row)
    transpose(corner, columns, height, width, target, rows, height)
