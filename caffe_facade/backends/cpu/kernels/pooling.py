"""Pooling with one plane in each vector lane, so that any window keeps all lanes busy.

A task transposes a band of rows of LANES planes into scratch, works there, and transposes back.
`shape` holds the fields of `geometry.Pooling`, in order.
"""

import numpy as np
from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    Ints,
    add,
    at,
    bits_of_float,
    clear,
    divide,
    float_of_bits,
    load,
    prefetch,
    splat,
    store,
    subroutine,
    where_greater,
)
from caffe_facade.backends.cpu.kernels.transpose import transpose

_LOWEST = np.finfo(np.float32).min
_ROWS, _COLUMNS = 0, 1


@subroutine
def _window(shape: Ints, axis: int, index: int) -> tuple[int, int, int]:
    """A window's start and end inside the image, and its length counting the padding."""
    size, kernel, stride, pad = shape[1 + axis], shape[5 + axis], shape[7 + axis], shape[9 + axis]
    start = index * stride - pad
    end = min(start + kernel, size + pad)
    return max(start, 0), min(end, size), end - start


@subroutine
def _share(task: int, planes: int, rows: int, band: int) -> tuple[int, int, int, int]:
    """A task's first plane, its number of planes, and its range of rows."""
    block, number = divmod(task, (rows + band - 1) // band)
    first = number * band
    return block * LANES, min(LANES, planes - block * LANES), first, min(rows, first + band)


@Kernel
def pool(
    task: int,
    scratch: Floats,
    x: Floats,
    y: Floats,
    argmax: Floats,
    keeps_argmax: int,
    is_max: int,
    shape: Ints,
    band: int,
) -> None:
    height, width, out_height, out_width = shape[1], shape[2], shape[3], shape[4]
    plane, planes, first, last = _share(task, shape[0], out_height, band)
    top, bottom = _window(shape, _ROWS, first)[0], _window(shape, _ROWS, last - 1)[1]
    outputs = (last - first) * out_width
    results, positions, image = (
        scratch,
        at(scratch, outputs * LANES),
        at(scratch, 2 * outputs * LANES),
    )
    source = at(x, (plane * height + top) * width)
    transpose(source, height * width, planes, (bottom - top) * width, image, LANES, LANES)
    image = at(image, -top * width * LANES)
    for row in range(first, last):
        row_start, row_end, row_span = _window(shape, _ROWS, row)
        for column in range(out_width):
            start, end, span = _window(shape, _COLUMNS, column)
            slot = ((row - first) * out_width + column) * LANES
            if is_max:
                best, place = splat(_LOWEST), splat(float_of_bits(-1))
                for r in range(row_start, row_end):
                    for pixel in range(r * width + start, r * width + end):
                        value = load(image, pixel * LANES)
                        place = where_greater(value, best, splat(float_of_bits(pixel)), place)
                        best = where_greater(value, best, value, best)
                store(results, slot, best)
                store(positions, slot, place)
            else:
                total = splat(0.0)
                for r in range(row_start, row_end):
                    for pixel in range(r * width + start, r * width + end):
                        total = add(total, load(image, pixel * LANES))
                store(results, slot, divide(total, splat(row_span * span)))
    offset, out_plane = (plane * out_height + first) * out_width, out_height * out_width
    transpose(results, LANES, outputs, planes, at(y, offset), out_plane, outputs)
    if keeps_argmax:
        transpose(positions, LANES, outputs, planes, at(argmax, offset), out_plane, outputs)


@Kernel
def average_pool_grad(
    task: int, scratch: Floats, dy: Floats, dx: Floats, shape: Ints, band: int
) -> None:
    """Bands are of input rows here, so that no two tasks add to the same element."""
    height, width, out_height, out_width = shape[1], shape[2], shape[3], shape[4]
    kernel, stride, pad = shape[5], shape[7], shape[9]
    plane, planes, top, bottom = _share(task, shape[0], height, band)
    first = max(0, (top + pad - kernel) // stride + 1)
    last = min(out_height, (bottom - 1 + pad) // stride + 1)
    inputs = (bottom - top) * width
    image, gradients = at(scratch, -top * width * LANES), at(scratch, inputs * LANES)
    clear(scratch, inputs * LANES)
    source, outputs = at(dy, (plane * out_height + first) * out_width), (last - first) * out_width
    transpose(source, out_height * out_width, planes, outputs, gradients, LANES, LANES)
    for row in range(first, last):
        row_start, row_end, row_span = _window(shape, _ROWS, row)
        for column in range(out_width):
            start, end, span = _window(shape, _COLUMNS, column)
            gradient = load(gradients, ((row - first) * out_width + column) * LANES)
            part = divide(gradient, splat(row_span * span))
            for r in range(max(row_start, top), min(row_end, bottom)):
                for pixel in range(r * width + start, r * width + end):
                    store(image, pixel * LANES, add(load(image, pixel * LANES), part))
    target = at(dx, (plane * height + top) * width)
    transpose(scratch, LANES, inputs, planes, target, height * width, inputs)


@Kernel
def max_pool_grad(
    task: int, scratch: Floats, dy: Floats, argmax: Floats, dx: Floats, shape: Ints, share: int
) -> None:
    inputs, outputs = shape[1] * shape[2], shape[3] * shape[4]
    step = inputs // outputs
    for plane in range(task * share, min(shape[0], (task + 1) * share)):
        image = at(dx, plane * inputs)
        clear(image, inputs)
        for i in range(plane * outputs, (plane + 1) * outputs):
            prefetch(image, inputs + (i - plane * outputs) * step)  # The next plane, to be cleared.
            place = bits_of_float(argmax[i])
            # The upper bound matters only if the net was reshaped since its forward pass.
            if 0 <= place < inputs:
                image[place] += dy[i]


@Kernel
def sample_pool(
    task: int,
    scratch: Floats,
    x: Floats,
    chances: Floats,
    y: Floats,
    argmax: Floats,
    shape: Ints,
    share: int,
) -> None:
    width, outputs = shape[2], shape[3] * shape[4]
    for i in range(task * share * outputs, min(shape[0], (task + 1) * share) * outputs):
        image = at(x, i // outputs * shape[1] * width)
        top, bottom, _ = _window(shape, _ROWS, i % outputs // shape[4])
        left, right, _ = _window(shape, _COLUMNS, i % shape[4])
        total = running = float32(0)
        for row in range(top, bottom):
            for pixel in range(row * width + left, row * width + right):
                total += image[pixel]
        place = -1
        for row in range(top, bottom):
            for pixel in range(row * width + left, row * width + right):
                running += image[pixel]
                if place < 0 and running >= chances[i] * total:
                    place = pixel
        y[i], argmax[i] = 0.0 if place < 0 else image[place], float_of_bits(place)
