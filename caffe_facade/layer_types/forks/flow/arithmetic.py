"""The small layers with which flow nets measure errors and weigh a pixel's neighbours."""

from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.ramp import Ramp
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, equal, exp, product, sqrt, square, where
from caffe_facade.ops.protocol import Ops


def _through_norm(dy: Value, x: Value, norm: Value) -> Value:
    return dy * x / (norm + 1e-9)


@register
class ChannelNorm(Layer):
    """The Euclidean length of each pixel's channels."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, _, height, width = image_shape(bottoms[0])
        tops[0].reshape(images, 1, height, width)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        y = tops[0].values
        ops.reduce(square, bottoms[0].values.read(), out=y.overwrite())
        ops.map(sqrt, y.read(), out=y.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy, x, y = tops[0].grads.read(), bottoms[0].values.read(), tops[0].values.read()
            ops.map(_through_norm, dy, x, y, out=bottoms[0].grads.overwrite())


def _negative_square(x: Value) -> Value:
    return -square(x)


def _through_negative_square(dy: Value, x: Value) -> Value:
    return -2.0 * x * dy


@register
class NegSquare(Layer):
    """y = -x²."""

    is_elementwise = True

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        ops.map(_negative_square, bottoms[0].values.read(), out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dy, x = tops[0].grads.read(), bottoms[0].values.read()
            ops.map(_through_negative_square, dy, x, out=bottoms[0].grads.overwrite())


def _exp_below(x: Value, greatest: Value) -> Value:
    return exp(x - greatest)


def _through_exp_below(dy: Value, y: Value, sums: Value, channel: Value, argmax: Value) -> Value:
    return dy * y - where(equal(channel, argmax), sums, 0.0)


@register
class ExpMax(Layer):
    """y = exp(x - the greatest x among the pixel's channels): a softmax before its division."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._greatest, self._argmax, self._sums = Tensor(), Tensor(), Tensor()
        self._ramp = Ramp()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = images, channels, pixels = around_axis(1, bottoms[0].shape)
        if not channels:
            raise ShapeError(f"its bottom, of shape {bottoms[0].shape}, has no channels.")
        tops[0].reshape(*bottoms[0].shape)
        for tensor in self._greatest, self._argmax, self._sums:
            tensor.reshape((images, 1, pixels))
        self._ramp.reshape(channels)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x = bottoms[0].values.read().reshape(*self._sizes)
        y = tops[0].values.overwrite().reshape(*self._sizes)
        ops.top_k(x, out=self._greatest.overwrite(), argmax=self._argmax.overwrite())
        ops.map(_exp_below, x, self._greatest.read(), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        arrays = tops[0].grads.read(), tops[0].values.read(), bottoms[0].grads.overwrite()
        dy, y, dx = (array.reshape(*self._sizes) for array in arrays)
        ops.reduce(product, dy, y, out=self._sums.overwrite())
        channels = self._ramp.along(self._sizes[1], 1)
        ops.map(_through_exp_below, dy, y, self._sums.read(), channels, self._argmax.read(), out=dx)
