"""Local response normalisation."""

from collections.abc import Sequence

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, Layer, require_range, shape_top
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops import geometry
from caffe_facade.ops.formula import Value, product, sqrt, square
from caffe_facade.ops.protocol import Array, Ops


def _damping(mean: Value, alpha: Value, beta: Value) -> Value:
    return (1.0 + alpha * mean) ** -beta


def _usual_damping(mean: Value, alpha: Value, beta: Value) -> Value:
    """For a beta of 0.75. Square roots vectorise, and powers do not."""
    root = sqrt(1.0 + alpha * mean)
    return 1.0 / (root * sqrt(root))


def _mean_grad(x: Value, dy: Value, mean: Value, damping: Value, alpha: Value) -> Value:
    """Short of a factor of -alpha * beta."""
    return dy * x * damping / (1.0 + alpha * mean)


def _input_grad(x: Value, dy: Value, damping: Value, spread: Value, factor: Value) -> Value:
    return dy * damping + factor * x * spread


@register
class LRN(Layer):
    """y = x / (k + alpha * mean of x²) ** beta, over a window of channels or of pixels.

    What lies outside the blob counts as zeros. Within a channel, k is always 1, as in Caffe.
    """

    reshape_only_sizes = True
    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.lrn_param
        size = options.local_size
        require_range("local_size", [size], 1)
        if size % 2 == 0:
            raise DefinitionError(f"local_size is {size}, but must be odd.")
        self._across = options.norm_region == options.ACROSS_CHANNELS
        self._lrn = geometry.Lrn(size // 2, options.k, options.alpha / size, options.beta)
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])
        self._top_grads = SavedTensor(tops[0].grads, copies=bottoms[0] is tops[0])
        self._means, self._dampings, self._terms = Tensor(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, height, width = shape = image_shape(bottoms[0])
        shape_top(bottoms[0], tops[0], shape)
        self._planes = images, channels, height * width
        if not self._across:
            side, pad = self._options.local_size, self._lrn.radius
            self._windows = geometry.Pooling(
                images * channels, height, width, height, width, side, side, 1, 1, pad, pad
            )
            for tensor in self._means, self._dampings, self._terms:
                tensor.reshape(shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = self._input.save(ops), tops[0].values.overwrite()
        if self._across:
            ops.lrn(self._lrn, x.reshape(*self._planes), out=y.reshape(*self._planes))
            return
        alpha, beta = self._options.alpha, self._options.beta
        means, dampings = self._means.overwrite(), self._dampings.overwrite()
        ops.map(square, x, out=y)
        ops.average_pool(self._windows, y, out=means)
        ops.map(_usual_damping if beta == 0.75 else _damping, means, alpha, beta, out=dampings)
        ops.map(product, x, dampings, out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if not propagate_down[0]:
            return
        x, dy = self._input.read(), self._top_grads.save(ops)
        dx = bottoms[0].grads.overwrite()
        if self._across:
            x, y, dy, dx = (a.reshape(*self._planes) for a in (x, tops[0].values.read(), dy, dx))
            ops.lrn_grad(self._lrn, x, y, dy, out=dx)
        else:
            self._backward_within(ops, x, dy, dx)

    def _backward_within(self, ops: Ops, x: Array, dy: Array, dx: Array) -> None:
        alpha, beta = self._options.alpha, self._options.beta
        dampings, terms = self._dampings.read(), self._terms.overwrite()
        ops.map(_mean_grad, x, dy, self._means.read(), dampings, alpha, out=terms)
        ops.average_pool_grad(self._windows, terms, out=dx)
        ops.map(_input_grad, x, dy, dampings, dx, -2 * alpha * beta, out=dx)
