"""Connectionist temporal classification: the loss of a label that is not aligned with the steps.

A path takes one symbol at each step, and spells what is left when repeats are merged and blanks
removed. An item's loss is -log of the total probability of the paths that spell its label.

Such a path moves through *states*: the label's symbols, with a blank before, between and after
them. At each step it stays, moves on by one, or skips a blank between two different symbols.
All of this runs on the net's device, with probabilities held as logarithms.
"""

from math import prod
from typing import ClassVar

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.forks.log_sums import LOG_ZERO, LogSums, log_add
from caffe_facade.layer_types.losses import ScoreLoss, mean
from caffe_facade.layer_types.ramp import EXACT_INDICES, Ramp
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, equal, exp, identity, indicator, maximum, where, zero
from caffe_facade.ops.protocol import Array, Operand, Ops
from caffe_facade.util import glog

_BAD_SYMBOL = (
    "label {index} is out of range: there are {count} symbols, from 0 to {last}. Pad short labels "
    "with the blank."
)
_PAD = 2  # Unreachable states at both ends, so that every state has two neighbours on each side.
_MAX_STEPS = 100_000  # Each is recorded, which takes time and memory.


def check_sequences(bottoms: Blobs, batch_axis: int, blank: int) -> tuple[int, int, int]:
    """The three sizes of the scores. Any labels must have a row for each item."""
    shape = bottoms[0].shape
    if len(shape) < 3 or prod(shape[3:]) != 1 or not shape[1 - batch_axis]:
        axes = "steps, items" if batch_axis else "items, steps"
        raise ShapeError(
            f"its scores must be ({axes}, symbols), with at least one step, but are {shape}."
        )
    if not 0 <= blank < shape[2]:
        raise ShapeError(f"its blank is {blank}, but scores of shape {shape} have no such symbol.")
    for labels in bottoms[1:]:
        if labels.shape[:1] != (shape[batch_axis],):
            raise ShapeError(
                f"scores of shape {shape} need labels of shape ({shape[batch_axis]}, length), but "
                f"they have {labels.shape}."
            )
    return shape[0], shape[1], shape[2]


def _counts(label: Value, blank: Value) -> Value:
    return where(equal(label, blank), 0.0, 1.0)


def _counts_before(label: Value, place: Value, own_place: Value, blank: Value) -> Value:
    return indicator(place < own_place) * _counts(label, blank)


def _offset_from_blank(label: Value, rank: Value, state: Value, blank: Value) -> Value:
    return where(equal(state, 2.0 * rank + 1.0), label - blank, 0.0)


def _row(item: Value, symbol: Value, symbols: Value) -> Value:
    return item * symbols + symbol


def _log_chance(score: Value, log_sum: Value) -> Value:
    return maximum(score - log_sum, LOG_ZERO)


def _only_at(state: Value, length: Value) -> Value:
    """Certainty of the blank that follows so many symbols."""
    return where(equal(state, 2.0 * length), 0.0, LOG_ZERO)


def _advance(
    emission: Value, same: Value, near: Value, far: Value, symbol: Value, far_symbol: Value
) -> Value:
    skipping = where(equal(symbol, far_symbol), LOG_ZERO, far)
    return maximum(emission + log_add(same, near, skipping), LOG_ZERO)


def _at_the_end(last: Value, before: Value, state: Value, length: Value) -> Value:
    return where(equal(state, 2.0 * length), log_add(last, before), 0.0)


def _has_no_path(likelihood: Value) -> Value:
    return likelihood < LOG_ZERO / 2


def _loss_and_count(likelihood: Value) -> tuple[Value, Value]:
    has_no_path = _has_no_path(likelihood)
    return where(has_no_path, 0.0, -likelihood), where(has_no_path, 0.0, 1.0)


def _occupancy(alpha: Value, beta: Value, emission: Value, likelihood: Value) -> Value:
    """The share of the label's probability whose paths are in a state at a step."""
    return exp(alpha + beta - emission - likelihood)


def _score_grad(
    score: Value, log_sum: Value, share: Value, likelihood: Value, weight: Value
) -> Value:
    return where(_has_no_path(likelihood), 0.0, weight * (exp(score - log_sum) - share))


