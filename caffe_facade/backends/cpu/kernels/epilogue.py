"""What a convolution does to its outputs while they are still in the cache."""

from typing import Any, NamedTuple

from caffe_facade.backends.cpu.kernels.primitives import (
    LANES,
    Floats,
    fma,
    load,
    load_first,
    splat,
    store,
    subroutine,
    where_greater,
)
from caffe_facade.backends.cpu.kernels.vectors import store_first


class KernelEpilogue(NamedTuple):
    """y = relu(y * gains + biases). A slope of 1 stands for no ReLU."""

    is_needed: int
    gains: Floats
    biases: Floats
    slope: float


EpilogueWords = tuple[bool, int, int, float]  # Its fields, as a launch is given them.
NO_EPILOGUE: EpilogueWords = (False, 0, 0, 1.0)


@subroutine
def _finished(y: Any, gain: Any, bias: Any, slope: float) -> Any:
    y, zero = fma(y, gain, bias), splat(0.0)
    return where_greater(y, zero, y, fma(y, splat(slope), zero))  # Adding 0 turns -0 into 0.


@subroutine
def apply_to_lanes(
    f: KernelEpilogue, first: int, channels: int, y: Floats, pixels: int, step: int
) -> None:
    """For pixels that lie `step` apart, with the channels from `first` on in their lanes."""
    for lane in range(0, channels if f.is_needed else 0, LANES):
        gain = load_first(f.gains, first + lane, channels - lane)
        bias = load_first(f.biases, first + lane, channels - lane)
        for i in range(lane, pixels * step, step):
            store(y, i, _finished(load(y, i), gain, bias, f.slope))


@subroutine
def apply_to_run(f: KernelEpilogue, channel: int, y: Floats, pixels: int) -> None:
    """For pixels of one channel that follow one another."""
    gain, bias, whole = splat(f.gains[channel]), splat(f.biases[channel]), pixels // LANES * LANES
    for i in range(0, whole, LANES):
        store(y, i, _finished(load(y, i), gain, bias, f.slope))
    if whole < pixels:
        rest = _finished(load_first(y, whole, pixels - whole), gain, bias, f.slope)
        store_first(y, whole, rest, pixels - whole)
