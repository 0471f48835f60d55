"""Changes the size of images: by a stride, by weighted taps, or by a pooling's mask."""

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
    subroutine,
)
from caffe_facade.backends.cpu.kernels.vectors import store_first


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
def sample(
    task: int,
    scratch: Floats,
    whole: Floats,
    dense: Floats,
    places: Ints,
    planes: int,
    share: int,
    pixels: int,
    chosen: int,
    is_backward: int,
) -> None:
    for plane in range(task * share, min(planes, (task + 1) * share)):
        image, samples = at(whole, plane * pixels), at(dense, plane * chosen)
        if is_backward:
            clear(image, pixels)
            for i in range(chosen):
                image[places[i]] = samples[i]
        else:
            for i in range(chosen):
                samples[i] = image[places[i]]
