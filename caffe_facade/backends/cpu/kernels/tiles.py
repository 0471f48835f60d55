"""The register-tiled matrix product behind the convolutions and GEMM.

The left matrix is read where it lies, through tables of offsets, which can express the windows of
any convolution. The right one is packed in *panels*: each is a few vectors wide, and has its rows
one after another. The last panel, the *tail*, may have another width.

In bf16, each step along the depth takes a *pair* of neighbours from both matrices.
"""

from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels import bf16
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    Table,
    Variable,
    least,
    loop,
    select,
    when,
)
from caffe_facade.backends.cpu.kernels.epilogue import Finish
from caffe_facade.backends.cpu.kernels.primitives import LANES, REGISTERS

# For panels of 1, 2, ... vectors, the height of a tile and that of the ones that finish a matrix.
# The sums, a panel's row and one broadcast value must fit the vector registers, and the pointers to
# the rows the general ones.
_HEIGHTS = ((8, 4), (8, 4), (8, 5), (6, 4)) if REGISTERS == 32 else ((8, 4), (6, 4), (4, 3))
ROW_STEP = 24  # Whole tiles of any width.
PANEL = (4 if REGISTERS == 32 else 2) * LANES
WIDEST = len(_HEIGHTS) * LANES
_UNROLLED = 2
LINE = 16  # Floats in a cache line.
# Lines of each `Ahead` to prefetch in `_UNROLLED` steps: a quarter of those read from the panel.
_FETCHES = max(1, _UNROLLED * PANEL // LINE // 4)


class Left(NamedTuple):
    """Row i holds start[rows[i] + runs[r] + k * step] for each run r, and k up to `length`.

    In bf16 the offsets count bf16 elements, and `length` counts pairs.
    """

    start: Pointer
    rows: Table
    height: Int
    runs: Table
    run_count: Int
    length: Int
    step: Int


class Target(NamedTuple):
    """The `Finish` gets its `words`, and row i of the product as `row` + i.

    If the rows are scattered, `row` is instead the address of a table of them.
    """

    words: Table
    row: Int
    column: Int


class Ahead(NamedTuple):
    """So many floats are to be prefetched, at an even pace, for a later product."""

    start: Pointer
    floats: Int


class Columns(NamedTuple):
    """How a right matrix is cut into panels, and those into *blocks* that fit the L2 cache."""

    width: Int
    panels: Int  # Without the tail, which belongs to the last block.
    blocks: Int

    def block(self, number: Int) -> tuple[Int, Int, Int]:
        """Its first column, its whole panels, and the columns of its tail."""
        tail = self.width - self.panels * PANEL
        first, stop = (
            n * (self.panels + least(tail, 1)) // self.blocks for n in (number, number + 1)
        )
        tail = select(stop > self.panels, tail, Int.of(0))
        return first * PANEL, least(stop, self.panels) - first, tail


class Multiplier(NamedTuple):
    """The addresses of `multiply` for whole panels and for the tail."""

    whole: Int
    tail: Int

    def __call__(
        self, a: Left, packed: Pointer, panels: Int, tail: Int, out: Target, *ahead: Ahead
    ) -> None:
        whole, nothing = panels * PANEL, Ahead(packed, Int.of(0))
        ahead = (*ahead, nothing, nothing)[:2]
        with when(panels > 0):
            self.whole.call(0, packed, a, whole, out, ahead)
        with when(tail > 0):
            rest = out._replace(column=out.column + whole)
            ahead = tuple(Ahead(start, select(panels > 0, Int.of(0), n)) for start, n in ahead)
            self.tail.call(0, packed + whole * a.run_count * a.length, a, tail, rest, ahead)


class Tile(NamedTuple):
    """What the code of a product depends on."""

    width: int  # The columns of a panel.
    finish: Finish
    is_bf16: bool = False
    is_odd: bool = False  # Whether each run ends in half a pair.
    is_scattered: bool = False
    is_strided: bool = False  # Whether the left matrix has a `step` other than 1.
    run_length: int | None = None  # If runs are so short that they should be unrolled.

    @property
    def vectors(self) -> list[tuple[int, int | None]]:
        """Each one's first column and, if it is not whole, its count of lanes."""
        starts = range(0, self.width, LANES)
        return [(j, self.width - j if j + LANES > self.width else None) for j in starts]


@Generated
def multiply(
    _: Int,
    packed: Pointer,
    a: Left,
    columns: Int,
    out: Target,
    ahead: Ahead,
    also_ahead: Ahead,
    *,
    tile: Tile,
) -> None:
    """A tile's rows stay in the L1 cache while all panels pass. Each sum is taken in order."""
    (tall, low), depth = _HEIGHTS[len(tile.vectors) - 1], a.run_count * a.length
    # Two low tiles waste fewer rows than a tall one and a nearly empty one.
    whole, rest = divmod(a.height, tall)
    takes_two = (rest > 0) & (rest + tall <= 2 * low) & (whole > 0)
    tall_rows = tall * select(takes_two, whole - 1, whole)
    rounds = a.height.parts_of(tall) * columns.parts_of(tile.width) * depth // _UNROLLED + 1
    fetches = _FETCHES * [
        (Variable(x.start), least(x.floats.parts_of(rounds * _FETCHES), LINE))
        for x in (ahead, also_ahead)
    ]
    origin = tile.finish.origin(out.words).moved(0, out.column)
    for height, start, stop in (tall, 0, tall_rows), (low, tall_rows, a.height):
        for first in loop(start, stop, height):
            # A low tile that overhangs the matrix repeats the last row, and does not store it.
            numbers = [first + i for i in range(height)]
            numbers = numbers if height == tall else [least(n, stop - 1) for n in numbers]
            rows = [bf16.narrow_if(tile.is_bf16, a.start) + a.rows[number] for number in numbers]
            corner = origin if tile.is_scattered else origin.moved(out.row + first, 0)
            for column in loop(0, columns, tile.width):
                for i, line in product(range(height), range(0, tile.width, LINE)):
                    if not tile.is_scattered:  # For the tile below.
                        corner.moved(height + i, column + line).prefetch()
                sums = _sums(tile, a, rows, packed + column * depth, fetches)
                storers = [corner.moved(0, column + j).storer(count) for j, count in tile.vectors]
                for i, totals in enumerate(sums):
                    with nullcontext() if height == tall else when(first + i < stop):
                        row = Table.at(out.row)[first + i] if tile.is_scattered else i
                        for store, total in zip(storers, totals, strict=True):
                            store(row, total.value)


def _sums(
    tile: Tile,
    a: Left,
    rows: list[Pointer],
    panel: Pointer,
    fetches: list[tuple[Variable[Pointer], Int]],
) -> list[list[Variable[Real]]]:
    sums = [[Variable(Real.of(0)) for _ in tile.vectors] for _ in rows]
    right, multiply_add = Variable(panel), bf16.dot_of_pairs if tile.is_bf16 else Real.fma

    def advance(offset: Variable[Int], steps: int, is_half: bool = False) -> None:
        for _ in range(steps):
            factors = [(right.value + j).load() for j, _count in tile.vectors]
            for row, totals in zip(rows, sums, strict=True):
                left = row[offset.value].in_every_lane()
                # What follows a run may be NaN, which the panel's zero would not cancel.
                left = bf16.lower_halves(left) if is_half else left
                for factor, total in zip(factors, totals, strict=True):
                    total.value = multiply_add(left, factor, total.value)
            right.value += len(factors) * LANES
            offset.value += a.step if tile.is_strided else 1 + tile.is_bf16

    for run in loop(0, a.run_count):
        offset = Variable(a.runs[run])
        if tile.run_length:
            advance(offset, tile.run_length - tile.is_odd)
        else:
            whole = a.length - int(tile.is_odd)
            for _ in loop(0, whole // _UNROLLED):
                advance(offset, _UNROLLED)
                for wanted, pace in fetches:
                    wanted.value.prefetch(cache=2)
                    wanted.value += pace
            for _ in loop(0, whole % _UNROLLED):
                advance(offset, 1)
        advance(offset, tile.is_odd, is_half=True)
    return sums
