"""Max pooling with neighbouring outputs in the lanes, for wide rows and a stride of 1 or 2.

A task copies a band of rows to scratch, with a border that never wins. For a stride of 2, a row's
even columns come before its odd ones. Each tap of the window is then one load.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I32,
    LANES,
    LLVM_VECTOR,
    VECTOR,
    Floats,
    Ints,
    at,
    emit_call,
    emit_splat,
    float_of_bits,
    load,
    prefetch,
    primitive,
    splat,
    store,
    subroutine,
    where_greater,
)
from caffe_facade.backends.cpu.kernels.vectors import LLVM_WORDS, store_some

_LOWEST = np.finfo(np.float32).min
_AHEAD = 512


class Layout(NamedTuple):
    planes: int
    height: int
    width: int
    out_height: int
    out_width: int
    kernel_height: int
    taps: int
    stride_height: int
    stride_width: int
    pad_height: int
    pad_width: int
    pitch: int  # The length in scratch of a row, or of each half of one.
    band: int  # The output rows of a task.
    share: int  # Its planes, of which there are several only if a band is a whole plane.


@primitive(VECTOR(FLOATS, int64, int64))
def _load_bordered(builder: Any, row: Any, column: Any, width: Any) -> Any:
    first, limit = (emit_splat(builder, builder.trunc(n, I32)) for n in (column, width))
    inside = builder.icmp_unsigned("<", builder.add(first, LLVM_WORDS(list(range(LANES)))), limit)
    border = LLVM_VECTOR([float(_LOWEST)] * LANES)
    source = builder.bitcast(builder.gep(row, [column]), LLVM_VECTOR.as_pointer())
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return emit_call(builder, name, LLVM_VECTOR, source, I32(4), inside, border)


@primitive(VECTOR(VECTOR, VECTOR))
def _evens(builder: Any, a: Any, b: Any) -> Any:
    return builder.shuffle_vector(a, b, LLVM_WORDS(list(range(0, 2 * LANES, 2))))


@primitive(VECTOR(VECTOR, VECTOR))
def _odds(builder: Any, a: Any, b: Any) -> Any:
    return builder.shuffle_vector(a, b, LLVM_WORDS(list(range(1, 2 * LANES, 2))))


@primitive(VECTOR(VECTOR, int64, int64))
def _positions(builder: Any, taps: Any, corner: Any, step: Any) -> Any:
    """taps + corner + lane * step, all as int32 bits."""
    corners, steps = (emit_splat(builder, builder.trunc(n, I32)) for n in (corner, step))
    corners = builder.add(corners, builder.mul(steps, LLVM_WORDS(list(range(LANES)))))
    return builder.bitcast(builder.add(builder.bitcast(taps, LLVM_WORDS), corners), LLVM_VECTOR)


@subroutine
def _copy_band(shape: Layout, image: Floats, top: int, rows: int, out: Floats) -> None:
    for row in range(top, top + rows):
        exists = 0 <= row < shape.height
        source, width = at(image, row * shape.width * exists), shape.width * exists
        for i in range(0, shape.pitch, LANES):
            column = i * shape.stride_width - shape.pad_width
            prefetch(source, column + _AHEAD)
            left = _load_bordered(source, column, width)
            if shape.stride_width == 1:
                store(out, i, left)
            else:
                right = _load_bordered(source, column + LANES, width)
                store(out, i, _evens(left, right))
                store(out, shape.pitch + i, _odds(left, right))
        out = at(out, shape.pitch * shape.stride_width)


@Kernel
def max_pool(
    task: int,
    scratch: Floats,
    shape: Layout,
    x: Floats,
    y: Floats,
    argmax: Floats,
    keeps_places: int,
    offsets: Ints,
    pixels: Ints,
) -> None:
    """For each tap, `offsets` holds its place in scratch, and `pixels` its place in the image."""
    block, number = divmod(task, (shape.out_height + shape.band - 1) // shape.band)
    first, last = number * shape.band, min(shape.out_height, (number + 1) * shape.band)
    stop, lowest = min(shape.planes, (block + 1) * shape.share), splat(_LOWEST)
    end = ((stop - 1) * shape.out_height + last) * shape.out_width
    rows = (last - first - 1) * shape.stride_height + shape.kernel_height
    for plane in range(block * shape.share, stop):
        image = at(x, plane * shape.height * shape.width)
        _copy_band(shape, image, first * shape.stride_height - shape.pad_height, rows, scratch)
        for row in range(first, last):
            line = (row - first) * shape.stride_height * shape.stride_width * shape.pitch
            corner = (row * shape.stride_height - shape.pad_height) * shape.width - shape.pad_width
            target = (plane * shape.out_height + row) * shape.out_width
            for i in range(0, shape.out_width, LANES):
                window, best, tap = at(scratch, line + i), lowest, lowest
                for n in range(shape.taps):
                    value = load(window, offsets[n])
                    tap = where_greater(value, best, splat(float_of_bits(pixels[n])), tap)
                    best = where_greater(value, best, value, best)
                # Lanes beyond the row's end fall on the next row, which is written later.
                store_some(y, target + i, best, end - target - i)
                if keeps_places:
                    place = _positions(tap, corner + i * shape.stride_width, shape.stride_width)
                    place = where_greater(best, lowest, place, splat(float_of_bits(-1)))
                    store_some(argmax, target + i, place, end - target - i)
