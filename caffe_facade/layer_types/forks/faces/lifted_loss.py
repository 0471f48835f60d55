"""The lifted structured loss, which learns an embedding from all the pairs in a batch."""

from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.forks.log_sums import LOG_ZERO, LogSums, log_add
from caffe_facade.layer_types.losses import ScoreLoss, mean
from caffe_facade.layer_types.ramp import Ramp
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import (
    Value,
    equal,
    exp,
    indicator,
    maximum,
    sigmoid,
    sqrt,
    square,
    where,
)
from caffe_facade.ops.protocol import Array, Ops


def _squared_gap(a: Value, b: Value) -> Value:
    return square(a - b)


def _distance_and_nearness(
    squared: Value, label: Value, other_label: Value, margin: Value
) -> tuple[Value, Value]:
    return sqrt(squared), where(equal(label, other_label), LOG_ZERO, margin - sqrt(squared))


def _is_pair(label: Value, other_label: Value, item: Value, other_item: Value) -> Value:
    return equal(label, other_label) & (abs(item - other_item) > 0.0)


def _hinge(distance: Value, crowding: Value, other_crowding: Value, *pair: Value) -> Value:
    return where(_is_pair(*pair), maximum(distance + log_add(crowding, other_crowding), 0.0), 0.0)


def _loss_and_count(hinge: Value, *pair: Value) -> tuple[Value, Value]:
    return square(hinge) / 2.0, indicator(_is_pair(*pair))


def _crowding_grad(hinge: Value, crowding: Value, other_crowding: Value) -> Value:
    return hinge * sigmoid(crowding - other_crowding)


def _pull(
    distance: Value, hinge: Value, nearness: Value, weight: Value, pairs: Value, *ends: Value
) -> Value:
    """The multiple of two items' difference that is the first one's gradient through it."""
    crowding, other_crowding, grad, other_grad = ends
    push = grad * exp(nearness - crowding) + other_grad * exp(nearness - other_crowding)
    return where(distance > 0.0, 2.0 * mean(weight, pairs) * (hinge - push) / distance, 0.0)


def _pulled(pull: Value, a: Value, b: Value) -> Value:
    return pull * (a - b)


def _both_ends(column: Array) -> tuple[Array, Array]:
    """A value of each item, for the rows and for the columns of a matrix of pairs."""
    return column.reshape(column.size, 1), column.reshape(1, column.size)


@register
class LiftedStructSimilaritySoftmaxLoss(ScoreLoss):
    """The mean of max(J, 0)² / 2 over the pairs of items with one label.

    An item's nearness to one with another label is `margin` less their distance, and its crowding
    is the log of the sum of exp(nearness). J is a pair's distance plus the `log_add` of its two
    crowdings. The matrices hold each pair twice, which leaves the mean as it is.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._distances, self._nearness, self._hinges, self._pulls = (Tensor() for _ in range(4))
        self._crowding, self._crowding_grads = LogSums(), Tensor()
        self._ramp, self._sum, self._pairs = Ramp(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, items = bottoms[0].shape, bottoms[1].count
        if shape[:1] != (items,):
            raise ShapeError(
                f"it needs a label for each item, but its bottoms have shapes {shape} and "
                f"{bottoms[1].shape}."
            )
        self._features, self._x_shape = bottoms[0].values, (items, 1, prod(shape[1:]))
        for tensor in self._distances, self._nearness, self._hinges, self._pulls:
            tensor.reshape((items, items))
        self._crowding.reshape(items)
        self._crowding_grads.reshape((items, 1))
        self._ramp.reshape(items)
        tops[0].reshape()

    def _features_of_both_ends(self) -> tuple[Array, Array]:
        x = self._features.read().reshape(*self._x_shape)
        return x, x.transpose(1, 0, 2)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        labels, distances = _both_ends(bottoms[1].values.read()), self._distances.overwrite()
        margin = self.spec.lifted_struct_sim_softmax_loss_param.margin
        # A matrix product would be quicker, but loses the distance between close items.
        ops.reduce(_squared_gap, *self._features_of_both_ends(), out=distances[:, :, None])
        outputs = distances, self._nearness.overwrite()
        ops.map(_distance_and_nearness, distances, *labels, margin, out=outputs)
        crowding = _both_ends(self._crowding.record(ops, self._nearness.read()))
        pair = *labels, *_both_ends(self._ramp.along(bottoms[1].count))
        ops.map(_hinge, self._distances.read(), *crowding, *pair, out=self._hinges.overwrite())
        sums = self._sum.overwrite(), self._pairs.overwrite()
        ops.reduce(_loss_and_count, self._hinges.read(), *pair, out=sums)
        ops.map(mean, self._sum.read(), self._pairs.read(), out=tops[0].values.overwrite())

    def _score_grad(self, ops: Ops, weight: Array, *, out: Array) -> None:
        hinges, crowding = self._hinges.read(), _both_ends(self._crowding.read())
        ops.reduce(_crowding_grad, hinges, *crowding, out=self._crowding_grads.overwrite())
        matrices = self._distances.read(), hinges, self._nearness.read()
        ends = *crowding, *_both_ends(self._crowding_grads.read())
        ops.map(_pull, *matrices, weight, self._pairs.read(), *ends, out=self._pulls.overwrite())
        pulls = self._pulls.read()[:, :, None]
        ops.reduce(_pulled, pulls, *self._features_of_both_ends(), out=out.reshape(*self._x_shape))
