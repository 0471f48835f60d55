"""The sizes that describe a convolution, a pooling or a normalisation to a back end."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from caffe_facade.backends.exclusion import cached_property
from caffe_facade.backends.limits import require_windows_fit

Shape = tuple[int, ...]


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

    def require_fit(self) -> None:
        """Raise if a padded image is more than kernels can index."""
        sizes = self.in_size, self.out_size, self.reach, self.stride, self.pad
        require_windows_fit(self.in_channels, *sizes)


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
