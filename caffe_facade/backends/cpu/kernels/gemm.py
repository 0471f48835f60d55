"""The product of two matrices as they lie. A task packs the blocks that it needs."""

from typing import NamedTuple

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.bf16 import narrow_if
from caffe_facade.backends.cpu.kernels.emitter import Int, Pointer, Table, least, loop, select
from caffe_facade.backends.cpu.kernels.epilogue import matrix_words
from caffe_facade.backends.cpu.kernels.packing import Packer, Rows, copy_row
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import (
    ROW_STEP,
    Ahead,
    Columns,
    Left,
    Multiplier,
    Target,
)

STRIP = 2 * ROW_STEP  # Rows of the left factor that are copied at a time: whole cache lines.


class Cuts(NamedTuple):
    """Each *part* sums a share of the depth into a result of its own."""

    rows: Int
    row_block: Int
    columns: Columns
    depth: Int
    depth_block: Int
    parts: Int
    streams: Int  # Whether both factors are stored with a row for each step of the depth.
    pitch: Int  # Of the rows of a strip's copy.
    offsets: Table  # Of a strip's rows, in the factor or in the copy.
    counting: Table


@Generated
def product(
    task: Int,
    scratch: Pointer,
    s: Cuts,
    a: Rows,
    b: Rows,
    out: Rows,
    packer: Packer,
    first_pass: Multiplier,
    later_passes: Multiplier,
    *,
    transposes: tuple[bool, bool],
    is_bf16: bool,
) -> None:
    rest, block = divmod(task, s.columns.blocks)
    part, down = divmod(rest, s.rows.parts_of(s.row_block))
    column, panels, tail = s.columns.block(block)
    strip, packed = Rows(scratch, s.pitch), scratch + STRIP * s.pitch
    begin, end = (n * s.depth // s.parts for n in (part, part + 1))
    passes = (end - begin).parts_of(s.depth_block)
    for number in loop(0, passes):
        k, stop = (begin + n * (end - begin) // passes for n in (number, number + 1))
        depth = stop - k
        right = b.corner(column, k) if transposes[1] else b.corner(k, column)
        packer(right, depth, panels, tail, packed, packed)
        addresses = zip(first_pass, later_passes, strict=True)
        multiply = Multiplier(*(select(number > 0, later, first) for first, later in addresses))
        bottom = least(s.rows, (down + 1) * s.row_block)
        for row in loop(down * s.row_block, bottom, STRIP):
            count, left = least(bottom - row, STRIP), a.corner(row, k)
            if transposes[0]:
                width = depth.parts_of(LANES) * LANES
                packer.transposer.call(0, scratch, a.corner(k, row), depth, count, strip, width)
                left = strip
            if is_bf16:
                for i in loop(0, count):
                    copy_row(left.at(i, 0), depth, narrow_if(True, strip.at(i, 0)))
                left = strip
            words = depth.parts_of(2) if is_bf16 else depth
            rows = Left(left.start, s.offsets, count, s.counting, Int.of(1), words, Int.of(1))
            result = matrix_words(out.at(part * s.rows + row, 0), out.step)
            # The first task of a part brings the next pass's rows in from memory, for all tasks.
            coming = depth * s.streams * select(down + block > 0, Int.of(0), Int.of(1))
            ahead = [_share_of(x.corner(stop, 0), coming, row, count, bottom) for x in (a, b)]
            multiply(rows, packed, panels, tail, Target(result, Int.of(0), column), *ahead)


def _share_of(matrix: Rows, depth: Int, first: Int, count: Int, among: Int) -> Ahead:
    floats = depth * matrix.step
    return Ahead(matrix.start + floats * first // among, floats * count // among)
