"""The sizes and settings that describe an op to a back end, and the limits on those sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import CaffeError, ShapeError
from caffe_facade.util.fork_safety import cached_property

Shape = tuple[int, ...]
# Caffe's limits. CUDA kernels rely on the first, to index with 32 bits.
MAX_ELEMENTS = 2**31 - 1
MAX_AXES = 32


@dataclass(frozen=True)
class Convolution:
    """A grouped convolution over any number of spatial axes.

    x is (images, in_channels, *in_size), y is (images, out_channels, *out_size), and the
    weights are (out_channels, in_channels / groups, *kernel).
    """

    images: int
    in_channels: int
    out_channels: int
    groups: int
    in_size: Shape
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape
    # Asks for plain sums, whose bits depend on neither a window's place nor the batch.
    direct: bool = False

    @cached_property
    def reach(self) -> Shape:
        """How far the dilated kernel extends along each axis."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @cached_property
    def out_size(self) -> Shape:
        axes = zip(self.in_size, self.pad, self.reach, self.stride, strict=True)
        return tuple((size + 2 * pad - reach) // stride + 1 for size, pad, reach, stride in axes)

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def fan_in(self) -> int:
        """The number of weights behind one output."""
        return self.group_inputs * prod(self.kernel)

    @property
    def is_depthwise(self) -> bool:
        """Whether it is over two axes, and has one filter for each of several channels."""
        return len(self.kernel) == 2 and self.in_channels == self.out_channels == self.groups > 1

    @property
    def operand_sizes(self) -> tuple[tuple[int, int, int], ...]:
        """Of x, the weights and y, each with its spatial axes as one."""
        return (
            (self.images, self.in_channels, prod(self.in_size)),
            (self.out_channels, self.group_inputs, prod(self.kernel)),
            (self.images, self.out_channels, prod(self.out_size)),
        )

    def require_fit(self) -> None:
        """Raise if a padded image is more than kernels can index."""
        sizes = self.in_size, self.out_size, self.reach, self.stride, self.pad
        require_windows_fit(self.in_channels, *sizes)


class Patches(NamedTuple):
    """Padded images, cut into `rows` by `columns` patches that each become one pixel.

    That pixel has `depth` channels: the patch's own pixels in turn, channels last, and then zeros.
    """

    images: int
    channels: int
    height: int
    width: int
    rows: int
    columns: int
    depth: int
    patch_height: int
    patch_width: int
    pad_height: int
    pad_width: int


@dataclass(frozen=True)
class Pooling:
    """Windows over `planes` separate images. They may overhang the padded image."""

    planes: int
    height: int
    width: int
    out_height: int
    out_width: int
    kernel_height: int
    kernel_width: int
    stride_height: int
    stride_width: int
    pad_height: int
    pad_width: int

    def __post_init__(self) -> None:
        require_windows_fit(
            1,
            (self.height, self.width),
            (self.out_height, self.out_width),
            (self.kernel_height, self.kernel_width),
            (self.stride_height, self.stride_width),
            (self.pad_height, self.pad_width),
        )


class Lrn(NamedTuple):
    """y = x / (k + weight * sum of x² over the channels within `radius`) ** beta."""

    radius: int
    k: float
    weight: float
    beta: float


class Regions(NamedTuple):
    """`rois` boxes on a batch of images, each cut into a grid of `rows` by `columns` bins."""

    images: int
    channels: int
    height: int
    width: int
    rois: int
    rows: int
    columns: int


CORNER, CENTER_SIZE, CORNER_SIZE = 1, 2, 3  # As in PriorBoxParameter.CodeType.


class Detection(NamedTuple):
    priors: int
    classes: int
    background: int
    shares_locations: int
    code_type: int
    uses_variances: int
    clips: int  # Whether boxes are cut to the unit square, before their overlaps are measured.
    min_score: float  # Exclusive.
    top_k: int  # Of one class in one image, as is the next.
    max_kept: int
    nms_threshold: float
    eta: float  # While `nms_threshold` is above a half, each kept box multiplies it by this.


@dataclass(frozen=True, eq=False)
class Taps:
    """out[targets[t]] += weights[t] * x[sources[t]], in the order of t."""

    in_size: int
    out_size: int
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float32]

    def transposed(self) -> "Taps":
        return Taps(self.out_size, self.in_size, self.targets, self.sources, self.weights)

    def tables(self) -> tuple[NDArray[np.int64], ...]:
        """For kernels: where each output's taps begin, their sources, and their weights' bits."""
        order = np.argsort(self.targets, kind="stable")
        starts = np.searchsorted(self.targets[order], np.arange(self.out_size + 1))
        return starts, self.sources[order], self.weights[order].view(np.uint32).astype(np.int64)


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
