"""Softmax, and the layers that compare class scores with labels."""

from collections.abc import Sequence

import numpy as np

from caffe_facade.backends.formula import (
    Value,
    equal,
    indicator,
    log,
    maximum,
    product,
    where,
)
from caffe_facade.backends.protocol import Array, Operand, Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis, require_range
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import AccuracyParameter, LossParameter

_SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)


def _softmax_grad(y: Value, dy: Value, dot: Value) -> Value:
    return (dy - dot) * y


@register
class Softmax(Layer):
    """y = exp(x) / sum(exp(x)), along `axis`."""

    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._dots = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = outer, _, inner = around_axis(self.spec.softmax_param.axis, bottoms[0].shape)
        self._dots.reshape((outer, 1, inner))
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        ops.softmax(bottoms[0].values.read().reshape(*self._sizes), out=tops[0].values.overwrite())

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        # Caffe writes this diff whether or not it is wanted, and so do we.
        y, dy = (side.read().reshape(*self._sizes) for side in (tops[0].values, tops[0].grads))
        dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
        ops.reduce(product, y, dy, out=self._dots.overwrite())
        ops.map(_softmax_grad, y, dy, self._dots.read(), out=dx)


class _Labelled(Layer):
    """Takes scores, seen as (outer, classes, inner), and a label for each (outer, inner)."""

    bottom_counts = (2, 2)
    top_counts = (1, 2)

    def _prepare(self, axis: int, options: LossParameter | AccuracyParameter) -> None:
        self._axis = axis
        self._ignored = options.ignore_label if options.HasField("ignore_label") else None
        self._picked, self._labels, self._class_numbers = Tensor(), Tensor(), Tensor()
        self._sum, self._count = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        scores, labels = bottoms
        self._sizes = outer, classes, inner = around_axis(self._axis, scores.shape)
        if labels.count != outer * inner:
            raise ShapeError(
                f"scores of shape {scores.shape} need {outer * inner} labels, but "
                f"{self.spec.bottom[1]!r} has shape {labels.shape}."
            )
        self._picked.reshape((outer, 1, inner))
        self._labels.reshape((outer, 1, inner))
        if self._class_numbers.shape != (classes, 1):
            self._class_numbers.reshape((classes, 1))
            self._class_numbers.host()[:, 0] = np.arange(classes)
        tops[0].reshape()

    def _pick(self, ops: Ops, scores: Array, bottoms: Blobs) -> tuple[Array, Array]:
        """The score of each label's class, and the labels, with -1 for those that do not count."""
        labels, fault = bottoms[1].values.read(), self.faults.site(self.spec.name)
        picked, classes = self._picked.overwrite(), self._labels.overwrite()
        ops.pick(scores, labels, self._ignored, fault, out=picked, classes=classes)
        return self._picked.read(), self._labels.read()

    def _refuse_label_gradient(self) -> None:
        raise DefinitionError(
            f"it has no gradient for its labels, but {self.spec.bottom[1]!r} asks for one. "
            "Set propagate_down to false for that bottom."
        )


def _mean(total: Value, count: Value) -> Value:
    return total / maximum(count, 1.0)


def _log_loss(probability: Value, label: Value) -> tuple[Value, Value]:
    counts = label >= 0.0
    return where(counts, -log(maximum(probability, _SMALLEST_FLOAT)), 0.0), indicator(counts)


def _log_loss_grad(
    probability: Value, number: Value, label: Value, weight: Value, count: Value
) -> Value:
    error = probability - indicator(equal(number, label))
    return where(label >= 0.0, error * _mean(weight, count), 0.0)


@register
class SoftmaxWithLoss(_Labelled):
    """The mean of -log(softmax(x)[label]). A second top gets the probabilities."""

    is_loss = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._prepare(self.spec.softmax_param.axis, self.spec.loss_param)
        self._probabilities = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._probabilities.reshape(self._sizes)
        for top in tops[1:]:
            top.reshape(*bottoms[0].shape)
            top.values.share(self._probabilities)

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        scores = bottoms[0].values.read().reshape(*self._sizes)
        ops.softmax(scores, out=self._probabilities.overwrite())
        picked, labels = self._pick(ops, self._probabilities.read(), bottoms)
        ops.reduce(_log_loss, picked, labels, out=(self._sum.overwrite(), self._count.overwrite()))
        ops.map(_mean, self._sum.read(), self._normalizer(), out=tops[0].values.overwrite())

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        if wanted[1]:
            self._refuse_label_gradient()
        if wanted[0]:
            ops.map(
                _log_loss_grad,
                *(self._probabilities.read(), self._class_numbers.read(), self._labels.read()),
                *(tops[0].grads.read(), self._normalizer()),
                out=bottoms[0].grads.overwrite().reshape(*self._sizes),
            )

    def _normalizer(self) -> Operand:
        options, (outer, _, inner) = self.spec.loss_param, self._sizes
        mode = options.normalization
        if options.HasField("normalize") and not options.HasField("normalization"):
            mode = options.VALID if options.normalize else options.BATCH_SIZE
        if mode == options.VALID:
            return self._count.read()
        return {options.FULL: outer * inner, options.BATCH_SIZE: outer, options.NONE: 1}[mode]


def _outranks(score: Value, number: Value, picked: Value, label: Value) -> Value:
    # Among equal scores Caffe 1.0 ranks the later class higher. NaN is never a right answer.
    behind = (score < picked) | (equal(score, picked) & (number <= label))
    return where(behind, 0.0, 1.0)


def _hits(rank: Value, label: Value, top_k: Value) -> tuple[Value, Value]:
    return indicator((label >= 0.0) & (rank < top_k)), indicator(label >= 0.0)


def _class_hits(rank: Value, label: Value, top_k: Value, number: Value) -> tuple[Value, Value]:
    return indicator(equal(label, number) & (rank < top_k)), indicator(equal(label, number))


@register
class Accuracy(_Labelled):
    """The share of labels among the `top_k` best scores. A second top gets it for each class."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.accuracy_param
        require_range("top_k", [options.top_k], 1)
        self._prepare(options.axis, options)
        self._ranks, self._class_sums, self._class_counts = Tensor(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        classes, top_k = self._sizes[1], self.spec.accuracy_param.top_k
        if top_k > classes:
            raise ShapeError(f"top_k is {top_k}, but there are only {classes} classes.")
        self._ranks.reshape(self._labels.shape)
        self._class_sums.reshape((classes, 1))
        self._class_counts.reshape((classes, 1))
        for top in tops[1:]:
            top.reshape(classes)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        scores, numbers = bottoms[0].values.read().reshape(*self._sizes), self._class_numbers.read()
        picked, labels = self._pick(ops, scores, bottoms)
        ops.reduce(_outranks, scores, numbers, picked, labels, out=self._ranks.overwrite())
        outcome = self._ranks.read(), labels, self.spec.accuracy_param.top_k
        ops.reduce(_hits, *outcome, out=(self._sum.overwrite(), self._count.overwrite()))
        ops.map(_mean, self._sum.read(), self._count.read(), out=tops[0].values.overwrite())
        for top in tops[1:]:
            sums, counts = self._class_sums, self._class_counts
            ops.reduce(_class_hits, *outcome, numbers, out=(sums.overwrite(), counts.overwrite()))
            ops.map(
                _mean, sums.read(), counts.read(), out=top.values.overwrite().reshape(*sums.shape)
            )

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        if any(wanted):
            raise DefinitionError("it has no gradient, so it cannot lead to a loss.")
