"""Layers that treat each element on its own. All may run in place."""

from collections.abc import Sequence

import numpy as np

from caffe_facade import rng
from caffe_facade.backends.formula import Value, identity, maximum, minimum, where
from caffe_facade.backends.protocol import Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.registry import register


class Elementwise(Layer):
    works_in_place = True

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        tops[0].reshape(*bottoms[0].shape)


def _relu(x: Value, slope: Value) -> Value:
    return maximum(x, 0.0) + slope * minimum(x, 0.0)


def _relu_grad(x: Value, dy: Value, slope: Value) -> Value:
    return dy * where(x > 0.0, 1.0, slope)


@register
class ReLU(Elementwise):
    """y = x where x > 0, else negative_slope * x."""

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        slope = self.spec.relu_param.negative_slope
        ops.map(_relu, bottoms[0].values.read(), slope, out=tops[0].values.overwrite())

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        if wanted[0]:
            # In place, the bottom now holds y. For slope >= 0 it is positive exactly where x was.
            x, dy = bottoms[0].values.read(), tops[0].grads.read()
            slope = self.spec.relu_param.negative_slope
            ops.map(_relu_grad, x, dy, slope, out=bottoms[0].grads.overwrite())


def _drop(x: Value, chance: Value, ratio: Value, scale: Value) -> Value:
    return x * where(chance >= ratio, scale, 0.0)


@register
class Dropout(Elementwise):
    """In training, zeroes a random share of the elements and scales the rest up to match."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._ratio = self.spec.dropout_param.dropout_ratio
        if not 0 <= self._ratio < 1:
            raise DefinitionError(f"dropout_ratio is {self._ratio:g}, but must be in [0, 1).")
        self._stream, self._state, self._chances = rng.Stream(), Tensor((4,)), Tensor()
        self.restart_streams()

    def restart_streams(self) -> None:
        self._stream.restart()
        self._state.host().view(np.uint32)[...] = [*self._stream.key, 0, 0]

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._chances.reshape(bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.training:
            ops.uniform(self._state.modify(), out=self._chances.overwrite())
        self._mask(ops, bottoms[0].values, tops[0].values)

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        if wanted[0]:
            self._mask(ops, tops[0].grads, bottoms[0].grads)

    def _mask(self, ops: Ops, source: Tensor, target: Tensor) -> None:
        if self.training:
            chances, scale = self._chances.read(), 1 / (1 - self._ratio)
            ops.map(_drop, source.read(), chances, self._ratio, scale, out=target.overwrite())
        elif source is not target:
            ops.map(identity, source.read(), out=target.overwrite())
