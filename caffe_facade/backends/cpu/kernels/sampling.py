"""Moves the pixels that a strided 1x1 convolution looks at to and from a dense image."""

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import Floats, Ints, at, clear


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
