"""A walk over the windows of channels-last images, with channels in the lanes, and pooling by it.

Each result gathers from a window of the source. Tables give each window's taps along each axis, so
one walk serves any stride, padding and dilation, and the gradients as well as the forward pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.emitter import (
    Count,
    Int,
    Pointer,
    Real,
    Table,
    Truth,
    Variable,
    builder,
    least,
    loop,
    select,
)
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import LINE

_LOWEST = float(np.finfo(np.float32).min)


class Axis(NamedTuple):
    """Each tap has an offset in the source and a *tag*, which both grow by even steps."""

    size: Int
    table: Table  # For each result: its count of taps, and the first one's offset and tag.
    offset_step: Int
    tag_step: Int

    def taps(self, result: Int) -> "Taps":
        count, offset, tag = (self.table[3 * result + word] for word in range(3))
        return Taps(self, count, offset, tag)


class Taps(NamedTuple):
    axis: Axis
    amount: Int
    offset: Int
    tag: Int

    def each(self) -> Iterator[tuple[Int, Int]]:
        for i in loop(0, self.amount):
            yield self.offset + i * self.axis.offset_step, self.tag + i * self.axis.tag_step

    @property
    def last_offset(self) -> Int:
        return self.offset + (self.amount - 1) * self.axis.offset_step


class Walk(NamedTuple):
    """A task takes a `share` of the rows of all images' results."""

    images: Int
    channels: Int
    source_floats: Int  # Of one image.
    share: Int
    rows: Axis
    columns: Axis


class Span(NamedTuple):
    """So many of a pixel's channels are done together. If ragged, its last span has fewer."""

    channels: int
    is_ragged: bool

    def lanes(self, left: Int) -> list[tuple[int, Count]]:
        """Each vector's start and count, when so many of the pixel's channels are left."""
        starts = range(0, self.channels, LANES)
        if self.is_ragged:
            return [(i, left - i) for i in starts]
        return [(i, self.channels - i if i + LANES > self.channels else None) for i in starts]


class Window(NamedTuple):
    """That of one pixel's result, for a span of channels."""

    pixel: Int  # Among those of all images.
    place: Int  # In its own image.
    column: Int
    channel: Int
    offset: Int  # Of that pixel and channel among the results.
    lanes: list[tuple[int, Count]]
    down: Taps  # Their offsets include those of the image and the channel.
    across: Taps

    def taps(self) -> Iterator[tuple[Int, Int, Int]]:
        """Each one's offset in the source, and its two tags."""
        for line, row_tag in self.down.each():
            for offset, column_tag in self.across.each():
                yield line + offset, row_tag, column_tag

    def load(self, start: Pointer) -> list[Real]:
        return [(start + lane).load(count) for lane, count in self.lanes]

    def prefetch(self, start: Pointer) -> None:
        for lane in range(0, len(self.lanes) * LANES, LINE):
            (start + lane).prefetch(cache=2)

    def store(self, array: Pointer, vectors: list[Variable[Real]]) -> None:
        for (lane, count), vector in zip(self.lanes, vectors, strict=True):
            (array + self.offset + lane).store(vector.value, count)

    def variables(self, start: Real) -> list[Variable[Real]]:
        return [Variable(start) for _ in self.lanes]


def windows_of(task: Int, s: Walk, span: Span, step: int = 1) -> Iterator[Window]:
    """Those of every `step`th column."""
    for number in loop(task * s.share, least(s.images * s.rows.size, (task + 1) * s.share)):
        image, row = divmod(number, s.rows.size)
        down = s.rows.taps(row)
        for column in loop(0, s.columns.size, step):
            across = s.columns.taps(column)
            pixel, place = number * s.columns.size + column, row * s.columns.size + column
            for c in loop(0, s.channels, span.channels):
                lanes = span.lanes(s.channels - c)
                rows = down._replace(offset=down.offset + image * s.source_floats + c)
                yield Window(pixel, place, column, c, pixel * s.channels + c, lanes, rows, across)


@Generated
def max_pool(
    task: Int,
    _: Pointer,
    s: Walk,
    x: Pointer,
    y: Pointer,
    argmax: Pointer,
    *,
    span: Span,
    keeps_argmax: bool,
) -> None:
    """A tap's tags add up to its place in the image."""
    for window in windows_of(task, s, span):
        maxima, places = window.variables(Real.of(_LOWEST)), window.variables(Int.of(-1).bits())
        for offset, down, across in window.taps():
            for best, place, value in zip(maxima, places, window.load(x + offset), strict=True):
                wins = value > best.value
                best.value = select(wins, value, best.value)
                place.value = select(wins, (down + across).bits(), place.value)
        window.store(y, maxima)
        if keeps_argmax:
            window.store(argmax, places)


@Generated
def max_pool_grad(
    task: Int, _: Pointer, s: Walk, dy: Pointer, argmax: Pointer, dx: Pointer, *, span: Span
) -> None:
    for window in windows_of(task, s, span):
        sums, here = window.variables(Real.of(0)), window.place.bits()
        for offset, _down, _across in window.taps():
            places, grads = window.load(argmax + offset), window.load(dy + offset)
            for total, place, grad in zip(sums, places, grads, strict=True):
                has_won = Truth(builder().icmp_signed("==", place.words, here.words))
                total.value += select(has_won, grad, Real.of(0))
        window.store(dx, sums)


@Generated
def average_pool(
    task: Int,
    _: Pointer,
    s: Walk,
    x: Pointer,
    y: Pointer,
    areas: Table,
    *,
    span: Span,
    is_backward: bool,
) -> None:
    """Each place of the output has an area to be divided by. A tap's tags add up to that place."""
    for window in windows_of(task, s, span):
        sums = window.variables(Real.of(0))
        for offset, down, across in window.taps():
            for total, value in zip(sums, window.load(x + offset), strict=True):
                total.value += value / areas[down + across].converted() if is_backward else value
        for total in () if is_backward else sums:
            total.value /= areas[window.place].converted()
        window.store(y, sums)
