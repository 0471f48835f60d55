"""Pools over the bins of regions of interest. `Ops.roi_bins` describes the table of bins."""

import math

from numba import float32, float64

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    at,
    clear,
    load,
    splat,
    store,
    subroutine,
    where_greater,
)
from caffe_facade.backends.cpu.kernels.transpose import transpose
from caffe_facade.ops.geometry import Regions

_LOWEST = -3.4028234663852886e38


@subroutine
def _bins_of(g: Regions, bins: Floats, roi: int) -> Floats:
    row: Floats = at(bins, roi * (1 + 2 * (g.rows + g.columns)))
    return row


@subroutine
def _window(g: Regions, own: Floats, row: int, column: int) -> tuple[int, int, int, int]:
    down, across = at(own, 1 + 2 * row), at(own, 1 + 2 * (g.rows + column))
    return int(down[0]), int(down[1]), int(across[0]), int(across[1])


@subroutine
def _rounded(x: float) -> float:
    """Halves go away from zero, as in C."""
    whole: float = float32(math.copysign((abs(float64(x)) + 0.5) // 1, x))
    return whole


@subroutine
def _cut_axis(
    low: float, high: float, scale: float, rounds_first: int, parts: int, size: int, out: Floats
) -> None:
    """In float32, step for step as the forks do, since a last bit can move an edge by a pixel."""
    if rounds_first:
        start, shift = _rounded(low) * scale, float32(0)
        length = max((_rounded(high) + float32(1)) * scale - start, float32(0.1))
    else:
        start, shift = float32(0), _rounded(low * scale)
        length = max(_rounded(high * scale) - shift + float32(1), float32(1))
    step = float64(length / float32(parts))
    for i in range(2 * parts):
        edge = float32((i + 1) // 2 * step + start)  # Rounded once, as by a GPU's multiply-add.
        whole = (-(-edge // 1) if i % 2 else edge // 1) + shift
        out[i] = min(whole, size) if whole > 0 else 0


@Kernel
def cut(
    task: int,
    scratch: Floats,
    g: Regions,
    rois: Floats,
    bins: Floats,
    scale: float,
    rounds_first: int,
    status: Floats,
    code: int,
) -> None:
    for roi in range(g.rois):
        box, own = at(rois, 5 * roi), _bins_of(g, bins, roi)
        clear(own, 1 + 2 * (g.rows + g.columns))
        if not -1 < box[0] < g.images:
            if status[0] == 0:
                status[0], status[1], status[2] = code, box[0], g.images
        elif math.isfinite(box[1] + box[2] + box[3] + box[4]):
            own[0] = int(box[0])
            _cut_axis(box[2], box[4], scale, rounds_first, g.rows, g.height, at(own, 1))
            across = at(own, 1 + 2 * g.rows)
            _cut_axis(box[1], box[3], scale, rounds_first, g.columns, g.width, across)


@Kernel
def maxima(
    task: int,
    scratch: Floats,
    g: Regions,
    x: Floats,
    bins: Floats,
    out: Floats,
    argmax: Floats,
    keeps_places: int,
) -> None:
    """A task takes some channels of one image into the lanes, for all of that image's boxes."""
    image, block = divmod(task, (g.channels + LANES - 1) // LANES)
    first, pixels, cells = block * LANES, g.height * g.width, g.rows * g.columns
    lanes = min(LANES, g.channels - first)
    planes = at(x, (image * g.channels + first) * pixels)
    transpose(planes, pixels, lanes, pixels, scratch, LANES, LANES)
    bests, found = at(scratch, pixels * LANES), at(scratch, (pixels + cells) * LANES)
    for roi in range(g.rois):
        own = _bins_of(g, bins, roi)
        if own[0] != image:
            continue
        for row in range(g.rows):
            for column in range(g.columns):
                top, bottom, left, right = _window(g, own, row, column)
                best, place = splat(_LOWEST if top < bottom and left < right else 0.0), splat(-1.0)
                for line in range(top, bottom):
                    for pixel in range(line * g.width + left, line * g.width + right):
                        values = load(scratch, pixel * LANES)
                        place = where_greater(values, best, splat(float32(pixel)), place)
                        best = where_greater(values, best, values, best)
                store(bests, (row * g.columns + column) * LANES, best)
                store(found, (row * g.columns + column) * LANES, place)
        offset = (roi * g.channels + first) * cells
        transpose(bests, LANES, cells, lanes, at(out, offset), cells, cells)
        if keeps_places:
            transpose(found, LANES, cells, lanes, at(argmax, offset), cells, cells)


@Kernel
def maxima_grad(
    task: int, scratch: Floats, g: Regions, dy: Floats, bins: Floats, argmax: Floats, dx: Floats
) -> None:
    """A task for each plane."""
    image, channel = divmod(task, g.channels)
    plane, cells = at(dx, task * g.height * g.width), g.rows * g.columns
    clear(plane, g.height * g.width)
    for roi in range(g.rois):
        if _bins_of(g, bins, roi)[0] == image:
            first = (roi * g.channels + channel) * cells
            for i in range(first, first + cells):
                if 0 <= argmax[i] < g.height * g.width:
                    plane[int(argmax[i])] += dy[i]


@Kernel
def means(task: int, scratch: Floats, g: Regions, x: Floats, bins: Floats, out: Floats) -> None:
    """A task for each row of bins of an output channel, whose planes then stay in the cache."""
    for roi in range(g.rois):
        own = _bins_of(g, bins, roi)
        for column in range(g.columns):
            channel, total = task * g.columns + column, float32(0)
            plane = at(x, (int(own[0]) * g.channels + channel) * g.height * g.width)
            top, bottom, left, right = _window(g, own, task % g.rows, column)
            for line in range(top, bottom):
                for pixel in range(line * g.width + left, line * g.width + right):
                    total += plane[pixel]
            out[roi * g.channels + channel] = total / max(1, (bottom - top) * (right - left))


@Kernel
def means_grad(
    task: int, scratch: Floats, g: Regions, dy: Floats, bins: Floats, dx: Floats
) -> None:
    """A task for each plane."""
    image, channel = divmod(task, g.channels)
    row, column = divmod(channel % (g.rows * g.columns), g.columns)
    plane = at(dx, task * g.height * g.width)
    clear(plane, g.height * g.width)
    for roi in range(g.rois):
        own = _bins_of(g, bins, roi)
        if own[0] == image:
            top, bottom, left, right = _window(g, own, row, column)
            term = dy[roi * g.channels + channel] / float32((bottom - top) * (right - left))
            # The bounds matter only if the net was reshaped since its forward pass.
            for line in range(top, min(bottom, g.height)):
                for pixel in range(line * g.width + left, line * g.width + min(right, g.width)):
                    plane[pixel] += term
