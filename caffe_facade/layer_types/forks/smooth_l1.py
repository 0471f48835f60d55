"""Fast R-CNN's loss for box regression."""

import math
from collections.abc import Sequence

from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.composition import average, clear_grads
from caffe_facade.layer_types.losses import Loss
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, sign, where
from caffe_facade.ops.protocol import Array, Operand, Ops


def _loss(a: Value, b: Value, inside: Value, outside: Value, sigma2: Value) -> Value:
    d = inside * (a - b)
    return outside * where(abs(d) < 1.0 / sigma2, 0.5 * sigma2 * d * d, abs(d) - 0.5 / sigma2)


def _grad(a: Value, b: Value, inside: Value, outside: Value, sigma2: Value, *by: Value) -> Value:
    d, (weight, share) = inside * (a - b), by
    return where(abs(d) < 1.0 / sigma2, sigma2 * d, sign(d)) * inside * outside * (weight * share)


@register
class SmoothL1Loss(Loss):
    """Quadratic within 1 / sigma² of the target and linear beyond, summed within an item.

    A third bottom weights the differences, and a fourth the losses.
    """

    bottom_counts = (2, 4)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sigma = self.spec.smooth_l1_loss_param.sigma
        if not 0 < self._sigma < math.inf:
            raise DefinitionError(f"sigma is {self._sigma:g}, but must be positive and finite.")
        for field, _ in self.spec.loss_param.ListFields():
            raise DefinitionError(
                f"loss_param.{field.name} is not implemented for it: it counts every element, and "
                "divides by the number of items. Use loss_weight for another factor."
            )

    def can_force_backward(self, bottom: int) -> bool:
        return bottom < 2

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        if not bottoms[0].shape or len({(b.shape[:1], b.count) for b in bottoms}) > 1:
            raise ShapeError(
                "its bottoms need the same first axis and number of elements, but are "
                f"{[bottom.shape for bottom in bottoms]}."
            )
        self._items = bottoms[0].shape[0]
        tops[0].reshape()

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        average(ops, _loss, *self._arguments(bottoms), count=self._items, out=tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom, propagates, side in zip(bottoms, propagate_down, (1, -1), strict=False):
            if propagates:
                factors = tops[0].grads.read(), side / (self._items or 1)
                dx = _flat(bottom.grads.overwrite())
                ops.map(_grad, *self._arguments(bottoms), *factors, out=dx)
        clear_grads(ops, propagate_down, bottoms, first=2)

    def _arguments(self, bottoms: Blobs) -> list[Operand]:
        arrays = (_flat(bottom.values.read()) for bottom in bottoms)
        return [*arrays, *[1.0] * (4 - len(bottoms)), self._sigma**2]


def _flat(array: Array) -> Array:
    return array.reshape(array.size)
