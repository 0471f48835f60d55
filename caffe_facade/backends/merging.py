"""Joins the maps and sums that follow one another, so that memory is crossed fewer times.

Every array ends as it would have, so layers need not know. Two maps over the same elements become
one formula. A sum for each channel gathers the maps and sums around it into one `Ops.by_channel`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from caffe_facade.backends.formula import Formula, Term, Value, formula_name
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import FLOAT_BYTES, Array, Operand, Ops, Resolver, Stage

_MOST_OPERANDS = 20  # Bounds a kernel's size.
_MOST_STAGES = 16


def merging(ops: Ops, resolve: Resolver) -> Ops:
    return cast(Ops, _Merger(ops, resolve))


def record_in_turn(ops: Ops, stages: Sequence[Stage]) -> None:
    for formula, inputs, outputs, sums, accumulate in stages:
        if sums:
            ops.reduce(formula, *inputs, out=outputs, accumulate=accumulate)
        else:
            ops.map(formula, *inputs, out=outputs)


@dataclass(frozen=True)
class _Composed:
    """Takes the arguments of `first`, and then those of `second` that it does not feed."""

    first: Formula
    second: Formula
    first_count: int
    feeds: tuple[int | None, ...]  # For each argument of `second`, which result of `first` it is.
    kept: tuple[int, ...]  # The results of `first` that come before those of `second`.

    @property
    def __name__(self) -> str:
        return f"{formula_name(self.first)}+{formula_name(self.second)}"

    def __call__(self, *values: Value) -> tuple[Term, ...]:
        early = _as_tuple(self.first(*values[: self.first_count]))
        rest = iter(values[self.first_count :])
        arguments = (next(rest) if n is None else _as_value(early[n]) for n in self.feeds)
        return (*(early[n] for n in self.kept), *_as_tuple(self.second(*arguments)))


def _as_tuple(results: Term | tuple[Term, ...]) -> tuple[Term, ...]:
    return results if isinstance(results, tuple) else (results,)


def _as_value(term: Term) -> Value:
    return term if isinstance(term, Value) else Value("copy", (term,))


class _Place(NamedTuple):
    """Two views with one place have the same element at the same indices."""

    address: int
    strides: Shape


class _Touch(NamedTuple):
    place: _Place
    start: int
    stop: int
    writes: bool


class _Merger:
    """Holds stages back until an op comes that cannot join them. Their arrays are broadcast."""

    def __init__(self, ops: Ops, resolve: Resolver) -> None:
        self._ops, self._resolve = ops, resolve
        self._stages: list[Stage] = []
        self._touched: set[_Touch] = set()
        self._planes: Shape | None = None  # (images, channels, pixels), once a stage sums.

    def __getattr__(self, op: str) -> Any:
        def record(*arguments: Any, **options: Any) -> Any:
            self._flush()
            return getattr(self._ops, op)(*arguments, **options)

        return record

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        self._add(Stage.of(formula, inputs, out))

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        self._add(Stage.of(formula, inputs, out, sums=True, accumulate=accumulate))

    def _add(self, given: Stage) -> None:
        for array in given.arrays:
            self._resolve(array)  # The caller sees accesses in the order that they were asked for.
        shape = np.broadcast_shapes(*(array.shape for array in given.arrays))
        stage = given.viewed(lambda array: _broadcast(array, shape))
        planes = _planes_of(stage) if stage.sums and 0 not in shape else None
        if 0 in shape or (stage.sums and not planes):
            self._flush()
            record_in_turn(self._ops, [given])
        elif not (self._stages and self._join(stage, planes)):
            self._flush()
            if planes:
                stage = cast(Stage, _refit(stage, planes))
            self._stages, self._touched, self._planes = [stage], self._touches(stage), planes

    def _join(self, stage: Stage, planes: Shape | None) -> bool:
        held, planes = self._stages, self._planes or planes
        if planes:
            first = held[-1] if self._planes else _fit_planes(held[0], planes)
            second = _fit_planes(stage, planes)
        elif second := _refit(stage, _shape(held[0])):
            first = held[0]
        else:
            first, second = _refit(held[0], _shape(stage)), stage
        if not (first and second) or len(held) == _MOST_STAGES:
            return False
        before, now = self._touched if self._planes else self._touches(first), self._touches(second)
        meetings = list(_meetings(before, now))
        if not meetings or any((a.writes or b.writes) and a.place != b.place for a, b in meetings):
            return False
        composed = self._compose(first, second)
        if not (composed or planes):
            return False
        held[-1:] = [composed] if composed else [first, second]
        self._touched, self._planes = before | now, planes
        return True

    def _compose(self, first: Stage, second: Stage) -> Stage | None:
        if first.sums or second.sums or _shape(first) != _shape(second):
            return None
        made = {self._place(array): number for number, array in enumerate(first.outputs)}
        feeds = [made.get(self._place(x)) if isinstance(x, Array) else None for x in second.inputs]
        rewritten = set(map(self._place, second.outputs))
        kept = tuple(number for place, number in made.items() if place not in rewritten)
        unfed = (x for x, feed in zip(second.inputs, feeds, strict=True) if feed is None)
        inputs = *first.inputs, *unfed
        outputs = *(first.outputs[number] for number in kept), *second.outputs
        if len(inputs) + len(outputs) > _MOST_OPERANDS:
            return None
        formula = _Composed(first.formula, second.formula, len(first.inputs), tuple(feeds), kept)
        return Stage(formula, inputs, outputs)

    def _place(self, array: Array) -> _Place:
        return _Place(self._resolve(array), array.strides)

    def _touches(self, stage: Stage) -> set[_Touch]:
        def touch(array: Array, writes: bool) -> _Touch:
            place = self._place(array)
            reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
            ends = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1
            start, stop = (place.address + FLOAT_BYTES * end for end in ends)
            return _Touch(place, start, stop, writes)

        reads = {touch(x, False) for x in stage.inputs if isinstance(x, Array)}
        return reads | {touch(y, True) for y in stage.outputs}

    def _flush(self) -> None:
        stages, self._stages = self._stages, []
        if len(stages) > 1:
            self._ops.by_channel(stages)
        else:
            record_in_turn(self._ops, stages)


def _meetings(before: set[_Touch], now: set[_Touch]) -> Iterator[tuple[_Touch, _Touch]]:
    return ((a, b) for a in before for b in now if a.start < b.stop and b.start < a.stop)


def _shape(stage: Stage) -> Shape:
    return stage.outputs[0].shape


def _broadcast(array: Array, shape: Shape) -> Array:
    own = (0 if n == 1 else step for n, step in zip(array.shape, array.strides, strict=True))
    return array.strided(shape, (*(0,) * (len(shape) - len(array.shape)), *own))


def _planes_of(stage: Stage) -> Shape | None:
    """A sum's shape as (images, channels, pixels), if it gives a result for each channel."""
    shape = _shape(stage)
    kept = [axis for axis, step in enumerate(stage.outputs[0].strides) if step]
    if len(kept) != 1:
        return None
    planes = prod(shape[: kept[0]]), shape[kept[0]], prod(shape[kept[0] + 1 :])
    return planes if _refit(stage, planes) else None


def _fit_planes(stage: Stage, planes: Shape) -> Stage | None:
    """The stage over those planes or their channels, if no two channels share an output."""
    fitted = _refit(stage, planes) or _refit(stage, (1, planes[1], 1))
    return fitted if fitted and all(array.strides[1] for array in fitted.outputs) else None


def _refit(stage: Stage, shape: Shape) -> Stage | None:
    """The same elements in the same order under another shape, if strides can express that."""
    if shape == _shape(stage):
        return stage
    if prod(shape) != prod(_shape(stage)):
        return None
    strides = {array.strides: _strides_for(array, shape) for array in stage.arrays}
    if None in strides.values():
        return None
    return stage.viewed(lambda array: array.strided(shape, cast(Shape, strides[array.strides])))


def _strides_for(array: Array, shape: Shape) -> Shape | None:
    old = [axis for axis in zip(array.shape, array.strides, strict=True) if axis[0] > 1]
    strides: list[int] = []
    left, step = 1, 0  # An evenly spaced stretch of the old axes, which the new ones use up.
    for size in reversed(shape):
        while left % size:
            extent, stride = old.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * extent, step if left > 1 else stride
        strides.append(step if size > 1 else 0)
        left, step = left // size, step * size
    return tuple(reversed(strides))
