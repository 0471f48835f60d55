"""The loss for box regression, as Fast R-CNN has it and as R-FCN does."""

import math
from collections.abc import Sequence
from typing import ClassVar

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.composition import average, clear_grads
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.losses import Loss, mean, normalizer
from caffe_facade.layer_types.registry import register, register_variant
from caffe_facade.ops.formula import Value, identity, sign, where
from caffe_facade.ops.protocol import Array, Operand, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter, LossParameter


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
    forks: ClassVar[tuple[str, ...]] = ("rfcn",)

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        return Guess("rfcn", "it has a loss_param or a second top") if _is_rfcns(spec) else None

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sigma = self.spec.smooth_l1_loss_param.sigma
        if not 0 < self._sigma < math.inf:
            raise DefinitionError(f"sigma is {self._sigma:g}, but must be positive and finite.")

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


def _is_rfcns(spec: LayerParameter) -> bool:
    """R-FCN's has no sigma and no fourth bottom. The nets of py-R-FCN have Fast R-CNN's too."""
    could_be = len(spec.bottom) < 4 and not spec.HasField("smooth_l1_loss_param")
    return bool(spec.loss_param.ListFields() or spec.top[1:] or (spec.fork == "rfcn" and could_be))


def _rfcn_grad(
    a: Value, b: Value, inside: Value, outside: Value, sigma2: Value, *by: Value
) -> Value:
    """R-FCN takes it with respect to the weighted difference, so `inside` is no factor."""
    d, (side, weight, count, own_weight) = inside * (a - b), by
    slope = where(abs(d) < 1.0 / sigma2, sigma2 * d, sign(d))
    return side * slope * (mean(weight, count) + own_weight)


@register
@register_variant("SmoothL1Loss", _is_rfcns)
class SmoothL1LossOHEM(SmoothL1Loss):
    """R-FCN's. It is summed over the channels, and then divided as `loss_param` says.

    A third bottom weights the differences. A second top gets each position's sum.
    """

    bottom_counts = (2, 3)
    top_counts = (1, 2)
    forks = ()
    obeys = frozenset({"loss_param.normalization"})

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        options = self.spec.loss_param
        if options.HasField("ignore_label"):
            raise DefinitionError("it has no use for loss_param.ignore_label. Remove that.")
        if not math.isfinite(divisor := options.pre_fixed_normalizer):
            raise DefinitionError(f"pre_fixed_normalizer is {divisor:g}, but must be finite.")
        self._sum = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        items, channels, *places = (*bottoms[0].shape, 1, 1, 1)[: max(4, len(bottoms[0].shape))]
        self._sizes = items, channels, math.prod(places)
        count = items * math.prod(places)
        self._divisor = normalizer(self.spec.loss_param, LossParameter.VALID, items, count, count)
        for top in tops[1:]:
            top.reshape(items, 1, *places)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if len(tops) > 1:
            sums = self._by_position(tops[1].values.overwrite())
            ops.reduce(_loss, *self._arguments(bottoms), out=sums)
            ops.reduce(identity, tops[1].values.read(), out=self._sum.overwrite())
        else:
            ops.reduce(_loss, *self._arguments(bottoms), out=self._sum.overwrite())
        ops.map(mean, self._sum.read(), self._divisor, out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        own_weights = self._by_position(tops[1].grads.read()) if len(tops) > 1 else 0.0
        for bottom, propagates, side in zip(bottoms, propagate_down, (1, -1), strict=False):
            if propagates:
                factors = side, tops[0].grads.read(), self._divisor, own_weights
                dx = bottom.grads.overwrite().reshape(*self._sizes)
                ops.map(_rfcn_grad, *self._arguments(bottoms), *factors, out=dx)
        clear_grads(ops, propagate_down, bottoms, first=2)

    def _arguments(self, bottoms: Blobs) -> list[Operand]:
        flat = super()._arguments(bottoms)
        return [x.reshape(*self._sizes) if isinstance(x, Array) else x for x in flat]

    def _by_position(self, array: Array) -> Array:
        return array.reshape(self._sizes[0], 1, self._sizes[2])


def _flat(array: Array) -> Array:
    return array.reshape(array.size)
