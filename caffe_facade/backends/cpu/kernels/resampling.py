"""Changes the size of images: by weighted taps, by a pooling's mask, or by stochastic pooling."""

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    Ints,
    at,
    clear,
    float_of_bits,
    fma,
    load_first,
    splat,
    store,
    store_first,
    subroutine,
)


@Kernel
def resample(
    task: int,
    scratch: Floats,
    x: Floats,
    out: Floats,
    starts: Ints,
    sources: Ints,
    weights: Ints,
    outer: int,
    in_size: int,
    out_size: int,
    inner: int,
    share: int,
) -> None:
    for item in range(task * share, min(outer, (task + 1) * share)):
        source, target = at(x, item * in_size * inner), at(out, item * out_size * inner)
        if inner == 1:
            for i in range(out_size):
                total = float32(0)
                for tap in range(starts[i], starts[i + 1]):
                    total += float_of_bits(weights[tap]) * source[sources[tap]]
                target[i] = total
            continue
        for i in range(out_size):
            for first in range(0, inner, LANES):
                totals, left = splat(0.0), inner - first
                for tap in range(starts[i], starts[i + 1]):
                    terms = load_first(source, sources[tap] * inner + first, left)
                    totals = fma(splat(float_of_bits(weights[tap])), terms, totals)
                if left >= LANES:
                    store(target, i * inner + first, totals)
                else:
                    store_first(target, i * inner + first, totals, left)


@subroutine
def _is_place(place: float, size: int) -> bool:
    return -1 < place < size


@Kernel
def unpool(
    task: int,
    scratch: Floats,
    small: Floats,
    mask: Floats,
    large: Floats,
    planes: int,
    count: int,
    size: int,
    share: int,
    is_backward: int,
) -> None:
    for plane in range(task * share, min(planes, (task + 1) * share)):
        image = at(large, plane * size)
        if not is_backward:
            clear(image, size)
        for i in range(plane * count, (plane + 1) * count):
            if is_backward:
                small[i] = image[int(mask[i])] if _is_place(mask[i], size) else 0
            elif _is_place(mask[i], size):
                image[int(mask[i])] = small[i]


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
    """`shape` holds the fields of `geometry.Pooling`, in order."""
    width, outputs = shape[2], shape[3] * shape[4]
    for i in range(task * share * outputs, min(shape[0], (task + 1) * share) * outputs):
        image = at(x, i // outputs * shape[1] * width)
        top, bottom = _window(shape, 0, i % outputs // shape[4])
        left, right = _window(shape, 1, i % shape[4])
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


@subroutine
def _window(shape: Ints, axis: int, index: int) -> tuple[int, int]:
    """Its start and end inside the image."""
    size, kernel, stride, pad = shape[1 + axis], shape[5 + axis], shape[7 + axis], shape[9 + axis]
    return max(index * stride - pad, 0), min(index * stride - pad + kernel, size)
