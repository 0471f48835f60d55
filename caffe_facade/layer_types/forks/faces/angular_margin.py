"""Inner products that lower the score of each item's own class, by multiplying its angle.

With θ the angle between an item x and its class's weights w, that score is
(|x| |w| ψ(θ) + λ x·w) / (1 + λ). ψ is cos(m θ), continued so that it keeps falling up to θ = π.
λ shrinks with each forward pass, which brings the margin in gradually.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, LayerMark, require_range
from caffe_facade.layer_types.inner_product import InnerProduct
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import (
    Term,
    Value,
    as_value,
    equal,
    identity,
    maximum,
    sqrt,
    square,
    where,
)
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import InnerProductParameter

BAD_CLASS = "label {index} is out of range: num_output is {count}, so labels run from 0 to {last}."
_TINY = 1e-9  # Keeps the cosine and the gradients finite for a vector of zeros.


def _anneal(
    passes: Value, base: Value, gamma: Value, power: Value, least: Value
) -> tuple[Value, Value]:
    """The count of passes with this one, and λ."""
    return passes + 1.0, maximum(base * (1.0 + gamma * (passes + 1.0)) ** -power, least)


def _psi(cos: Value, m: int) -> tuple[Value, Term]:
    """ψ = (-1)^k cos(m θ) - 2 k, where k = floor(m θ / π), and its derivative by cos θ."""
    values: list[Term] = [1.0, cos]  # cos(n θ) for each n, by Chebyshev's recurrence.
    slopes: list[Term] = [0.0, 1.0]
    for _ in range(m - 1):
        slopes.append(2.0 * (values[-1] + cos * slopes[-1]) - slopes[-2])
        values.append(2.0 * cos * values[-1] - values[-2])
    sign, drop = as_value(1.0), as_value(0.0)
    for k in range(1, m):
        is_past = cos < math.cos(k * math.pi / m)
        sign, drop = where(is_past, (-1.0) ** k, sign), where(is_past, 2.0 * k, drop)
    return sign * values[-1] - drop, sign * slopes[-1]


@dataclass(frozen=True)
class _Margin:
    """What the margin adds to the score x·w, and the factors (a, b, c) of that term's gradients.

    They are a w + b x by x, and a x + c w by w.
    """

    m: int
    rescales_gradient: bool

    def __call__(self, dot: Value, xx: Value, ww: Value, lambda_: Value) -> tuple[Value, ...]:
        x_length, w_length = sqrt(xx), sqrt(ww)
        cos = dot / (x_length * w_length + _TINY)
        psi, a = _psi(cos, self.m)
        b = (psi - a * cos) * w_length / (x_length + _TINY)
        c = (psi - a * cos) * x_length / (w_length + _TINY)
        if self.rescales_gradient:
            length = sqrt(a * a + b * b) + _TINY
            a, b = a / length, b / length
        share = 1.0 / (1.0 + lambda_)
        return share * (x_length * w_length * psi - dot), share * (a - 1.0), share * b, share * c


def _add_at_label(score: Value, number: Value, label: Value, term: Value) -> Value:
    return where(equal(number, label), score + term, score)


def _combination(dy: Value, a: Value, u: Value, b: Value, v: Value) -> Value:
    return dy * (a * u + b * v)


def _add_combination(start: Value, *terms: Value) -> Value:
    return start + _combination(*terms)


class _AngularMargin(InnerProduct):
    """The bottoms are features and labels. The tops are the scores and, if it is named, λ."""

    bottom_counts = (2, 2)
    top_counts = (1, 2)
    options_field: ClassVar[str]
    is_sphereface: ClassVar[bool]

    def _read_options(self) -> InnerProductParameter:
        options = getattr(self.spec, self.options_field)
        return InnerProductParameter(
            num_output=options.num_output,
            axis=options.axis,
            weight_filler=options.weight_filler,
            bias_term=False,
            normalize=self.is_sphereface,
        )

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = getattr(self.spec, self.options_field)
        self._schedule = options.base, options.gamma, options.power, options.lambda_min
        for name in "base", "gamma", "lambda_min":
            if not 0 <= (value := getattr(options, name)) < math.inf:
                raise DefinitionError(f"{name} is {value:g}, but must be finite and at least 0.")
        require_range("iteration", [options.iteration], 0)
        super().setup(bottoms, tops)
        self._margin = _Margin(options.type + 1, self.is_sphereface)
        self._passes, self._lambda = Tensor((1,)), Tensor((1,))
        self._passes.host()[...] = options.iteration
        self._class_numbers = Tensor((options.num_output,))
        self._class_numbers.host()[...] = np.arange(options.num_output)
        # These have a row for each item.
        self._labels, self._dots, self._own_grads = Tensor(), Tensor(), Tensor()
        self._squares, self._terms = [Tensor(), Tensor()], [Tensor() for _ in range(4)]
        self._own_weights, self._weight_terms = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        items = self._x_shape[0]
        if bottoms[1].count != items:
            raise ShapeError(
                f"its {items} items need a label each, but {self.spec.bottom[1]!r} has shape "
                f"{bottoms[1].shape}."
            )
        for tensor in self._labels, self._dots, self._own_grads, *self._squares, *self._terms:
            tensor.reshape((items, 1))
        for tensor in self._own_weights, self._weight_terms:
            tensor.reshape(self._x_shape)
        for top in tops[1:]:
            top.reshape(1)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        passes = self._passes.modify()
        ops.map(_anneal, passes, *self._schedule, out=[passes, self._lambda.overwrite()])
        for top in tops[1:]:
            ops.map(identity, self._lambda.read(), out=top.values.overwrite())
        super().forward(ops, bottoms, tops)
        if self._margin.m == 1:
            return
        self._pick(ops, tops[0].values.read(), bottoms, self._dots)
        labels = self._labels.read()
        ops.gather(self._weights(), labels, out=self._own_weights.overwrite())
        x = bottoms[0].values.read().reshape(*self._x_shape)
        for rows, squares in zip((x, self._own_weights.read()), self._squares, strict=True):
            ops.reduce(square, rows, out=squares.overwrite())
        inputs = (tensor.read() for tensor in (self._dots, *self._squares, self._lambda))
        ops.map(self._margin, *inputs, out=[term.overwrite() for term in self._terms])
        y = tops[0].values.modify().reshape(*self._y_shape)
        ops.map(_add_at_label, y, self._class_numbers.read(), labels, self._terms[0].read(), out=y)

    def _pick(self, ops: Ops, scores: Array, bottoms: Blobs, out: Tensor) -> None:
        """Each item's value for its own class."""
        picked, labels = (t.overwrite().reshape(*t.shape, 1) for t in (out, self._labels))
        scores, fault = (
            scores.reshape(*self._y_shape, 1),
            self.faults.site(self.spec.name, BAD_CLASS),
        )
        ops.gather_labels(scores, bottoms[1].values.read(), None, fault, out=picked, classes=labels)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 1, "labels")
        super().backward(ops, tops, propagate_down, bottoms)
        if self._margin.m == 1:
            return
        self._pick(ops, tops[0].grads.read(), bottoms, self._own_grads)
        x, w = bottoms[0].values.read().reshape(*self._x_shape), self._own_weights.read()
        dy, a, b, c = (tensor.read() for tensor in (self._own_grads, *self._terms[1:]))
        if self.needs_param_grad[0] and not self.is_sphereface:
            ops.map(_combination, dy, a, x, c, w, out=self._weight_terms.overwrite())
            dw = self.blobs[0].grads.modify().reshape(*self._weight_shape)
            ops.scatter_add(self._weight_terms.read(), self._labels.read(), out=dw)
        if propagate_down[0]:
            dx = bottoms[0].grads.modify().reshape(*self._x_shape)
            ops.map(_add_combination, dx, dy, a, w, b, x, out=dx)

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0

    @property
    def needs_every_batch(self) -> bool:
        return bool(getattr(self.spec, self.options_field).gamma)  # λ then depends on the count.

    @property
    def has_state(self) -> bool:
        return True

    def save_state(self, saved_state: LayerMark) -> None:
        saved_state.batches = int(self._passes.peek().item())

    def load_state(self, saved_state: LayerMark) -> None:
        self._passes.host()[...] = min(saved_state.batches, 2**31)  # No run counts further.


@register
class LargeMarginInnerProduct(_AngularMargin):
    """L-Softmax's. Both of its gradients are the true ones."""

    options_field, is_sphereface = "largemargin_inner_product_param", False


@register
class MarginInnerProduct(_AngularMargin):
    """SphereFace's, whose weights are scaled to rows of length 1 in each forward pass.

    Its published results depend on two gradients that are not the true ones. The weights' ignores
    the margin. That of |x| ψ by x has its two factors scaled, so that their squares sum to 1.
    """

    options_field, is_sphereface = "margin_inner_product_param", True
    row_eps = 1e-30  # The fork adds nothing, and so turns a row of zeros into NaN.
