"""Layers that move an image's pixels along an optical flow."""

from collections.abc import Sequence
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.ramp import EXACT_INDICES, Ramp
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, identity, minimum, product, where, zero
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter

_CORNERS = 4  # Around a point: top left, top right, bottom left and bottom right.
_WHOLE = 2.0**23  # From here on, a float32 has no fraction.


def _floor(x: Value) -> Value:
    """For x from -1 on. Adding a large number rounds away the fraction."""
    nearest = (x + _WHOLE) - _WHOLE
    return where(x < 0.0, -1.0, where(nearest > x, nearest - 1.0, nearest))


def _corners(
    x: Value, y: Value, image: Value, width: Value, height: Value, margin: float
) -> tuple[Value, ...]:
    """The rows of a point's corners among the batch's pixels, or -1, and then their weights."""
    right, bottom = width - 1.0 + margin, height - 1.0 + margin
    inside = (x >= -margin) & (x <= right) & (y >= -margin) & (y <= bottom)
    x, y = where(inside, x, 0.0), where(inside, y, 0.0)
    # A point on the far edge takes the cell before it, so that its slope comes from within.
    left, top = minimum(_floor(x), right - 1.0), minimum(_floor(y), bottom - 1.0)
    across, down = x - left, y - top
    rows, weights = [], []
    for row, row_weight in (top, 1.0 - down), (top + 1.0, down):
        for column, weight in (left, 1.0 - across), (left + 1.0, across):
            exists = inside & (row >= 0.0) & (row < height) & (column >= 0.0) & (column < width)
            rows.append(where(exists, (image * height + row) * width + column, -1.0))
            weights.append(row_weight * weight)
    return *rows, *weights


def _corners_of_flow(
    u: Value, v: Value, column: Value, row: Value, image: Value, width: Value, height: Value
) -> tuple[Value, ...]:
    return _corners(column + u, row + v, image, width, height, margin=0.0)


def _corners_of_position(
    x: Value, y: Value, column: Value, row: Value, image: Value, width: Value, height: Value
) -> tuple[Value, ...]:
    return _corners(x, y, image, width, height, margin=1.0)


def _slopes(*corners: Value) -> tuple[Value, Value]:
    """Along x and y, from the four corners' values and then their weights."""
    a, b, c, d = corners[:_CORNERS]
    wa, wb, wc, wd = corners[_CORNERS:]
    return (wa + wb) * (b - a) + (wc + wd) * (d - c), (wa + wc) * (c - a) + (wb + wd) * (d - b)


@register
class Warp(Layer):
    """Samples the first bottom bilinearly, at points that the second gives as (x, y).

    PWC-Net's adds those to each pixel's own place, and gives 0 outside the image. LiteFlowNet's
    takes them as they are, and fades to 0 over one pixel beyond the border.
    """

    bottom_counts = (2, 2)
    forks = ("liteflownet",)

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        has_grid = "Grid" in evidence.types
        return Guess("liteflownet", "the net has a Grid layer") if has_grid else None

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self.takes_positions = self.spec.fork == "liteflownet"
        # These have the channels last, as the ops that take indices move whole rows.
        self._pixels, self._pixel_grads = Tensor(), Tensor()
        self._corners, self._corner_grads = Tensor(), Tensor()
        self._rows, self._weights, self._weight_grads = Tensor(), Tensor(), Tensor()
        self._ramp = Ramp()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, height, width = shape = image_shape(bottoms[0])
        if bottoms[1].shape != (needed := (images, 2, height, width)):
            raise ShapeError(
                f"images of shape {shape} need a second bottom of {needed}, not {bottoms[1].shape}."
            )
        if images * height * width > EXACT_INDICES or max(height, width) > _WHOLE:
            raise ShapeError(
                f"its bottom is {shape}, but it takes {EXACT_INDICES} pixels in a batch, and half "
                "as many along a side."
            )
        tops[0].reshape(*shape)
        for tensor in self._pixels, self._pixel_grads:
            tensor.reshape((images, height, width, 1, channels))
        for tensor in self._corners, self._corner_grads:
            tensor.reshape((images, height, width, _CORNERS, channels))
        for tensor in self._rows, self._weights, self._weight_grads:
            tensor.reshape((images, height, width, _CORNERS, 1))
        self._ramp.reshape(images, height, width)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        points, along = bottoms[1].values.read(), self._ramp.along
        images, _, height, width = points.shape
        ops.map(
            _corners_of_position if self.takes_positions else _corners_of_flow,
            *(points[:, 0], points[:, 1], along(width), along(height, 1), along(images, 2)),
            *(width, height),
            out=_by_corner(self._rows.overwrite()) + _by_corner(self._weights.overwrite()),
        )
        ops.map(identity, _channels_last(bottoms[0].values.read()), out=self._pixels.overwrite())
        corners = _matrix(self._corners.overwrite())
        ops.gather(_matrix(self._pixels.read()), self._rows.read(), out=corners)
        y = _channels_last(tops[0].values.overwrite())
        ops.reduce(product, self._weights.read(), self._corners.read(), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        dy, weights = _channels_last(tops[0].grads.read()), self._weights.read()
        if propagate_down[0]:
            ops.map(product, weights, dy, out=self._corner_grads.overwrite())
            sums = _matrix(self._pixel_grads.overwrite())
            ops.map(zero, out=sums)
            ops.scatter_add(_matrix(self._corner_grads.read()), self._rows.read(), out=sums)
            dx = _channels_last(bottoms[0].grads.overwrite())
            ops.map(identity, self._pixel_grads.read(), out=dx)
        if propagate_down[1]:
            ops.reduce(product, self._corners.read(), dy, out=self._weight_grads.overwrite())
            corners = _by_corner(self._weight_grads.read()) + _by_corner(weights)
            grads = bottoms[1].grads.overwrite()
            ops.map(_slopes, *corners, out=[grads[:, 0], grads[:, 1]])


def _channels_last(images: Array) -> Array:
    """A view as (images, height, width, 1, channels)."""
    return images.transpose(0, 2, 3, 1)[:, :, :, None]


def _by_corner(array: Array) -> list[Array]:
    return [array[:, :, :, corner, 0] for corner in range(_CORNERS)]


def _matrix(array: Array) -> Array:
    return array.reshape(prod(array.shape[:-1]), array.shape[-1])


@register
class Grid(Layer):
    """Each pixel's own column and row, as two channels. The bottom lends only its size."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._ramp = Ramp()

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, _, height, width = image_shape(bottoms[0])
        tops[0].reshape(images, 2, height, width)
        self._ramp.reshape(height, width)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        y, along = tops[0].values.overwrite(), self._ramp.along
        ops.map(identity, along(y.shape[3]), along(y.shape[2], 1), out=[y[:, 0], y[:, 1]])

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)
