"""Softmax, Accuracy, and what the layers that compare class scores with labels share."""

from collections.abc import Container, Sequence
from typing import ClassVar

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis, require_range
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.losses import mean
from caffe_facade.layer_types.registry import register, register_variant
from caffe_facade.ops.formula import Value, equal, indicator, minimum, product, where
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Operand, Ops
from caffe_facade.proto.caffe_pb2 import AccuracyParameter, LayerParameter, LossParameter


def _softmax_grad(y: Value, dy: Value, dot: Value) -> Value:
    return (dy - dot) * y


@register
class Softmax(Layer):
    """y = exp(x) / sum(exp(x)), along `axis`."""

    reshape_only_sizes = True
    works_in_place = True

    @classmethod
    def independent_axes(cls, spec: LayerParameter, axes: range) -> Container[int]:
        return {*axes} - {spec.softmax_param.axis % len(axes)}

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._dots = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = outer, _, inner = around_axis(self.spec.softmax_param.axis, bottoms[0].shape)
        self._dots.reshape((outer, 1, inner))
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        ops.softmax(bottoms[0].values.read().reshape(*self._sizes), out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        # Caffe writes this diff whether or not it is wanted, and so do we.
        y, dy = (side.read().reshape(*self._sizes) for side in (tops[0].values, tops[0].grads))
        dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
        ops.reduce(product, y, dy, out=self._dots.overwrite())
        ops.map(_softmax_grad, y, dy, self._dots.read(), out=dx)


class Labelled(Layer):
    """Takes scores, seen as (outer, classes, inner), and a label for each (outer, inner)."""

    bottom_counts: ClassVar[tuple[int, int | None]] = (2, 2)
    _top_shape: ClassVar[Shape] = ()

    def _prepare(self, axis: int | None, options: LossParameter | AccuracyParameter) -> None:
        """With no `axis`, all of an item's scores are its classes."""
        self._axis = axis
        self._ignored = options.ignore_label if options.HasField("ignore_label") else None
        self._picked, self._labels, self._class_numbers = Tensor(), Tensor(), Tensor()
        self._sum, self._count = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        scores, labels = bottoms[:2]
        if self._axis is None:
            _, items, classes = around_axis(0, scores.shape)
            self._sizes = items, classes, 1
        else:
            self._sizes = around_axis(self._axis, scores.shape)
        outer, classes, inner = self._sizes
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
        tops[0].reshape(*self._top_shape)

    def _given_labels(self, ops: Ops, bottoms: Blobs) -> Array:
        return bottoms[1].values.read()

    def _pick(self, ops: Ops, scores: Array, bottoms: Blobs) -> tuple[Array, Array]:
        """The score of each label's class, and the labels, with -1 for those that do not count."""
        labels, fault = self._given_labels(ops, bottoms), self.faults.site(self.spec.name)
        picked, classes = self._picked.overwrite(), self._labels.overwrite()
        ops.gather_labels(scores, labels, self._ignored, fault, out=picked, classes=classes)
        return self._picked.read(), self._labels.read()


class Metric(Labelled):
    """It measures how well the scores fit the labels, and has no gradient."""

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 0, "scores")
        self.refuse_gradient(propagate_down, 1, "labels")


def _outranks(score: Value, number: Value, picked: Value, label: Value) -> Value:
    # Among equal scores Caffe 1.0 ranks the later class higher. NaN is never a right answer.
    behind = (score < picked) | (equal(score, picked) & (number <= label))
    return where(behind, 0.0, 1.0)


def _hits(rank: Value, label: Value, top_k: Value) -> tuple[Value, Value]:
    return indicator((label >= 0.0) & (rank < top_k)), indicator(label >= 0.0)


def _class_hits(rank: Value, label: Value, top_k: Value, number: Value) -> tuple[Value, Value]:
    return indicator(equal(label, number) & (rank < top_k)), indicator(equal(label, number))


@register
class Accuracy(Metric):
    """The share of labels among the `top_k` best scores. A second top gets it for each class."""

    top_counts = (1, 2)
    forks = ("segnet",)

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        if "DenseImageData" in evidence.types and not spec.accuracy_param.HasField("ignore_label"):
            return Guess("segnet", "the net has a DenseImageData layer")
        return None

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.accuracy_param
        require_range("top_k", [options.top_k], 1)
        self._prepare(options.axis, options)
        self._ranks, self._class_sums, self._class_counts = Tensor(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        classes, top_k = self._sizes[1], self.spec.accuracy_param.top_k
        if top_k > classes:
            raise ShapeError(
                f"top_k is {top_k}, but there are only {classes} classes. "
                "Lower it, or remove the layer."
            )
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
        ops.map(mean, self._sum.read(), self._scored_count(), out=tops[0].values.overwrite())
        for top in tops[1:]:
            sums, counts = self._class_sums, self._class_counts
            ops.reduce(_class_hits, *outcome, numbers, out=(sums.overwrite(), counts.overwrite()))
            ops.map(
                mean, sums.read(), counts.read(), out=top.values.overwrite().reshape(*sums.shape)
            )

    def _scored_count(self) -> Operand:
        return self._count.read()


def _is_segnets(spec: LayerParameter) -> bool:
    return spec.fork == "segnet" and not spec.accuracy_param.HasField("ignore_label")


@register_variant("Accuracy", _is_segnets)
class AccuracyWithVoid(Accuracy):
    """A label beyond the classes counts as a miss, and is not an error.

    The nets of SegNet and ENet name the label of unlabelled pixels only in their losses.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._capped_labels = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._ignored = self._sizes[1]
        self._capped_labels.reshape(bottoms[1].shape)

    def _given_labels(self, ops: Ops, bottoms: Blobs) -> Array:
        capped = self._capped_labels
        ops.map(minimum, bottoms[1].values.read(), self._sizes[1], out=capped.overwrite())
        return capped.read()

    def _scored_count(self) -> Operand:
        return self._labels.count
