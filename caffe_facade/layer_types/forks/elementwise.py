"""MobileNet's capped ReLU, YOLOv4's Mish, and the gate of a squeeze-and-excitation block."""

from collections.abc import Sequence

from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.activations import Elementwise, relu_grad
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import (
    Value,
    identity,
    minimum,
    product,
    relu,
    sigmoid,
    softplus,
    square,
    tanh,
    where,
)
from caffe_facade.ops.protocol import Array, Ops

_CAP = 6.0


def _relu6(x: Value, slope: Value) -> Value:
    return minimum(relu(x, slope), _CAP)


def _relu6_grad(x: Value, dy: Value, slope: Value) -> Value:
    return where(x < _CAP, relu_grad(x, dy, slope), 0.0)


@register
class ReLU6(Elementwise):
    """A ReLU that gives at most 6. In place, y stands for x in the gradient."""

    is_elementwise = True

    @property
    def slope(self) -> float:
        return self.spec.relu6_param.negative_slope

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        ops.map(_relu6, bottoms[0].values.read(), self.slope, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            x, dy = bottoms[0].values.read(), tops[0].grads.read()
            ops.map(_relu6_grad, x, dy, self.slope, out=bottoms[0].grads.overwrite())


def _mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def _mish_grad(x: Value, dy: Value) -> Value:
    gate = tanh(softplus(x))
    return dy * (gate + x * (1.0 - square(gate)) * sigmoid(x))


@register
class Mish(Elementwise):
    """y = x * tanh(log(1 + exp(x)))."""

    is_elementwise = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._input = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.runs_backward:
            self._input.save(ops)
        ops.map(_mish, bottoms[0].values.read(), out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            x, dy = self._input.read(), tops[0].grads.read()
            ops.map(_mish_grad, x, dy, out=bottoms[0].grads.overwrite())


def _axpy(a: Value, x: Value, y: Value) -> Value:
    return a * x + y


@register
class Axpy(Layer):
    """a * x + y, where a has a value for each channel of each item."""

    bottom_counts = (3, 3)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        a, x, y = (bottom.shape for bottom in bottoms)
        if len(x) < 2 or x != y or a[:2] != x[:2] or set(a[2:]) - {1}:
            raise ShapeError(
                f"it needs a of shape (N, C, 1, 1), then x and y of one shape (N, C, ...), but its "
                f"bottoms are {a}, {x} and {y}."
            )
        self._sizes = around_axis(1, x)
        tops[0].reshape(*x)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        a, x, y = (bottom.values.read() for bottom in bottoms)
        out = self._planes(tops[0].values.overwrite())
        ops.map(_axpy, self._gates(a), self._planes(x), self._planes(y), out=out)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        (a, x, y), dy = bottoms, self._planes(tops[0].grads.read())
        if propagate_down[0]:
            da = self._gates(a.grads.overwrite())
            ops.reduce(product, self._planes(x.values.read()), dy, out=da)
        if propagate_down[1]:
            dx = self._planes(x.grads.overwrite())
            ops.map(product, self._gates(a.values.read()), dy, out=dx)
        if propagate_down[2]:
            ops.map(identity, dy, out=self._planes(y.grads.overwrite()))

    def _planes(self, array: Array) -> Array:
        return array.reshape(*self._sizes)

    def _gates(self, array: Array) -> Array:
        return array.reshape(*self._sizes[:2], 1)