class _Ctc(ScoreLoss):
    """The bottoms are scores before softmax, (steps, items, symbols), and labels, (items, length).

    The loss is a mean over the items, but as in the forks the gradient is that of their sum. An
    item whose label needs more steps than there are has no loss and no gradient.
    """

    blank_field: ClassVar[str]

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.ctc_loss_param
        self._blank = getattr(options, self.blank_field)
        for field in "blank_label", "blank_index":
            if options.HasField(field) and getattr(options, field) != self._blank:
                raise DefinitionError(f"it takes its blank from {self.blank_field}, not {field}.")
        self._ramp, self._log_sums = Ramp(), LogSums()
        self._labels, self._ranks, self._lengths = Tensor(), Tensor(), Tensor()
        self._symbols, self._rows = Tensor(), Tensor()  # Of each state.
        self._by_symbol, self._by_state, self._emissions = Tensor(), Tensor(), Tensor()
        self._symbol_shares, self._state_shares = Tensor(), Tensor()
        # Entry t sums the paths through the steps before t, or else through those from t on.
        self._alphas, self._betas = Tensor(), Tensor()
        self._likelihoods, self._sum, self._count = Tensor(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        steps, items, symbols = self._sizes = check_sequences(bottoms, 1, self._blank)
        options, length = self.spec.ctc_loss_param, prod(bottoms[1].shape[1:])
        for field, size in ("time_step", steps), ("alphabet_size", symbols):
            if (stated := getattr(options, field)) not in (0, size):
                raise ShapeError(f"{field} is {stated}, but scores of {self._sizes} need {size}.")
        if items * symbols > EXACT_INDICES or steps > _MAX_STEPS:
            raise ShapeError(
                f"its scores are {self._sizes}, and it takes {_MAX_STEPS} steps of "
                f"{EXACT_INDICES} scores each. Use a smaller batch, with iter_size."
            )
        self._scores, states = bottoms[0].values, 2 * length + 1
        self._states = states
        self._ramp.reshape(items, symbols, states)
        for tensors, shape in (
            ([self._labels, self._ranks], (items, length, 1)),
            ([self._lengths, self._likelihoods], (items, 1)),
            ([self._symbols], (items, states + 2 * _PAD)),
            ([self._rows], (items, states)),
            ([self._by_symbol, self._symbol_shares], (items * symbols, steps)),
            ([self._by_state, self._state_shares], (items * states, steps)),
            ([self._emissions], (steps, items, states)),
            ([self._alphas, self._betas], (steps + 1, items, states + 2 * _PAD)),
        ):
            for tensor in tensors:
                tensor.reshape(shape)
        self._log_sums.reshape(steps, items)
        tops[0].reshape()

    def _shifted(self, padded: Array, shift: int = 0) -> Array:
        """For each state, the entry of the one so many places after it."""
        states = slice(_PAD + shift, _PAD + shift + self._states)
        return padded[(*[slice(None)] * (len(padded.shape) - 1), states)]

    def _steps_first(self, rows: Array, per_item: int) -> Array:
        """`gather` and `scatter_add` move rows, so their tables have the steps last."""
        steps, items, _ = self._sizes
        return rows.reshape(items, per_item, steps).transpose(2, 0, 1)

    def _lay_out_states(self, ops: Ops, given: Array) -> None:
        """Blanks may stand anywhere in a label, so a symbol's rank among the others places it."""
        (_, items, symbols), length, blank = self._sizes, self._labels.shape[1], self._blank
        ops.check_indices(given, symbols, self.faults.site(self.spec.name, _BAD_SYMBOL))
        whole = self._labels.overwrite().reshape(given.size, 1)
        ops.gather(
            self._ramp.along(symbols).reshape(symbols, 1), given, out=whole
        )  # This truncates.
        labels, places = self._labels.read(), self._ramp.along(length)
        ops.reduce(_counts, labels[:, :, 0], blank, out=self._lengths.overwrite())
        others, ranks = labels.transpose(0, 2, 1), self._ranks.overwrite()
        ops.reduce(_counts_before, others, places, places[:, None], blank, out=ranks)
        ops.map(identity, blank, out=self._symbols.overwrite())
        own = self._shifted(self._symbols.modify())
        placed = labels, self._ranks.read(), self._ramp.along(self._states), blank
        ops.reduce(_offset_from_blank, *placed, out=own[:, None], accumulate=True)
        ops.map(_row, self._ramp.along(items)[:, None], own, symbols, out=self._rows.overwrite())

    def _find_emissions(self, ops: Ops) -> None:
        """The probability of each state's symbol at each step."""
        scores = self._scores.read().reshape(*self._sizes)
        ops.map(
            identity, scores, out=self._steps_first(self._by_symbol.overwrite(), self._sizes[2])
        )
        ops.gather(self._by_symbol.read(), self._rows.read(), out=self._by_state.overwrite())
        picked = self._steps_first(self._by_state.read(), self._states)
        log_sums = self._log_sums.record(ops, scores)
        ops.map(_log_chance, picked, log_sums, out=self._emissions.overwrite())

    def _sum_paths(self, ops: Ops, sums: Tensor, direction: int) -> None:
        """Forward in time from the first blank if `direction` is 1, or back from the last if -1."""
        ops.map(identity, LOG_ZERO, out=sums.overwrite())
        table, emissions = sums.modify()[::direction], self._emissions.read()[::direction]
        passed = 0.0 if direction == 1 else self._lengths.read()
        ops.map(_only_at, self._ramp.along(self._states), passed, out=self._shifted(table[0]))
        symbols = [self._shifted(self._symbols.read(), -direction * far) for far in (0, 2)]
        for t in range(self._sizes[0]):
            sources = [self._shifted(table[t], -direction * far) for far in (0, 1, 2)]
            ops.map(_advance, emissions[t], *sources, *symbols, out=self._shifted(table[t + 1]))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._lay_out_states(ops, bottoms[1].values.read())
        self._find_emissions(ops)
        self._sum_paths(ops, self._alphas, 1)
        ends = [self._shifted(self._alphas.read()[-1], shift) for shift in (0, -1)]
        states, lengths = self._ramp.along(self._states), self._lengths.read()
        ops.reduce(_at_the_end, *ends, states, lengths, out=self._likelihoods.overwrite())
        sums = self._sum.overwrite(), self._count.overwrite()
        ops.reduce(_loss_and_count, self._likelihoods.read(), out=sums)
        ops.map(mean, self._sum.read(), self._divisor(), out=tops[0].values.overwrite())

    def _divisor(self) -> Operand:
        return self._sizes[1]

    def _score_grad(self, ops: Ops, weight: Operand, *, out: Array) -> None:
        self._sum_paths(ops, self._betas, -1)
        alphas, betas = (
            self._shifted(self._alphas.read()[1:]),
            self._shifted(self._betas.read()[:-1]),
        )
        likelihoods = self._likelihoods.read()
        by_state = self._steps_first(self._state_shares.overwrite(), self._states)
        ops.map(_occupancy, alphas, betas, self._emissions.read(), likelihoods, out=by_state)
        ops.map(zero, out=self._symbol_shares.overwrite())
        ops.scatter_add(
            self._state_shares.read(), self._rows.read(), out=self._symbol_shares.modify()
        )
        shares = self._steps_first(self._symbol_shares.read(), self._sizes[2])
        scores, dx = (array.reshape(*self._sizes) for array in (self._scores.read(), out))
        ops.map(_score_grad, scores, self._log_sums.read(), shares, likelihoods, weight, out=dx)


@register
class CtcLoss(_Ctc):
    """That of warpctc-caffe and crnn.caffe. Its mean is over all the items."""

    blank_field = "blank_label"


@register
class WarpCTCLoss(_Ctc):
    """That of caffe_ocr. Its mean is over the items that have a path."""

    blank_field = "blank_index"

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        if self.training and set(self.spec.loss_weight) - {0, 1}:
            glog.warning(
                f"As in caffe_ocr, the gradient of layer {self.spec.name!r} ignores its "
                "loss_weight. That of a CtcLoss does not."
            )

    def _divisor(self) -> Operand:
        return self._count.read()

    def _score_grad(self, ops: Ops, weight: Operand, *, out: Array) -> None:
        super()._score_grad(ops, 1.0, out=out)
