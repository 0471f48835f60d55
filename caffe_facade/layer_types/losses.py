"""What all losses share, and those that compare two arrays of real numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.composition import average
from caffe_facade.layer_types.edge_forks import EDGE_FORKS, guess_edge_fork
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.registry import register, register_variant
from caffe_facade.ops.formula import (
    Term,
    Value,
    difference,
    equal,
    indicator,
    maximum,
    sigmoid,
    softplus,
    sqrt,
    square,
    where,
    zero,
)
from caffe_facade.ops.protocol import Array, Operand, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter, LossParameter
from caffe_facade.util import glog


def mean(total: Value, count: Value) -> Value:
    return total / maximum(count, 1.0)


def normalizer(
    options: LossParameter, default: int, batch: int, count: int, valid: Operand
) -> Operand:
    """What a sum of `count` losses is divided by. `valid` counts those that are not ignored."""
    mode = options.normalization if options.HasField("normalization") else default
    if options.HasField("normalize") and not options.HasField("normalization"):
        mode = options.VALID if options.normalize else options.BATCH_SIZE
    divisors: dict[int, Operand] = {
        options.VALID: valid,
        options.FULL: count,
        options.BATCH_SIZE: batch,
        options.NONE: 1,
        options.PRE_FIXED: options.pre_fixed_normalizer,
    }
    return divisors[mode]


class Loss(Layer):
    """Its first top is a scalar."""

    bottom_counts: ClassVar[tuple[int, int | None]] = (2, 2)
    is_loss = True


class ScoreLoss(Loss, ABC):
    """Only its first bottom, the scores, has a gradient."""

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom in range(1, len(bottoms)):
            self.refuse_gradient(propagate_down, bottom, "labels")
        if propagate_down[0]:
            self._score_grad(ops, tops[0].grads.read(), out=bottoms[0].grads.overwrite())

    @abstractmethod
    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None: ...


class _Paired(Loss):
    """Compares its first two bottoms element by element, as (items, elements of an item)."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._errors = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        a, b = bottoms[:2]
        if not a.shape or a.shape[:1] != b.shape[:1] or a.count != b.count:
            raise ShapeError(
                f"{self.spec.bottom[0]!r} has shape {a.shape} and {self.spec.bottom[1]!r} has "
                f"{b.shape}, but they need the same first axis and number of elements."
            )
        self._items = a.shape[0]
        self._errors.reshape((self._items, math.prod(a.shape[1:])))
        tops[0].reshape()

    def _by_item(self, array: Array) -> Array:
        return array.reshape(*self._errors.shape)

    def _pair(self, bottoms: Blobs) -> list[Array]:
        return [self._by_item(bottom.values.read()) for bottom in bottoms[:2]]


def _weighted(error: Value, weight: Value, factor: Value) -> Value:
    return error * (weight * factor)


