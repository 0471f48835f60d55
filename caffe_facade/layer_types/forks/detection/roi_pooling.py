"""Pooling over regions of interest, for Faster R-CNN and R-FCN."""

import math
from collections.abc import Container, Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, identity
from caffe_facade.ops.geometry import Regions, Shape
from caffe_facade.ops.protocol import Array, Ops

_BAD_IMAGE = "a box names image {index}, but the batch has {count} images, from 0 to {last}."
_MAX_PIXELS = 2**24  # Their places are kept in floats.


def _padded(low: Value, high: Value, ratio: Value) -> tuple[Value, Value]:
    pad = (high - low + 1.0) * ratio
    return low - pad, high + pad


def _require_rows(boxes: Shape, widths: Container[int] = (5,)) -> None:
    if math.prod(boxes[1:]) not in widths:
        raise ShapeError(f"it needs rows of (image, x1, y1, x2, y2), but they are {boxes}.")


class _RegionPooling(Layer):
    """Its bottoms are images and rows of (image, x1, y1, x2, y2). Each box has a grid of bins."""

    bottom_counts = (2, 2)

    def _prepare(self, scale: float, rows: int, columns: int) -> None:
        if not 0 < scale < math.inf:
            raise DefinitionError(f"spatial_scale is {scale:g}, but must be positive and finite.")
        self._scale, self._grid, self._bins = scale, (rows, columns), Tensor()

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0

    def _measure(self, bottoms: Blobs) -> Regions:
        images, channels, height, width = shape = image_shape(bottoms[0])
        boxes = bottoms[1].shape
        _require_rows(boxes, (4, 5))  # A published net declares 4, and its script reshapes them.
        if height * width > _MAX_PIXELS or (boxes[0] and not images):
            raise ShapeError(
                f"its boxes need images, of at most {_MAX_PIXELS} pixels, but they are {shape}."
            )
        self._shape = Regions(images, channels, height, width, boxes[0], *self._grid)
        self._bins.reshape((boxes[0], 1 + 2 * sum(self._grid)))
        return self._shape

    def _rois(self, ops: Ops, bottoms: Blobs) -> Array:
        _require_rows(bottoms[1].shape)
        return bottoms[1].values.read()

    def _cut(self, ops: Ops, bottoms: Blobs, rounds_first: bool) -> Array:
        rois, fault = self._rois(ops, bottoms), self.faults.site(self.spec.name, _BAD_IMAGE)
        out = self._bins.overwrite()
        ops.roi_bins(self._shape, rois, self._scale, rounds_first, fault, out=out)
        return self._bins.read()


@register
class ROIPooling(_RegionPooling):
    """The maximum of each channel in each bin, or 0 if the bin is empty.

    MS-CNN's `pad_ratio` first moves each side of a box out, by that share of the box's size.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.roi_pooling_param
        require_range("pooled_h and pooled_w", [options.pooled_h, options.pooled_w], 1)
        self._prepare(options.spatial_scale, options.pooled_h, options.pooled_w)
        if not math.isfinite(options.pad_ratio):
            raise DefinitionError(f"pad_ratio is {options.pad_ratio:g}, but must be finite.")
        self._argmax, self._padded_rois = Tensor(), Tensor()

    def _rois(self, ops: Ops, bottoms: Blobs) -> Array:
        rois = super()._rois(ops, bottoms)
        if not (ratio := self.spec.roi_pooling_param.pad_ratio):
            return rois
        self._padded_rois.reshape((self._shape.rois, 5))
        rois, out = rois.reshape(self._shape.rois, 5), self._padded_rois.overwrite()
        ops.map(identity, rois[:, :1], out=out[:, :1])
        ops.map(_padded, rois[:, 1:3], rois[:, 3:], ratio, out=(out[:, 1:3], out[:, 3:]))
        return self._padded_rois.read()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = self._measure(bottoms)
        tops[0].reshape(shape.rois, shape.channels, *self._grid)
        self._argmax.reshape(tops[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, bins = bottoms[0].values.read(), self._cut(ops, bottoms, rounds_first=False)
        argmax = self._argmax.overwrite() if self.runs_backward else None
        ops.roi_max_pool(self._shape, x, bins, out=tops[0].values.overwrite(), argmax=argmax)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy, dx = tops[0].grads.read(), bottoms[0].grads.overwrite()
            ops.roi_max_pool_grad(self._shape, dy, self._bins.read(), self._argmax.read(), out=dx)
        clear_grads(ops, propagate_down, bottoms, first=1)


@register
class PSROIPooling(_RegionPooling):
    """Each bin of each output is the mean of a channel of its own, or 0 if the bin is empty."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.psroi_pooling_param
        require_range("output_dim", [options.output_dim], 1)
        require_range("group_size", [options.group_size], 1)
        self._prepare(options.spatial_scale, options.group_size, options.group_size)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, outputs = self._measure(bottoms), self._options.output_dim
        if shape.channels != (needed := outputs * math.prod(self._grid)):
            raise ShapeError(
                f"it needs output_dim * group_size² = {needed} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        tops[0].reshape(shape.rois, outputs, *self._grid)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, bins = bottoms[0].values.read(), self._cut(ops, bottoms, rounds_first=True)
        ops.roi_average_pool(self._shape, x, bins, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy, dx = tops[0].grads.read(), bottoms[0].grads.overwrite()
            ops.roi_average_pool_grad(self._shape, dy, self._bins.read(), out=dx)
        clear_grads(ops, propagate_down, bottoms, first=1)
