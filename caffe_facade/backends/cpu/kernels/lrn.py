"""Normalisation across the channels of a channels-last image. A task takes a `share` of pixels.

Each window is summed afresh, because a running sum would lose small terms after large ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    Variable,
    least,
    loop,
    vectors_of,
)


class Settings(NamedTuple):
    """The fields of `geometry.Lrn`, and then the sizes."""

    radius: Int
    k: Real
    weight: Real
    beta: Real
    pixels: Int
    channels: Int
    share: Int
    pitch: Int  # Of the pixels in scratch, where zeros fill the gaps between them.

    def rows(self, scratch: Pointer, count: int) -> list[Pointer]:
        """Room for so many copies of a task's pixels."""
        size = (self.share + 1) * self.pitch
        scratch.clear(count * size + self.pitch)
        return [scratch + self.pitch + number * size for number in range(count)]

    def vectors(self, task: Int) -> Iterator[tuple[Int, Int, Int | None]]:
        """Each one's place in the image and in scratch, and its count of lanes."""
        first = task * self.share
        for pixel in loop(0, least(self.pixels - first, self.share)):
            for c, count in vectors_of(self.channels):
                yield (first + pixel) * self.channels + c, pixel * self.pitch + c, count

    def window_sum(self, middle: Pointer) -> Real:
        total = Variable(Real.of(0))
        for offset in loop(0 - self.radius, self.radius + 1):
            total.value += (middle + offset).load()
        return total.value

    def dampings(self, squares: Pointer, is_usual: bool) -> tuple[Real, Real]:
        """scale ** -beta, and 1 / scale. For the usual beta, roots are far quicker than `pow`."""
        scale = self.k + self.weight * self.window_sum(squares)
        if not is_usual:
            return scale.apply("pow", -self.beta), Real.of(1) / scale
        quarter = Real.of(1) / scale.apply("sqrt").apply("sqrt")
        half = quarter * quarter
        return half * quarter, half * half


def _square(task: Int, s: Settings, x: Pointer, squares: Pointer) -> None:
    for place, slot, count in s.vectors(task):
        value = (x + place).load(count)
        (squares + slot).store(value * value)


@Generated
def forward(
    task: Int, scratch: Pointer, s: Settings, x: Pointer, y: Pointer, *, is_usual: bool
) -> None:
    (squares,) = s.rows(scratch, 1)
    _square(task, s, x, squares)
    for place, slot, count in s.vectors(task):
        for array in x, y:
            (array + place + s.share * s.channels).prefetch(cache=2)
        damping, _ = s.dampings(squares + slot, is_usual)
        (y + place).store((x + place).load(count) * damping, count)


@Generated
def backward(
    task: Int,
    scratch: Pointer,
    s: Settings,
    x: Pointer,
    y: Pointer,
    dy: Pointer,
    dx: Pointer,
    *,
    is_usual: bool,
) -> None:
    squares, ratios, damped = s.rows(scratch, 3)
    _square(task, s, x, squares)
    for place, slot, count in s.vectors(task):
        for array in x, y, dy, dx:
            (array + place + s.share * s.channels).prefetch(cache=2)
        (damping, inverse), grad = s.dampings(squares + slot, is_usual), (dy + place).load(count)
        (ratios + slot).store((grad * (y + place).load(count) * inverse).first_lanes(count))
        (damped + slot).store(grad * damping)
    for place, slot, count in s.vectors(task):
        part = s.weight * s.beta * 2 * (x + place).load(count) * s.window_sum(ratios + slot)
        (dx + place).store((damped + slot).load() - part, count)
