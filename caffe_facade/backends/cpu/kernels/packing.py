"""Copies matrices into the forms that `tiles` multiplies: transposed, in panels, and in bf16."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels import bf16
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    branches,
    builder,
    greatest,
    least,
    loop,
    select,
    vectors_of,
    when,
)
from caffe_facade.backends.cpu.kernels.primitives import I32, LANES
from caffe_facade.backends.cpu.kernels.tiles import PANEL, Columns
from caffe_facade.backends.cpu.kernels.transpose import emit_transposed

_ROWS_AT_ONCE = 8  # As many runs as the hardware's prefetcher follows with ease.


class Rows(NamedTuple):
    """A matrix whose rows are contiguous."""

    start: Pointer
    step: Int

    def at(self, row: Int | int, column: Int | int) -> Pointer:
        return self.start + (self.step * row + column)

    def corner(self, row: Int | int, column: Int | int) -> "Rows":
        return Rows(self.at(row, column), self.step)


@Generated
def transpose(
    _: Int, __: Pointer, source: Rows, rows: Int, columns: Int, out: Rows, width: Int, *, adds: bool
) -> None:
    """out[c, r] = or += source[r, c], with zeros from `rows` to `width`, within the last vector."""
    # Masked stores are slow, so where it can, the last block overlaps the one before it instead.
    last_row = select((rows >= LANES) & width.equals(rows), rows - LANES, rows)
    last_column = greatest(columns - LANES, 0)
    for top in loop(0, rows, LANES):
        for left in loop(0, columns, LANES):
            r, c = (top, left) if adds else (least(top, last_row), least(left, last_column))
            for is_whole in branches((r + LANES <= rows) & (c + LANES <= columns)):
                counts = () if is_whole else (rows - r, columns - c, width - r)
                _transpose_block(source.corner(r, c), out.corner(c, r), adds, *counts)


def _transpose_block(
    source: Rows,
    out: Rows,
    adds: bool,
    rows: Int | None = None,
    columns: Int | None = None,
    width: Int | None = None,
) -> None:
    def put(number: int, vector: Real) -> None:
        place = out.at(number, 0)
        place.store(place.load(width) + vector if adds else vector, width)

    if rows is None or columns is None:
        loaded = [source.at(i, 0).load() for i in range(LANES)]
    else:  # Even a fully masked load is slow if its address is unmapped, so it rereads a row.
        counts = [select(rows > i, columns, Int.of(0)) for i in range(LANES)]
        loaded = [source.at(least(rows - 1, i), 0).load(n) for i, n in enumerate(counts)]
    for number, vector in enumerate(emit_transposed(builder(), [x.llvm for x in loaded])):
        if columns is None:
            put(number, Real(vector))
        else:
            with when(columns > number):
                put(number, Real(vector))


@Generated
def interleave(
    _: Int, __: Pointer, source: Rows, rows: Int, columns: Int, out: Rows, *, few: int, undoes: bool
) -> None:
    """`transpose` for so few rows of the source, or if it `undoes` that, of `out`.

    The other matrix has no gaps.
    """
    planes, pixels = (out, source.start) if undoes else (source, out.start)
    for i, count in vectors_of(rows if undoes else columns):
        apart = [(planes.at(n, i), count) for n in range(few)]
        starts = range(0, few * LANES, LANES)
        together = [
            (pixels + (i * few + n), None if count is None else count * few - n) for n in starts
        ]
        sources, targets = (together, apart) if undoes else (apart, together)
        vectors = [place.load(lanes).llvm for place, lanes in sources]
        order = np.arange(few * LANES).reshape((LANES, few) if undoes else (few, LANES)).T
        for (place, lanes), chosen in zip(targets, order.reshape(few, LANES).tolist(), strict=True):
            result = Real.of(0).llvm
            for lane, number in enumerate(chosen):
                element = builder().extract_element(vectors[number // LANES], I32(number % LANES))
                result = builder().insert_element(result, element, I32(lane))
            place.store(Real(result), lanes)


@Generated
def transpose_matrices(
    task: Int,
    scratch: Pointer,
    kernel: Int,
    source: Pointer,
    rows: Int,
    columns: Int,
    out: Pointer,
    height: Int,
    width: Int,
) -> None:
    """Each of a stack of dense matrices. A task is a piece of that height and width."""
    rest, across = divmod(task, columns.parts_of(width))
    matrix, down = divmod(rest, rows.parts_of(height))
    row, column, start = down * height, across * width, matrix * rows * columns
    count = least(rows - row, height)
    piece = Rows(source + start, columns).corner(row, column), count, least(columns - column, width)
    kernel.call(0, scratch, piece, Rows(out + start, rows).corner(column, row), count)


def each_panel(panels: Int, tail: Int) -> Iterator[tuple[Int, Int, Int]]:
    """Each one's first column, its columns, and its padded width."""
    for number in loop(0, panels + least(tail, 1)):
        count = select(number < panels, Int.of(PANEL), tail)
        yield number * PANEL, count, count.parts_of(LANES) * LANES


