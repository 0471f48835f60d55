"""Layers that combine elements: across bottoms, or along axes."""

from collections.abc import Sequence
from itertools import chain
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, canonical_axis
from caffe_facade.layer_types.composition import OPERANDS_AT_ONCE, fold
from caffe_facade.layer_types.registry import register
from caffe_facade.layer_types.saved_tensor import SavedTensor
from caffe_facade.ops.formula import (
    Formula,
    Term,
    Value,
    equal,
    identity,
    product,
    sign,
    square,
    total,
    where,
)
from caffe_facade.ops.protocol import Operand, Ops
from caffe_facade.proto.caffe_pb2 import EltwiseParameter, ReductionParameter
from caffe_facade.util import glog


def _weighted_sum(*pairs: Value) -> Value:
    return total(*map(product, pairs[::2], pairs[1::2]))


def _multiples(x: Value, *weights: Value) -> tuple[Value, ...]:
    return tuple(weight * x for weight in weights)


def _product_of_all(first: Value, *others: Value) -> Term:
    return prod(others, start=first)


def _product_grad(x: Value, y: Value, dy: Value) -> Value:
    return y / x * dy


def _challenge(best: Value, winner: Value, x: Value, number: Value) -> tuple[Value, Value]:
    wins = x > best
    return where(wins, x, best), where(wins, number, winner)


def _winner_grad(dy: Value, winner: Value, number: Value) -> Value:
    return where(equal(winner, number), dy, 0.0)


@register
class Eltwise(Layer):
    """The weighted sum, the product or the maximum of bottoms of one shape.

    As in FlowNet's fork, a lone bottom is multiplied by its `coeff`.
    """

    reshape_only_sizes = True
    is_elementwise = True
    bottom_counts = (1, None)
    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.eltwise_param
        if len(options.coeff) not in (0, len(bottoms)):
            raise DefinitionError(
                f"it gives coeff {len(options.coeff)} times, but has {len(bottoms)} bottom blobs."
            )
        if options.coeff and options.operation == options.PROD:
            raise DefinitionError("it gives coeff, but a product takes none.")
        is_sum = options.operation == options.SUM
        if len(bottoms) == 1 and not (is_sum and options.coeff):
            raise DefinitionError(
                "it has 1 bottom blob, but needs at least 2, unless it is a SUM with a coeff."
            )
        # Caffe clears the top before it sums, and models have been trained that way.
        self.loses_first = is_sum and tops[0] is bottoms[0] and len(bottoms) > 1
        if self.loses_first:
            glog.warning(
                f"Layer {self.spec.name!r} sums in place, so as in BVLC Caffe its first bottom "
                "does not count. Rename its top if it should."
            )
        self._weights = list(options.coeff) or [1.0] * len(bottoms)
        self._first = SavedTensor(bottoms[0].values, copies=bottoms[0] is tops[0])
        self._winners = Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].shape
        for name, bottom in zip(self.spec.bottom, bottoms, strict=True):
            if bottom.shape != shape:
                raise ShapeError(
                    f"its bottoms must have one shape, but {self.spec.bottom[0]!r} has {shape} "
                    f"and {name!r} has {bottom.shape}."
                )
        self._winners.reshape(shape)
        tops[0].reshape(*shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        xs, y = [bottom.values.read() for bottom in bottoms], tops[0].values
        if self._options.operation == EltwiseParameter.SUM:
            terms = list(zip(self._weights, xs, strict=True))[self.loses_first :]
            pairs: list[Operand] = list(chain(*terms))
            fold(ops, _weighted_sum, pairs, y, resume=[1.0])
        elif self._options.operation == EltwiseParameter.PROD:
            if self.runs_backward:
                self._first.save(ops)
            ops.map(product, xs[0], xs[1], out=y.overwrite())
            if xs[2:]:
                fold(ops, _product_of_all, [y.read(), *xs[2:]], y)
        else:
            # As in Caffe, a tie goes to the second bottom, and never to a later one.
            out = y.overwrite(), self._winners.overwrite()
            ops.map(_challenge, xs[1], 1, xs[0], 0, out=out)
            for number, x in enumerate(xs[2:], 2):
                ops.map(_challenge, y.read(), self._winners.read(), x, number, out=out)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        # The first bottom goes last, because in place its diff is also the top's.
        numbers = [number for number in reversed(range(len(bottoms))) if propagate_down[number]]
        dy = tops[0].grads.read()
        if self._options.operation == EltwiseParameter.SUM:
            for start in range(0, len(numbers), OPERANDS_AT_ONCE):
                group = numbers[start : start + OPERANDS_AT_ONCE]
                out = [bottoms[number].grads.overwrite() for number in group]
                ops.map(_multiples, dy, *(self._weights[number] for number in group), out=out)
            return
        xs = [self._first.read(), *(bottom.values.read() for bottom in bottoms[1:])]
        for number in numbers:
            dx = bottoms[number].grads
            if self._options.operation == EltwiseParameter.MAX:
                ops.map(_winner_grad, dy, self._winners.read(), number, out=dx.overwrite())
            elif self._options.stable_prod_grad:
                fold(ops, _product_of_all, [dy, *xs[:number], *xs[number + 1 :]], dx)
            else:
                ops.map(_product_grad, xs[number], tops[0].values.read(), dy, out=dx.overwrite())


def _sum_grad(x: Value, dy: Value, factor: Value) -> Value:
    return dy * factor


def _absolute_sum_grad(x: Value, dy: Value, factor: Value) -> Value:
    return dy * factor * sign(x)


def _square_sum_grad(x: Value, dy: Value, factor: Value) -> Value:
    return dy * factor * 2.0 * x


_TERMS_AND_GRADIENTS: dict[int, tuple[Formula, Formula]] = {
    ReductionParameter.SUM: (identity, _sum_grad),
    ReductionParameter.MEAN: (identity, _sum_grad),
    ReductionParameter.ASUM: (abs, _absolute_sum_grad),
    ReductionParameter.SUMSQ: (square, _square_sum_grad),
}


@register
class Reduction(Layer):
    """`coeff` times the mean, or the sum of x, |x| or x², over the axes from `axis` on."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.reduction_param, bottoms[0].shape
        axis = canonical_axis(options.axis, shape)
        self._sizes = _, terms = prod(shape[:axis]), prod(shape[axis:])
        self._factor = options.coeff / (max(terms, 1) if options.operation == options.MEAN else 1)
        self._term, self._gradient = _TERMS_AND_GRADIENTS[options.operation]
        tops[0].reshape(*shape[:axis])

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = bottoms[0].values.read().reshape(*self._sizes), tops[0].values
        ops.reduce(self._term, x, out=y.overwrite().reshape(y.count, 1))
        if self._factor != 1:
            ops.map(product, y.read(), self._factor, out=y.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            x = bottoms[0].values.read().reshape(*self._sizes)
            dy = tops[0].grads.read().reshape(tops[0].count, 1)
            dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
            ops.map(self._gradient, x, dy, self._factor, out=dx)
