"""The losses that compare class scores with labels."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError, WeightsError, located
from caffe_facade.formats.blobs import read_data
from caffe_facade.formats.messages import read_binary_message
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.classification import Labelled
from caffe_facade.layer_types.composition import average
from caffe_facade.layer_types.losses import ScoreLoss, mean, normalizer, scaled_error
from caffe_facade.layer_types.registry import register, register_variant
from caffe_facade.ops.formula import (
    Formula,
    Value,
    equal,
    identity,
    indicator,
    log,
    maximum,
    sign,
    sqrt,
    square,
    where,
)
from caffe_facade.ops.protocol import Array, Operand, Ops
from caffe_facade.proto.caffe_pb2 import (
    BlobProto,
    HingeLossParameter,
    LayerParameter,
    LossParameter,
)
from caffe_facade.util import glog

# Caffe's floors under a probability: one for SoftmaxWithLoss, and one for the others.
_SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)
_MIN_PROBABILITY = 1e-20
_NORM_EPS = 1e-6  # That of the Normalize layer of caffe-windows.


class _SoftmaxLoss(Labelled, ScoreLoss):
    """Applies a softmax to its scores. A second top gets the probabilities."""

    top_counts: ClassVar[tuple[int, int | None]] = (1, 2)

    def _prepare_softmax(self, axis: int) -> None:
        self._prepare(axis, self.spec.loss_param)
        self._probabilities = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._probabilities.reshape(self._sizes)
        for top in tops[1:2]:
            top.reshape(*bottoms[0].shape)
            top.values.share(self._probabilities)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        scores = bottoms[0].values.read().reshape(*self._sizes)
        self._set_probabilities(ops, scores)
        self._add_up(ops, *self._pick(ops, self._probabilities.read(), bottoms))
        ops.map(mean, self._sum.read(), self._normalizer(), out=tops[0].values.overwrite())

    def _set_probabilities(self, ops: Ops, scores: Array) -> None:
        ops.softmax(scores, out=self._probabilities.overwrite())

    @abstractmethod
    def _add_up(self, ops: Ops, picked: Array, labels: Array) -> None:
        """Set the sum of the losses, and the number of labels that count."""

    def _normalizer(self) -> Operand:
        sizes = self._sizes[0], self._labels.count
        return normalizer(self.spec.loss_param, LossParameter.VALID, *sizes, self._count.read())


def _log_loss(probability: Value, label: Value) -> tuple[Value, Value]:
    counts = label >= 0.0
    return where(counts, -log(maximum(probability, _SMALLEST_FLOAT)), 0.0), indicator(counts)


def _log_loss_grad(
    probability: Value, number: Value, label: Value, weight: Value, count: Value
) -> Value:
    error = probability - indicator(equal(number, label))
    return where(label >= 0.0, scaled_error(error, weight, count), 0.0)


def _weighted_log_loss(probability: Value, label: Value, gain: Value) -> tuple[Value, Value]:
    loss, counts = _log_loss(probability, label)
    return gain * loss, counts


def _weighted_log_loss_grad(gain: Value, *arguments: Value) -> Value:
    return gain * _log_loss_grad(*arguments)


def _loss_of_label(*arguments: Value) -> Value:
    return _weighted_log_loss(*arguments)[0]


def _over_l1_norm(x: Value, magnitudes: Value) -> Value:
    return x / (magnitudes + _NORM_EPS)


def _over_l2_norm(x: Value, squares: Value) -> Value:
    return x / sqrt(squares + _NORM_EPS)


# What is summed over the classes, and how a score is divided by that sum.
_NORMS: dict[str, tuple[Formula, Formula]] = {
    "L1": (abs, _over_l1_norm),
    "L2": (square, _over_l2_norm),
}


@register
class SoftmaxWithLoss(_SoftmaxLoss):
    """The mean of -log(softmax(x)[label]).

    Forks add three things. SegNet weighs each label's loss by its class, and R-FCN has a third top
    for those losses. caffe-windows may divide x by its norm in place of the softmax, and then keeps
    the formula of the softmax's gradient.
    """

    top_counts = (1, 3)
    obeys = frozenset(
        {
            "loss_param.class_weighting",
            "loss_param.normalization",
            "loss_param.weight_by_label_freqs",
            "softmax_param.normalize_type",
        }
    )

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._prepare_softmax(self.spec.softmax_param.axis)
        self._norm, self._norm_sums = self._chosen_norm(), Tensor()
        options = self.spec.loss_param
        self._weighs_classes = options.weight_by_label_freqs
        self._class_weights, self._label_weights = Tensor(), Tensor()
        if self._weighs_classes:
            self._class_weights.reshape((len(options.class_weighting), 1))
            self._class_weights.host()[:, 0] = options.class_weighting
        elif options.class_weighting:
            glog.warning(
                f"As in SegNet's fork, layer {self.spec.name} ignores its class_weighting, since "
                "it lacks weight_by_label_freqs: true."
            )

    def _chosen_norm(self) -> tuple[Formula, Formula] | None:
        name, of_normalize = self.spec.softmax_param.normalize_type, self.spec.normalize_param
        if name == "Softmax":
            return None
        if name in _NORMS and of_normalize.HasField("normalize_type"):
            name = of_normalize.normalize_type  # The fork hands its options to a Normalize layer.
        if name not in _NORMS:
            raise DefinitionError(f"normalize_type is {name!r}, but must be Softmax, L2 or L1.")
        return _NORMS[name]

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        if self._weighs_classes:
            if self._class_weights.count != self._sizes[1]:
                raise ShapeError(
                    f"class_weighting has {self._class_weights.count} values, but scores of shape "
                    f"{bottoms[0].shape} have {self._sizes[1]} classes."
                )
            self._label_weights.reshape(self._labels.shape)
        if self._norm:
            self._norm_sums.reshape(self._labels.shape)
        for top in tops[2:]:
            top.reshape(*bottoms[1].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        super().forward(ops, bottoms, tops)
        for top in tops[2:]:
            gains = self._label_weights.read() if self._weighs_classes else 1
            out = top.values.overwrite().reshape(*self._labels.shape)
            ops.map(_loss_of_label, self._picked.read(), self._labels.read(), gains, out=out)

    def _set_probabilities(self, ops: Ops, scores: Array) -> None:
        if not self._norm:
            return super()._set_probabilities(ops, scores)
        term, divide = self._norm
        ops.reduce(term, scores, out=self._norm_sums.overwrite())
        ops.map(divide, scores, self._norm_sums.read(), out=self._probabilities.overwrite())

    def _add_up(self, ops: Ops, picked: Array, labels: Array) -> None:
        sums = self._sum.overwrite(), self._count.overwrite()
        if self._weighs_classes:
            self._weigh_labels(ops, labels)
            ops.reduce(_weighted_log_loss, picked, labels, self._label_weights.read(), out=sums)
        else:
            ops.reduce(_log_loss, picked, labels, out=sums)

    def _weigh_labels(self, ops: Ops, labels: Array) -> None:
        column = self._label_weights.overwrite().reshape(labels.size, 1)
        ops.gather(self._class_weights.read(), labels.reshape(labels.size), out=column)

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        inputs = self._probabilities.read(), self._class_numbers.read(), self._labels.read()
        terms, out = (*inputs, weight, self._normalizer()), out.reshape(*self._sizes)
        if self._weighs_classes:
            ops.map(_weighted_log_loss_grad, self._label_weights.read(), *terms, out=out)
        else:
            ops.map(_log_loss_grad, *terms, out=out)


@register
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """The name that nets which mine hard examples use, for the sake of the third top."""


def _log_sum_exp(probability: Value, score: Value) -> Value:
    """Summed over the classes, this is log(sum(exp(score))).

    That equals score - log(probability) for any class whose probability has not underflowed, and
    so also their mean weighted by the probabilities, in which the other classes have no say.
    """
    return probability * (score - log(maximum(probability, _SMALLEST_FLOAT)))


def _target(number: Value, label: Value, gain: Value, on_label: Value, on_all: Value) -> Value:
    return gain * where(equal(number, label), on_label + on_all, on_all)


def _smoothed_loss(score: Value, log_sum: Value, *target: Value) -> Value:
    return where(target[1] >= 0.0, _target(*target) * (log_sum - score), 0.0)


def _loss_and_count(loss: Value, label: Value) -> tuple[Value, Value]:
    return loss, indicator(label >= 0.0)


def _smoothed_loss_grad(
    probability: Value, label_gain: Value, gains: Value, weight: Value, n: Value, *target: Value
) -> Value:
    _, label, _, on_label, on_all = target
    error = probability * (on_label * label_gain + on_all * gains) - _target(*target)
    return where(label >= 0.0, scaled_error(error, weight, n), 0.0)


def _smooths_labels(spec: LayerParameter) -> bool:
    return spec.loss_param.label_smoothing != 0


@register_variant("SoftmaxWithLoss", _smooths_labels)
class SmoothedSoftmaxWithLoss(SoftmaxWithLoss):
    """The mean of -target · log(softmax(x)), as PyTorch's `cross_entropy` has it.

    The target gives 1 - label_smoothing to the label, and shares the rest among all classes. Each
    class's part is then multiplied by its weight, if the classes have weights.
    """

    obeys = SoftmaxWithLoss.obeys | {"loss_param.label_smoothing"}

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._smoothing = self.spec.loss_param.label_smoothing
        if not 0 <= self._smoothing <= 1:
            raise DefinitionError(f"label_smoothing is {self._smoothing:g}, but must be in [0, 1].")
        if self._norm:
            raise DefinitionError("label_smoothing needs a softmax. Remove it, or normalize_type.")
        self._log_sums, self._losses = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._log_sums.reshape(self._labels.shape)
        self._losses.reshape(self._labels.shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        scores = bottoms[0].values.read().reshape(*self._sizes)
        self._set_probabilities(ops, scores)
        _, labels = self._pick(ops, scores, bottoms)
        if self._weighs_classes:
            self._weigh_labels(ops, labels)
        # Unlikely classes count here too, so a floor under the probabilities would show.
        ops.reduce(_log_sum_exp, self._probabilities.read(), scores, out=self._log_sums.overwrite())
        terms = scores, self._log_sums.read(), *self._target_terms()
        ops.reduce(_smoothed_loss, *terms, out=self._losses.overwrite())
        sums = self._sum.overwrite(), self._count.overwrite()
        ops.reduce(_loss_and_count, self._losses.read(), labels, out=sums)
        ops.map(mean, self._sum.read(), self._normalizer(), out=tops[0].values.overwrite())
        for top in tops[2:]:
            out = top.values.overwrite().reshape(*self._labels.shape)
            ops.map(identity, self._losses.read(), out=out)

    def _target_terms(self) -> tuple[Operand, ...]:
        """The arguments of `_target`."""
        gains = self._class_weights.read() if self._weighs_classes else 1
        shares = 1 - self._smoothing, self._smoothing / max(self._sizes[1], 1)
        return self._class_numbers.read(), self._labels.read(), gains, *shares

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        gains: tuple[Operand, Operand] = 1, self._sizes[1]  # The label's, and the sum of all.
        if self._weighs_classes:
            gains = self._label_weights.read(), sum(self.spec.loss_param.class_weighting)
        terms = self._probabilities.read(), *gains, weight, self._normalizer()
        ops.map(_smoothed_loss_grad, *terms, *self._target_terms(), out=out.reshape(*self._sizes))


def _surprise(probability: Value) -> Value:
    return -log(maximum(probability, _MIN_PROBABILITY))


def _infogain(probability: Value, gain: Value, number: Value, label: Value) -> tuple[Value, Value]:
    return where(label >= 0.0, gain * _surprise(probability), 0.0), indicator(equal(number, label))


def _infogain_grad(
    probability: Value, gain: Value, total_gain: Value, label: Value, weight: Value, count: Value
) -> Value:
    return where(label >= 0.0, scaled_error(probability * total_gain - gain, weight, count), 0.0)


@register
class InfogainLoss(_SoftmaxLoss):
    """The mean of -H[label] · log(softmax(x)). H is a third bottom, or is read from `source`."""

    bottom_counts = (2, 3)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if self.spec.loss_param.HasField("normalize"):
            raise DefinitionError("it does not take `normalize`. Use `normalization`.")
        self._prepare_softmax(self.spec.infogain_loss_param.axis)
        self._matrix = bottoms[2].values if len(bottoms) == 3 else self._read_matrix()
        self._rows, self._row_sums = Tensor(), Tensor()

    def _read_matrix(self) -> Tensor:
        source = self.spec.infogain_loss_param.source
        if not source:
            raise DefinitionError("it needs its matrix, as a third bottom or as a `source` file.")
        saved = read_binary_message(source, BlobProto, "a blob", WeightsError)
        with located(source):
            values = read_data(saved)
        matrix = Tensor(values.shape)
        matrix.host()[...] = values
        return matrix

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        classes = self._sizes[1]
        if self._matrix.count != classes**2:
            raise ShapeError(
                f"its matrix has shape {self._matrix.shape}, but {classes} classes need "
                f"{classes} by {classes} values."
            )
        self._rows.reshape((self._labels.count, classes))
        self._row_sums.reshape(self._labels.shape)

    def _gains(self) -> Array:
        """Each label's row of the matrix, laid out as the scores are."""
        outer, classes, inner = self._sizes
        return self._rows.read().reshape(outer, inner, classes).transpose(0, 2, 1)

    def _add_up(self, ops: Ops, picked: Array, labels: Array) -> None:
        matrix = self._matrix.read().reshape(self._sizes[1], self._sizes[1])
        ops.gather(matrix, labels.reshape(labels.size), out=self._rows.overwrite())
        inputs = self._probabilities.read(), self._gains(), self._class_numbers.read(), labels
        ops.reduce(_infogain, *inputs, out=(self._sum.overwrite(), self._count.overwrite()))

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        gains = self._gains()
        ops.reduce(identity, gains, out=self._row_sums.overwrite())
        inputs = self._probabilities.read(), gains, self._row_sums.read(), self._labels.read()
        ops.map(_infogain_grad, *inputs, weight, self._normalizer(), out=out.reshape(*self._sizes))