class _Distance(_Paired):
    """A function of the difference of two bottoms, both of which have a gradient."""

    def can_force_backward(self, bottom: int) -> bool:
        return bottom < 2

    def _subtract(self, ops: Ops, bottoms: Blobs) -> Array:
        ops.map(difference, *self._pair(bottoms), out=self._errors.overwrite())
        return self._errors.read()

    def _propagate(
        self, ops: Ops, weight: Array, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom, propagates, side in zip(bottoms, propagate_down, (1, -1), strict=False):
            if propagates:
                dx = self._by_item(bottom.grads.overwrite())
                ops.map(_weighted, self._errors.read(), weight, side / (self._items or 1), out=dx)


@register
class EuclideanLoss(_Distance):
    """Half the mean, over the items, of the squared distance between the bottoms."""

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        errors = self._subtract(ops, bottoms)
        average(ops, square, errors, count=2 * self._items, out=tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self._propagate(ops, tops[0].grads.read(), propagate_down, bottoms)


_BAD_PAIR = "label {index} is out of range: a dissimilar pair has 0, and a similar one 1."
_SOFTENING = 1e-4  # Caffe's, which keeps the gradient finite where a dissimilar pair coincides.


def _contrast(squared: Value, label: Value, margin: Value, legacy: Value) -> tuple[Value, Value]:
    """A pair's loss, and its half-gradient as a multiple of the pair's difference."""
    distance, is_legacy = sqrt(squared), legacy > 0.0
    gap = maximum(margin - where(is_legacy, squared, distance), 0.0)
    loss = where(is_legacy, gap, square(gap))
    push = where(is_legacy, indicator(gap > 0.0), gap / (distance + _SOFTENING))
    similar = abs(label) >= 1.0  # Caffe truncates the label.
    return where(similar, squared, loss), where(similar, 1.0, -push)


def _unless_finite(label: Value) -> Value:
    return where(abs(label - label) < 1.0, 0.0, label)


def _contrast_loss(*arguments: Value) -> Value:
    return _contrast(*arguments)[0]


def _contrast_grad(weight: Value, *arguments: Value) -> Value:
    return weight * _contrast(*arguments)[1]


@register
class ContrastiveLoss(_Distance):
    """Pulls together the pairs whose label is not 0, and pushes the others `margin` apart."""

    bottom_counts = (3, 3)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._squared_distances, self._weights, self._bad_labels = Tensor(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        if bottoms[2].count != self._items:
            raise ShapeError(
                f"its {self._items} pairs need a label each, but {self.spec.bottom[2]!r} has "
                f"shape {bottoms[2].shape}."
            )
        self._squared_distances.reshape((self._items, 1))
        self._bad_labels.reshape(bottoms[2].shape)
        self._weights.reshape((self._items, 1))

    def _arguments(self, bottoms: Blobs) -> tuple[Operand, ...]:
        options = self.spec.contrastive_loss_param
        labels = bottoms[2].values.read().reshape(self._items, 1)
        return self._squared_distances.read(), labels, options.margin, options.legacy_version

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        # Any number is a label, as in Caffe.
        ops.map(_unless_finite, bottoms[2].values.read(), out=self._bad_labels.overwrite())
        ops.check_indices(self._bad_labels.read(), 1, self.faults.site(self.spec.name, _BAD_PAIR))
        ops.reduce(square, self._subtract(ops, bottoms), out=self._squared_distances.overwrite())
        arguments = self._arguments(bottoms)
        average(ops, _contrast_loss, *arguments, count=2 * self._items, out=tops[0].values)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        arguments = tops[0].grads.read(), *self._arguments(bottoms)
        ops.map(_contrast_grad, *arguments, out=self._weights.overwrite())
        self._propagate(ops, self._weights.read(), propagate_down, bottoms)
        if propagate_down[2]:
            ops.map(zero, out=bottoms[2].grads.overwrite())


def truncates_to(x: Value, whole: Value) -> Value:
    beyond = x - whole
    return (abs(beyond) < 1.0) & (beyond * whole >= 0.0)


def _logistic_loss(x: Value, target: Value) -> Value:
    # log(1 + exp(x)) - x * target, arranged so that large terms do not cancel.
    return softplus(-abs(x)) + x * (indicator(x >= 0.0) - target)


def _cross_entropy(x: Value, target: Value, ignored: Value) -> tuple[Value, Value]:
    loss, skipped = _logistic_loss(x, target), truncates_to(target, ignored)
    return where(skipped, 0.0, loss), where(skipped, 0.0, 1.0)


def _cross_entropy_error(x: Value, target: Value, ignored: Value) -> Value:
    return where(truncates_to(target, ignored), 0.0, sigmoid(x) - target)


def scaled_error(error: Value, weight: Value, count: Value) -> Value:
    return error * mean(weight, count)


@register
class SigmoidCrossEntropyLoss(_Paired, ScoreLoss):
    """The cross entropy of sigmoid(x) and targets in [0, 1], by default summed within an item."""

    forks = EDGE_FORKS

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        return guess_edge_fork(evidence)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._sum, self._count = Tensor(), Tensor()

    def _normalizer(self) -> Operand:
        sizes = self._items, self._errors.count
        return normalizer(
            self.spec.loss_param, LossParameter.BATCH_SIZE, *sizes, self._count.read()
        )

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.loss_param
        ignored = options.ignore_label if options.HasField("ignore_label") else math.inf
        inputs = *self._pair(bottoms), ignored
        ops.map(_cross_entropy_error, *inputs, out=self._errors.overwrite())
        ops.reduce(_cross_entropy, *inputs, out=(self._sum.overwrite(), self._count.overwrite()))
        ops.map(mean, self._sum.read(), self._normalizer(), out=tops[0].values.overwrite())

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        errors = self._errors.read()
        ops.map(scaled_error, errors, weight, self._normalizer(), out=self._by_item(out))


def _ones_and_zeros(target: Value) -> tuple[Value, Value]:
    return indicator(equal(target, 1.0)), indicator(equal(target, 0.0))


def _balance(ones: Value, zeros: Value, gain: Value) -> tuple[Value, Value]:
    """The weights of an item's ones and of its zeros."""
    return mean(zeros, ones + zeros), gain * mean(ones, ones + zeros)


def _weight_of(target: Value, of_one: Value, of_zero: Value, of_other: Term) -> Value:
    return where(equal(target, 1.0), of_one, where(equal(target, 0.0), of_zero, of_other))


def _balanced_loss(x: Value, target: Value, of_one: Value, of_zero: Value) -> Value:
    return _weight_of(target, of_one, of_zero, 0.0) * _logistic_loss(x, target)


def _balanced_error(x: Value, target: Value, *weights: Value) -> Value:
    return _weight_of(target, *weights) * (sigmoid(x) - target)


@register_variant("SigmoidCrossEntropyLoss", lambda spec: spec.fork in EDGE_FORKS)
class BalancedCrossEntropyLoss(_Paired, ScoreLoss):
    """HED's and RCF's. Within an item, the ones weigh as the share of zeros, and the reverse.

    Other targets add no loss. In HED they still get the unweighted gradient.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        if self.spec.loss_param.ListFields():
            glog.warning(
                f"As in the fork {self.spec.fork!r}, layer {self.spec.name} does not read its "
                'loss_param. For Caffe\'s own loss, give -fork bvlc, or fork="bvlc".'
            )
        is_rcf = self.spec.fork == "rcf"
        self._gain_of_zeros = 1.1 if is_rcf else 1.0
        self._weight_of_others = 0.0 if is_rcf else 1.0
        self._counts, self._weights = (Tensor(), Tensor()), (Tensor(), Tensor())

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        for tensor in *self._counts, *self._weights:
            tensor.reshape((self._items, 1))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, targets = self._pair(bottoms)
        ops.reduce(_ones_and_zeros, targets, out=[count.overwrite() for count in self._counts])
        counts = (count.read() for count in self._counts)
        ops.map(_balance, *counts, self._gain_of_zeros, out=[w.overwrite() for w in self._weights])
        inputs = x, targets, *(weight.read() for weight in self._weights)
        ops.map(_balanced_error, *inputs, self._weight_of_others, out=self._errors.overwrite())
        average(ops, _balanced_loss, *inputs, count=self._items, out=tops[0].values)

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        ops.map(scaled_error, self._errors.read(), weight, self._items, out=self._by_item(out))
