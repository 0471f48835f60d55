"""Normalisation across channels. A task walks a *stretch* of one image's pixels through them all.

Each window is summed afresh, because a running sum would lose small terms after large ones.
"""

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    add,
    at,
    clear,
    divide,
    load,
    prefetch,
    splat,
    store,
    subroutine,
)
from caffe_facade.backends.cpu.kernels.vectors import (
    load_some,
    multiply,
    power,
    sqrt,
    store_some,
    subtract,
)
from caffe_facade.ops.geometry import Lrn


@subroutine
def _share(task: int, channels: int, pixels: int, stretch: int) -> tuple[int, int]:
    """Where a task's stretch starts in the first channel, and its length."""
    image, number = divmod(task, (pixels + stretch - 1) // stretch)
    return image * channels * pixels + number * stretch, min(stretch, pixels - number * stretch)


@subroutine
def _dampings(
    lrn: Lrn, x: Floats, channel: int, channels: int, pixels: int, length: int, out: Floats
) -> None:
    """For each vector of one channel's pixels, scale ** -beta and then 1 / scale."""
    before = min(lrn.radius, channel)
    window, rows = at(x, -before * pixels), before + min(lrn.radius + 1, channels - channel)
    k, weight, one = splat(lrn.k), splat(lrn.weight), splat(1.0)
    for i in range(0, length, LANES):
        prefetch(window, rows * pixels + i)
        squares = splat(0.0)
        for row in range(rows):
            value = load_some(window, row * pixels + i, length - i)
            squares = add(squares, multiply(value, value))
        store(out, 2 * i, add(k, multiply(weight, squares)))
    if lrn.beta == 0.75:  # Square roots are far quicker than `pow`.
        for i in range(0, 2 * length, 2 * LANES):
            quarter = divide(one, sqrt(sqrt(load(out, i))))
            half = multiply(quarter, quarter)
            store(out, i, multiply(half, quarter))
            store(out, i + LANES, multiply(half, half))
    else:
        for i in range(0, 2 * length, 2 * LANES):
            store(out, i + LANES, divide(one, load(out, i)))
            store(out, i, power(load(out, i), splat(-lrn.beta)))


@Kernel
def forward(
    task: int,
    scratch: Floats,
    lrn: Lrn,
    x: Floats,
    y: Floats,
    channels: int,
    pixels: int,
    stretch: int,
) -> None:
    start, length = _share(task, channels, pixels, stretch)
    for channel in range(channels):
        here = start + channel * pixels
        _dampings(lrn, at(x, here), channel, channels, pixels, length, scratch)
        for i in range(0, length, LANES):
            prefetch(y, here + pixels + i)
            damped = multiply(load_some(x, here + i, length - i), load(scratch, 2 * i))
            store_some(y, here + i, damped, length - i)


@Kernel
def backward(
    task: int,
    scratch: Floats,
    lrn: Lrn,
    x: Floats,
    y: Floats,
    dy: Floats,
    dx: Floats,
    channels: int,
    pixels: int,
    stretch: int,
) -> None:
    """A channel is finished `radius` steps after it is begun, from a ring of dy * y / scale."""
    start, length = _share(task, channels, pixels, stretch)
    radius, ring = min(lrn.radius, channels), at(scratch, 2 * stretch)
    slots, factor = 2 * radius + 1, splat(float32(2) * lrn.weight * lrn.beta)
    clear(ring, slots * stretch)
    for channel in range(channels + radius):
        here, ratios = start + channel * pixels, at(ring, channel % slots * stretch)
        if channel < channels:
            _dampings(lrn, at(x, here), channel, channels, pixels, length, scratch)
            for i in range(0, length, LANES):
                prefetch(y, here + pixels + i)
                prefetch(dy, here + pixels + i)
                gradient = load_some(dy, here + i, length - i)
                product = multiply(gradient, load_some(y, here + i, length - i))
                store(ratios, i, multiply(product, load(scratch, 2 * i + LANES)))
                store_some(dx, here + i, multiply(gradient, load(scratch, 2 * i)), length - i)
        else:
            clear(ratios, stretch)
        if channel >= radius:
            done = here - radius * pixels
            for i in range(0, length, LANES):
                prefetch(dx, here + pixels + i)
                total = splat(0.0)
                for slot in range(slots):
                    total = add(total, load(ring, slot * stretch + i))
                part = multiply(multiply(factor, load_some(x, done + i, length - i)), total)
                whole = subtract(load_some(dx, done + i, length - i), part)
                store_some(dx, done + i, whole, length - i)
