"""The largest arrays that kernels can index. Shapes are checked before memory is taken."""

from collections.abc import Sequence
from math import prod

from caffe_facade.errors import CaffeError, ShapeError

# Caffe's limits. CUDA kernels rely on the first, to index with 32 bits.
MAX_ELEMENTS = 2**31 - 1
MAX_AXES = 32


def require_blob_shape(shape: Sequence[int], error: type[CaffeError] = ShapeError) -> None:
    """An empty axis counts as 1, since the others still make strides."""
    if len(shape) > MAX_AXES:
        raise error(f"its shape has {len(shape)} axes, and a blob at most {MAX_AXES}.")
    if min(shape, default=0) < 0:
        raise error(f"shape {shape} has a negative size.")
    if prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise error(f"shape {shape} is too large: a blob holds {MAX_ELEMENTS} elements.")


def require_windows_fit(
    channels: int,
    size: Sequence[int],
    out_size: Sequence[int],
    reach: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
) -> None:
    """Kernels index, and some copy, all that the windows pass over in one image."""
    axes = zip(size, out_size, reach, stride, pad, strict=True)
    spans = tuple(max(n + 2 * p, (out - 1) * s + max(r, s)) for n, out, r, s, p in axes)
    if channels * prod(spans) > MAX_ELEMENTS:
        raise ShapeError(
            f"with a kernel that spans {reach}, stride {stride} and pad {pad}, one padded image "
            f"is {(channels, *spans)}, which is too large: it may hold {MAX_ELEMENTS} elements."
        )