class Packer(NamedTuple):
    """The addresses of `pack` and `transpose`."""

    kernel: Int
    transposer: Int

    def __call__(
        self, source: Rows, depth: Int, panels: Int, tail: Int, scratch: Pointer, out: Pointer
    ) -> None:
        self.kernel.call(0, scratch, source, depth, panels, tail, self.transposer, out)


@Generated
def pack(
    _: Int,
    scratch: Pointer,
    source: Rows,
    depth: Int,
    panels: Int,
    tail: Int,
    transposer: Int,
    out: Pointer,
    *,
    is_transposed: bool,
    is_bf16: bool,
) -> None:
    """A block of panels. For bf16 it goes through `scratch`, which may be `out`, in float32."""
    wide = scratch if is_bf16 else out
    if is_transposed:
        for column, count, width in each_panel(panels, tail):
            target = Rows(wide + column * depth, width)
            transposer.call(0, scratch, source.corner(column, 0), count, depth, target, width)
    else:
        for top in loop(0, depth, _ROWS_AT_ONCE):
            for column, count, width in each_panel(panels, tail):
                target = Rows(wide + column * depth, width)
                for k in loop(top, least(top + _ROWS_AT_ONCE, depth)):
                    source.at(k + _ROWS_AT_ONCE, column).prefetch(cache=2)
                    for j, lanes in vectors_of(count):
                        target.at(k, j).store(source.at(k, column + j).load(lanes))
    for column, _count, width in each_panel(panels, tail) if is_bf16 else ():
        rows = Rows(wide + column * depth, width)
        pairs = Rows(out + column * depth.parts_of(2), width)
        for k in loop(0, depth, 2):
            for j in loop(0, width, LANES):
                odd = select(k + 1 < depth, rows.at(k + 1, j).load(), Real.of(0))
                pairs.at(k // 2, j).store(bf16.paired(rows.at(k, j).load(), odd))


@Generated
def pack_matrices(
    task: Int,
    scratch: Pointer,
    packer: Packer,
    source: Rows,
    source_step: Int,
    depth: Int,
    columns: Columns,
    out: Pointer,
    packed_depth: Int,
    out_step: Int,
    *,
    is_transposed: bool,
) -> None:
    """Each of a stack of matrices, which lie those steps apart. A task is a block."""
    matrix, block = divmod(task, columns.blocks)
    (column, panels, tail), source = columns.block(block), source.corner(0, matrix * source_step)
    corner = source.corner(column, 0) if is_transposed else source.corner(0, column)
    packer(corner, depth, panels, tail, scratch, out + matrix * out_step + column * packed_depth)


def copy_row(source: Pointer, count: Int, out: Pointer) -> None:
    """With zeros to the end of a vector. A narrow `out` may lie where the source does."""
    for i, lanes in vectors_of(count):
        (out + i).store((source + i).load(lanes))
