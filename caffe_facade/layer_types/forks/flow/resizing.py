"""FlowNet's two ways to resize images and flows, which both smooth what they shrink."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, equal, indicator, where
from caffe_facade.ops.geometry import Shape, Taps
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import ResampleParameter

_Reals = NDArray[np.float64]


def _triangle(distance: _Reals) -> _Reals:
    return np.maximum(1 - distance, 0)


def _cubic(distance: _Reals) -> _Reals:
    """The Catmull-Rom spline."""
    near, far = np.polyval([1.5, -2.5, 0, 1], distance), np.polyval([-0.5, 2.5, -4, 2], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _smoothing(
    size: int, centres: _Reals, kernel: Callable[[_Reals], _Reals], width: float
) -> Taps:
    """Each output is a weighted mean of the inputs around its centre. Kernels reach 2 widths."""
    reach = math.ceil(2 * width)
    sources = np.floor(centres).astype(np.int64)[:, None] + np.arange(-reach, reach + 1)
    weights = kernel(np.abs(sources - centres[:, None]) / width) * (sources >= 0) * (sources < size)
    sums = weights.sum(axis=1)
    targets, taps = np.nonzero(weights * sums[:, None])
    shares = (weights[targets, taps] / sums[targets]).astype(np.float32)
    return Taps(size, len(centres), sources[targets, taps], targets, shares)


def _nearest(size: int, centres: _Reals) -> Taps:
    sources, count = np.floor(centres + 0.5).clip(0, size - 1).astype(np.int64), len(centres)
    return Taps(size, count, sources, np.arange(count), np.ones(count, np.float32))


class _Resizing(Layer, ABC):
    """The top has the height and width of the second bottom, or else those that options give."""

    bottom_counts = (1, 2)

    def _set_up(self, bottoms: Blobs, names: str, size: Shape) -> None:
        if len(bottoms) == 1:
            require_range(names, size, 1)
        self._size, self._between = size, Tensor()

    @abstractmethod
    def _choose_taps(self, size: Shape, out_size: Shape) -> list[Taps]:
        """Those down the columns, and those across the rows."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = image_shape(bottoms[0])
        out_size = image_shape(bottoms[1])[2:] if len(bottoms) == 2 else self._size
        tops[0].reshape(*shape[:2], *out_size)
        self._between.reshape((*shape[:3], out_size[1]))
        self.down, self.across = self._choose_taps(shape[2:], out_size)

    def _resize(self, ops: Ops, x: Array, y: Array) -> None:
        ops.resample(self.across, _rows(x), out=_rows(self._between.overwrite()))
        ops.resample(self.down, _planes(self._between.read()), out=_planes(y))


def _rows(images: Array) -> Array:
    return images.reshape(math.prod(images.shape[:3]), images.shape[3], 1)


def _planes(images: Array) -> Array:
    return images.reshape(math.prod(images.shape[:2]), *images.shape[2:])


@register
class Resample(_Resizing):
    """Nearest, linear or cubic resizing, with the images' outer edges aligned."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.resample_param
        if options.type == options.AREA:
            raise DefinitionError("type is AREA, but must be NEAREST, LINEAR or CUBIC.")
        self._set_up(bottoms, "height, width", (options.height, options.width))

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0

    def _choose_taps(self, size: Shape, out_size: Shape) -> list[Taps]:
        options, steps = self._options, np.divide(size, out_size)
        smooths = options.antialias and max(steps) > 1
        kernel, taps = _cubic if options.type == ResampleParameter.CUBIC else _triangle, []
        # The fork starts each axis by half of the other's step. Published flows were resized so.
        for n, count, step, other_step in zip(size, out_size, steps, steps[::-1], strict=True):
            centres = np.arange(count) * step + other_step / 2 - 0.5
            if options.type == ResampleParameter.NEAREST:
                taps.append(_nearest(n, centres))
            else:
                taps.append(_smoothing(n, centres, kernel, step if smooths else 1))
        return taps

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._resize(ops, bottoms[0].values.read(), tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy, dx, between = tops[0].grads.read(), bottoms[0].grads.overwrite(), self._between
            ops.resample(self.down.transposed(), _planes(dy), out=_planes(between.overwrite()))
            ops.resample(self.across.transposed(), _rows(between.read()), out=_rows(dx))
        clear_grads(ops, propagate_down, bottoms, first=1)


def _known_values(x: Value) -> tuple[Value, Value]:
    is_known = equal(x, x)
    return where(is_known, x, 0.0), indicator(is_known)


def _mean_of_known(sums: Value, known: Value, nan: Value) -> Value:
    return where(1.0 - known > 0.5 * known, nan, sums / known)


@register
class Downsample(_Resizing):
    """Shrinks with the corner pixels aligned. NaN marks an unknown flow, and is left out.

    An output is NaN where more than a third of its weight falls on such inputs.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.downsample_param
        self._set_up(bottoms, "top_height, top_width", (options.top_height, options.top_width))
        self._values, self._is_known, self._known_share = Tensor(), Tensor(), Tensor()

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def _choose_taps(self, size: Shape, out_size: Shape) -> list[Taps]:
        taps = []
        for n, count in zip(size, out_size, strict=True):
            if not min(2, n) <= count <= n:
                raise ShapeError(
                    f"it can only shrink a side, and to no less than 2, but is to make {out_size} "
                    f"from {size}. Resample takes any size."
                )
            step = (n - 1) / (count - 1) if n > 1 else 1
            taps.append(_smoothing(n, np.linspace(0, n - 1, count), _triangle, step))
        return taps

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._values.reshape(bottoms[0].shape)
        self._is_known.reshape(bottoms[0].shape)
        self._known_share.reshape(tops[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = bottoms[0].values.read(), tops[0].values
        ops.map(_known_values, x, out=[self._values.overwrite(), self._is_known.overwrite()])
        self._resize(ops, self._values.read(), y.overwrite())
        self._resize(ops, self._is_known.read(), self._known_share.overwrite())
        ops.map(_mean_of_known, y.read(), self._known_share.read(), math.nan, out=y.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 0, "images")
        clear_grads(ops, propagate_down, bottoms, first=1)