class _ItemLoss(Labelled, ScoreLoss):
    """The mean of a loss over items with one label each. As in Caffe, `loss_param` is not read."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._prepare(None, LossParameter())


def _surprise_grad(picked: Value, number: Value, label: Value, weight: Value, n: Value) -> Value:
    return where(equal(number, label), -mean(weight, n) / maximum(picked, _MIN_PROBABILITY), 0.0)


@register
class MultinomialLogisticLoss(_ItemLoss):
    """The mean of -log(x[label]), where x holds probabilities."""

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        picked, _ = self._pick(ops, bottoms[0].values.read().reshape(*self._sizes), bottoms)
        average(ops, _surprise, picked, count=self._sizes[0], out=tops[0].values)

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        inputs = self._picked.read(), self._class_numbers.read(), self._labels.read()
        ops.map(_surprise_grad, *inputs, weight, self._sizes[0], out=out.reshape(*self._sizes))


def _shortfall(score: Value, number: Value, label: Value) -> Value:
    """How far a score is from its side of the margin, signed as the gradient is."""
    side = where(equal(number, label), -1.0, 1.0)
    return side * maximum(1.0 + side * score, 0.0)


def _hinge_grad(shortfall: Value, weight: Value, count: Value) -> Value:
    return scaled_error(sign(shortfall), weight, count)


def _squared_hinge_grad(shortfall: Value, weight: Value, count: Value) -> Value:
    return scaled_error(2.0 * shortfall, weight, count)


@register
class HingeLoss(_ItemLoss):
    """One class against the rest: the label's score should be above 1, and the others below -1."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._squared = self.spec.hinge_loss_param.norm == HingeLossParameter.L2
        self._shortfalls = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        self._shortfalls.reshape(self._sizes)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        scores, shortfalls = bottoms[0].values.read().reshape(*self._sizes), self._shortfalls
        _, labels = self._pick(ops, scores, bottoms)
        ops.map(_shortfall, scores, self._class_numbers.read(), labels, out=shortfalls.overwrite())
        norm: Formula = square if self._squared else abs
        average(ops, norm, shortfalls.read(), count=self._sizes[0], out=tops[0].values)

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        formula = _squared_hinge_grad if self._squared else _hinge_grad
        inputs = self._shortfalls.read(), weight, self._sizes[0]
        ops.map(formula, *inputs, out=out.reshape(*self._sizes))
