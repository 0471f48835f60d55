"""Depthwise convolution, as a walk over windows. The filters are (taps, channels)."""

from collections.abc import Iterator
from typing import NamedTuple

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.bf16 import narrow_if
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    Table,
    branches,
    least,
    select,
    when,
)
from caffe_facade.backends.cpu.kernels.epilogue import Finish
from caffe_facade.backends.cpu.kernels.tiles import (
    LINE,
    PANEL,
    Ahead,
    Columns,
    Left,
    Multiplier,
    Target,
)
from caffe_facade.backends.cpu.kernels.windows import Span, Walk, Window, windows_of

_AHEAD = 256  # Floats.


class Stencil(NamedTuple):
    """How a row of the filter joins several results that lie side by side to the source's columns.

    Unrolled, those results share their loads. Without one, a kernel reads the walk's table.
    """

    results: int
    advance: int  # In the source, to the next such results.
    columns: tuple[tuple[int, tuple[tuple[int, int], ...]], ...]  # Each with its (result, tap)s.


class Source(NamedTuple):
    start: Pointer
    width: Int
    zeros: Pointer  # They stand for the padding.
    tap_step: Int  # In the filters. A tap's tags add up to its offset there.


# Loaded vectors of the source, each with the results that it is a term of, and by which tap.
_Terms = Iterator[tuple[list[Real], list[tuple[int, int]]]]


def _terms(
    s: Walk, window: Window, x: Source, stencil: Stencil | None
) -> Iterator[tuple[Int, _Terms]]:
    """Some at a time, with the offset of the tap that they count from."""
    if stencil is None:
        for offset, down, across in window.taps():
            yield down + across, iter([(window.load(x.start + offset), [(0, 0)])])
        return
    first = window.column // stencil.results * stencil.advance

    def load(line: Int, j: int, may_be_outside: bool) -> list[Real]:
        column = first + j
        place = x.start + line + first * s.channels + s.channels * j
        if may_be_outside:
            place = select((column >= 0) & (column < x.width), place, x.zeros)
        return window.load(place)

    # The hardware would not foresee this order. Only the last row is new to the cache.
    coming = window.down.last_offset + (first + stencil.advance + 1) * s.channels
    for column in range(stencil.advance):
        window.prefetch(x.start + coming + s.channels * column + _AHEAD)
    is_inner = (first + stencil.columns[0][0] >= 0) & (first + stencil.columns[-1][0] < x.width)
    for inner in branches(is_inner):
        for line, down in window.down.each():
            yield down, ((load(line, j, not inner), list(uses)) for j, uses in stencil.columns)


@Generated
def convolve(
    task: Int,
    scratch: Pointer,
    s: Walk,
    x: Source,
    filters: Pointer,
    words: Table,
    *,
    span: Span,
    stencil: Stencil | None,
    finish: Finish,
    to_scratch: bool,
) -> None:
    """With `to_scratch`, that gets the task's share of the one output."""
    results, origin = stencil.results if stencil else 1, finish.origin(words)
    if to_scratch:
        first = task * s.share * s.columns.size
        origin.words[-1] = (narrow_if(finish.is_narrow, scratch) + (0 - first * s.channels)).address
    for window in windows_of(task, s, span, results):
        sums = [window.variables(Real.of(0)) for _ in range(results)]
        corner = origin.moved(window.pixel, window.channel)
        for result in range(results):
            corner.moved(results + result, _AHEAD).prefetch()
        for offset, terms in _terms(s, window, x, stencil):
            for values, uses in terms:
                for result, tap in uses:
                    weights = window.load(filters + window.channel + offset + x.tap_step * tap)
                    for total, value, weight in zip(sums[result], values, weights, strict=True):
                        total.value = value.fma(weight, total.value)
        storers = [corner.moved(0, lane).storer(count) for lane, count in window.lanes]
        for result, totals in enumerate(sums):
            with when(window.column + result < s.columns.size):
                for store, total in zip(storers, totals, strict=True):
                    store(result, total.value)


@Generated
def weight_grad(
    task: Int,
    _: Pointer,
    s: Walk,
    x: Source,
    dy: Pointer,
    parts: Pointer,
    size: Int,
    *,
    span: Span,
    stencil: Stencil | None,
) -> None:
    """Each task makes a part of that `size`: (taps, channels), padded to whole spans."""
    part, results = parts + task * size, stencil.results if stencil else 1
    part.clear(size)
    for window in windows_of(task, s, span, results):
        for result in range(results):
            window.prefetch(dy + window.offset + s.channels * (results + result) + _AHEAD)
        grads = [
            window.load(
                select(
                    window.column + n < s.columns.size, dy + window.offset + s.channels * n, x.zeros
                )
            )
            for n in range(results)
        ]
        for offset, terms in _terms(s, window, x, stencil):
            row, sums = part + window.channel + offset, dict[tuple[int, int], Real]()
            for values, uses in terms:
                for result, tap in uses:
                    for (lane, _count), value, grad in zip(
                        window.lanes, values, grads[result], strict=True
                    ):
                        if (tap, lane) not in sums:
                            sums[tap, lane] = (row + x.tap_step * tap + lane).load()
                        sums[tap, lane] = value.fma(grad, sums[tap, lane])
            for (tap, lane), total in sums.items():
                (row + x.tap_step * tap + lane).store(total)


@Generated
def separable(
    task: Int,
    scratch: Pointer,
    depthwise: Int,
    arguments: Table,
    x: Pointer,
    band_floats: Int,
    row_floats: Int,
    pixels: Int,
    band: Int,
    depth: Int,
    offsets: Table,
    columns: Columns,
    packed: Pointer,
    multiply: Multiplier,
    words: Table,
) -> None:
    """A block of a 1x1 convolution's outputs for a `band` of pixels, which `depthwise` makes.

    A thread keeps its last band, for the next block. The band comes from so many floats of x.
    """
    number, block = divmod(task, columns.blocks)
    memo, between = scratch.as_table(), scratch + LINE
    with when(~memo[0].equals(number)):
        depthwise.call_with(number, between, arguments)
        memo[0] = number
    count, (column, panels, tail) = least(pixels - number * band, band), columns.block(block)
    left = Left(between, offsets, count, offsets, Int.of(1), depth, Int.of(1))
    filters, floats = packed + column * depth, (panels * PANEL + tail) * depth
    share = band_floats // columns.blocks
    next_band = Ahead(x + (number + 1) * band_floats + row_floats + block * share, share)
    out = Target(words, number * band, column)
    multiply(left, filters, panels, tail, out, Ahead(filters + floats, floats), next_band)
