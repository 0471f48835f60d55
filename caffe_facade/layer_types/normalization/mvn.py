"""Mean-variance normalisation."""

from collections.abc import Sequence
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.composition import average
from caffe_facade.layer_types.normalization.moments import Moments, standardize
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import Value, difference, identity, sqrt
from caffe_facade.ops.protocol import Array, Ops


def _inverse_of_deviation(variance: Value, eps: Value) -> Value:
    return 1.0 / (sqrt(variance) + eps)


def _gradient_moments(y: Value, dy: Value, share: Value) -> tuple[Value, Value]:
    part = dy * share
    return part, part * y


def _standardize_grad(y: Value, dy: Value, dy_mean: Value, overlap: Value, inv_std: Value) -> Value:
    return (dy - dy_mean - overlap * y) * inv_std


@register
class MVN(Layer):
    """Standardizes each channel of each item, or with `across_channels` each item."""

    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options, self._moments = self.spec.mvn_param, Moments(bottoms[0].values)
        self._dy_means, self._overlaps = Tensor(), Tensor()
        # In place, a copy of y outlasts the layers that go on to work on the blob.
        self._y = SavedTensor(tops[0].values, copies=tops[0] is bottoms[0])

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        if len(shape) > 4:
            raise ShapeError(f"its bottom has shape {shape}, but may have at most 4 axes.")
        axis = 1 if self._options.across_channels else 2
        self._moments.reshape((1, prod(shape[:axis]), prod(shape[axis:])))
        for tensor in self._dy_means, self._overlaps:
            tensor.reshape(self._moments.means.shape)
        if tops[0] is not bottoms[0]:
            tops[0].reshape(*shape, *(1,) * (4 - len(shape)))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = self._grouped(bottoms[0].values.read()), self._grouped(tops[0].values.overwrite())
        if not self._options.normalize_variance:
            self._centre(ops, x, y)
            return
        moments, eps = self._moments, self._options.eps
        moments.measure(ops, x)
        ops.map(
            _inverse_of_deviation, moments.variances.read(), eps, out=moments.inv_std.overwrite()
        )
        ops.map(standardize, x, moments.means.read(), moments.inv_std.read(), out=y)
        if self.runs_backward:
            self._y.save(ops)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        # Caffe writes this diff whether or not it is wanted, and so do we.
        dy, dx = self._grouped(tops[0].grads.read()), self._grouped(bottoms[0].grads.overwrite())
        if not self._options.normalize_variance:
            self._centre(ops, dy, dx)
            return
        y, inv_std = self._grouped(self._y.read()), self._moments.inv_std.read()
        means, share = (self._dy_means, self._overlaps), 1 / max(self._moments.group_size, 1)
        ops.reduce(_gradient_moments, y, dy, share, out=[m.overwrite() for m in means])
        ops.map(_standardize_grad, y, dy, *(m.read() for m in means), inv_std, out=dx)

    def _grouped(self, array: Array) -> Array:
        return array.reshape(*self._moments.sizes)

    def _centre(self, ops: Ops, source: Array, target: Array) -> None:
        means = self._moments.means
        average(ops, identity, source, count=self._moments.group_size, out=means)
        ops.map(difference, source, means.read(), out=target)
