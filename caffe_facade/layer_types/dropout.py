"""The layer that zeroes elements at random."""

from collections.abc import Sequence

from caffe_facade.backends.formula import (
    Value,
    identity,
    product,
    where,
)
from caffe_facade.backends.protocol import Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.activations import Elementwise
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.chances import Chances
from caffe_facade.layer_types.registry import register


def _drop(x: Value, chance: Value, ratio: Value, scale: Value) -> Value:
    return x * where(chance >= ratio, scale, 0.0)


@register
class Dropout(Elementwise):
    """In training, zeroes a random share of the elements and scales the rest up to match.

    Forks can drop in testing too (`sample_weights_test`), or scale down there (`scale_train`).
    """

    is_elementwise = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.dropout_param
        self._ratio = options.dropout_ratio
        self.drops = self.training or options.sample_weights_test
        if (self.drops or not options.scale_train) and not 0 <= self._ratio < 1:
            raise DefinitionError(f"dropout_ratio is {self._ratio:g}, but must be in [0, 1).")
        self._chances = Chances()
        self.streams += [self._chances] if self.drops else []

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._chances.values.reshape(bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.drops:
            self._chances.draw(ops)
        self._mask(ops, bottoms[0].values, tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            self._mask(ops, tops[0].grads, bottoms[0].grads)

    def _mask(self, ops: Ops, source: Tensor, target: Tensor) -> None:
        if self.drops:
            chances = self._chances.values.read()
            scale = 1 / (1 - self._ratio) if self._options.scale_train else 1
            ops.map(_drop, source.read(), chances, self._ratio, scale, out=target.overwrite())
        elif not self._options.scale_train:
            ops.map(product, source.read(), 1 - self._ratio, out=target.overwrite())
        elif source is not target:
            ops.map(identity, source.read(), out=target.overwrite())
