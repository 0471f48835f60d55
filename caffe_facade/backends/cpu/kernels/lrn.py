"""Normalisation across channels. A task walks a *stretch* of one image's pixels through them all.

Each window is summed afresh, because a running sum would lose small terms after large ones.
"""

import math

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import Floats, at, clear, subroutine
from caffe_facade.backends.geometry import Lrn


@subroutine
def _share(task: int, channels: int, pixels: int, stretch: int) -> tuple[int, int]:
    """Where a task's stretch starts in the first channel, and its length."""
    image, number = divmod(task, (pixels + stretch - 1) // stretch)
    return image * channels * pixels + number * stretch, min(stretch, pixels - number * stretch)


@subroutine
def _scales(
    lrn: Lrn, x: Floats, channel: int, channels: int, pixels: int, length: int, out: Floats
) -> None:
    clear(out, length)
    for other in range(max(0, channel - lrn.radius), min(channels, channel + lrn.radius + 1)):
        row = at(x, other * pixels)
        for i in range(length):
            out[i] += row[i] * row[i]
    for i in range(length):
        out[i] = lrn.k + lrn.weight * out[i]


@subroutine
def _damp(values: Floats, scales: Floats, beta: float, length: int, out: Floats) -> None:
    """out = values / scales ** beta. Square roots vectorise, and `pow` does not."""
    if beta == 0.75:
        for i in range(length):
            root = math.sqrt(scales[i])
            out[i] = values[i] / (root * math.sqrt(root))
    else:
        for i in range(length):
            out[i] = values[i] * math.pow(scales[i], -beta)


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
        _scales(lrn, at(x, start), channel, channels, pixels, length, scratch)
        _damp(at(x, here), scratch, lrn.beta, length, at(y, here))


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
    radius, ring = min(lrn.radius, channels), at(scratch, stretch)
    slots, factor = 2 * radius + 1, float32(2) * lrn.weight * lrn.beta
    for channel in range(channels + radius):
        if channel < channels:
            here, ratios = start + channel * pixels, at(ring, channel % slots * stretch)
            _scales(lrn, at(x, start), channel, channels, pixels, length, scratch)
            for i in range(length):
                ratios[i] = dy[here + i] * y[here + i] / scratch[i]
            _damp(at(dy, here), scratch, lrn.beta, length, at(dx, here))
        if channel >= radius:
            clear(scratch, length)
            for other in range(max(0, channel - 2 * radius), min(channels, channel + 1)):
                ratios = at(ring, other % slots * stretch)
                for i in range(length):
                    scratch[i] += ratios[i]
            here = start + (channel - radius) * pixels
            for i in range(length):
                dx[here + i] -= factor * x[here + i] * scratch[i]
