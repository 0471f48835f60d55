"""The kernels of `map` and `reduce`. They walk the innermost axis in *runs*, a vector at a time."""

from collections.abc import Iterator, Sequence
from itertools import count as counting
from typing import NamedTuple

from llvmlite import ir

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    Table,
    Variable,
    as_long_as,
    builder,
    least,
    loop,
    select,
    vectors_of,
)
from caffe_facade.backends.cpu.kernels.functions import Expression
from caffe_facade.backends.cpu.kernels.primitives import F32, I32, LANES, LLVM_WORDS

RUN = 2048  # The most outputs whose sums grow at once, and the most terms summed in float32.
_AHEAD = 512  # Floats. Rows are often too short for the hardware to start prefetching.


class Form(NamedTuple):
    """What of an `ops.loops.Pattern` the code depends on."""

    expression: Expression
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    strides: tuple[tuple[int | None, ...], ...]


class Share(NamedTuple):
    """A task makes `each` consecutive outputs. A sum down columns takes only `part` terms."""

    outputs: Int
    each: Int
    terms: Int
    part: Int


class _Loop:
    """Its words are the `arguments` of an `ops.loops.Loop`."""

    def __init__(self, form: Form, words: Table) -> None:
        word = (words[index] for index in counting())
        self.form, rank = form, len(form.strides[0])
        self.arrays = [Pointer.at(next(word)) for _ in form.strides]
        self._scalars = [next(word).bits() for array in form.inputs if array is None]
        self.extents = [next(word) for _ in range(rank)]
        self.strides = [
            [next(word) if stride is None else Int.of(stride) for stride in strides]
            for strides in form.strides
        ]
        self.inner = rank - 1
        self.kept = [axis for axis in range(rank) if form.strides[form.outputs[0]][axis] != 0]
        self.summed = [axis for axis in range(rank) if axis not in self.kept]

    def along(self, starts: Sequence[Pointer], axis: int, index: Int) -> list[Pointer]:
        return [p + index * strides[axis] for p, strides in zip(starts, self.strides, strict=True)]

    def at(self, starts: Sequence[Pointer], axes: Sequence[int], flat: Int) -> list[Pointer]:
        """Each array's element at a position that counts through those axes in C order."""
        for axis in reversed(axes[1:]):
            flat, index = divmod(flat, self.extents[axis])
            starts = self.along(starts, axis, index)
        return self.along(starts, axes[0], flat) if axes else list(starts)

    def walk(
        self, starts: Sequence[Pointer], axes: Sequence[int], first: Int, stop: Int
    ) -> Iterator[list[Pointer]]:
        """`at` each position of a range, with divisions only where the last axis starts over."""
        if not axes:
            yield list(starts)
            return
        position, extent = Variable(first), self.extents[axes[-1]]
        with as_long_as(lambda: position.value < stop):
            corner = self.at(starts, axes, position.value)
            steps = least(extent - position.value % extent, stop - position.value)
            for step in loop(0, steps):
                yield self.along(corner, axes[-1], step)
            position.value += steps

    def runs(self, first: Int, stop: Int) -> Iterator[tuple[list[Pointer], Int]]:
        """The starts and the length of each run of those outputs, if the last axis is kept."""
        extent = self.extents[self.inner]
        row, start = divmod(first, extent)
        column, left = Variable(start), Variable(stop - first)
        for starts in self.walk(self.arrays, self.kept[:-1], row, stop.parts_of(extent)):
            length = least(extent - column.value, left.value)
            yield self.along(starts, self.inner, column.value), length
            column.value, left.value = Int.of(0), left.value - length

    def results(
        self, starts: Sequence[Pointer], length: Int
    ) -> Iterator[tuple[Int, Int | None, list[Real]]]:
        """For each vector of a run: its place, its count of lanes, and the formula's results."""
        last = {a: self.form.strides[a][-1] for a in self.form.inputs if a is not None}
        fixed = {a: starts[a][0].in_every_lane() for a, stride in last.items() if stride == 0}
        for i, count in vectors_of(length):
            for array, strides in enumerate(self.form.strides):
                if count is None and strides[-1] == 1 and 0 not in strides:
                    (starts[array] + i + _AHEAD).prefetch(cache=2)
            loads = fixed | {a: self.load(a, starts[a], i, count) for a in last if a not in fixed}
            scalars = iter(self._scalars)
            arguments = [next(scalars) if a is None else loads[a] for a in self.form.inputs]
            yield i, count, self.form.expression.evaluate(arguments)

    def load(self, array: int, start: Pointer, i: Int, count: Int | None) -> Real:
        if self.form.strides[array][-1] is not None:
            return (start + i).load(count)
        vector = Real.of(0).llvm
        for lane, place in enumerate(self._places(array, i, count)):
            vector = builder().insert_element(vector, start[place].llvm, I32(lane))
        return Real(vector)

    def store(self, array: int, start: Pointer, i: Int, count: Int | None, vector: Real) -> None:
        if self.form.strides[array][-1] is not None:
            (start + i).store(vector, count)
            return
        # The lane that owns a repeated place writes it last.
        for lane, place in reversed([*enumerate(self._places(array, i, count))]):
            start[place] = Real(builder().extract_element(vector.llvm, I32(lane)))

    def _places(self, array: int, i: Int, count: Int | None) -> list[Int]:
        """The lanes from `count` on repeat the last place, so that nothing needs a branch."""
        lanes = (lane if count is None else least(count - 1, lane) for lane in range(LANES))
        return [(i + lane) * self.strides[array][-1] for lane in lanes]


def _outputs_of(task: Int, share: Share) -> tuple[Int, Int]:
    return task * share.each, least(share.outputs, (task + 1) * share.each)


@Generated
def elementwise(task: Int, scratch: Pointer, share: Share, *words: Table, form: Form) -> None:
    nest = _Loop(form, *words)
    for starts, length in nest.runs(*_outputs_of(task, share)):
        for i, count, results in nest.results(starts, length):
            for array, result in zip(form.outputs, results, strict=True):
                nest.store(array, starts[array], i, count, result)


@Generated
def column_sums(
    task: Int, scratch: Pointer, share: Share, *words: Table, form: Form, adds: bool
) -> None:
    """The innermost axis is kept. The sums of each part of the terms follow those of the last."""
    nest = _Loop(form, *words)
    part, number = divmod(task, share.outputs.parts_of(share.each))
    terms = part * share.part, least(share.terms, (part + 1) * share.part)
    totals = [scratch + index * RUN for index in range(len(form.outputs))]
    for row, row_length in nest.runs(*_outputs_of(number, share)):
        for first in loop(0, row_length, RUN):
            starts, length = nest.along(row, nest.inner, first), least(row_length - first, RUN)
            for total in totals:
                total.clear(length)
            for term in nest.walk(starts, nest.summed, *terms):
                for i, _, results in nest.results(term, length):
                    for total, result in zip(totals, results, strict=True):
                        (total + i).store((total + i).load() + result)
            for i, count in vectors_of(length):
                for array, total in zip(form.outputs, totals, strict=True):
                    out, vector = starts[array] + part * share.outputs, (total + i).load()
                    vector = nest.load(array, out, i, count) + vector if adds else vector
                    nest.store(array, out, i, count, vector)


@Generated
def row_sums(
    task: Int, scratch: Pointer, share: Share, *words: Table, form: Form, adds: bool
) -> None:
    """The innermost axis is summed: each run in float32, and the runs in float64."""
    nest = _Loop(form, *words)
    extent = nest.extents[nest.inner]
    rows = select(extent > 0, share.terms // select(extent > 0, extent, Int.of(1)), Int.of(0))
    for outputs in nest.walk(nest.arrays, nest.kept, *_outputs_of(task, share)):
        totals = [Variable(Real(ir.DoubleType()(0))) for _ in form.outputs]
        for row in nest.walk(outputs, nest.summed[:-1], Int.of(0), rows):
            for first in loop(0, extent, RUN):
                starts = nest.along(row, nest.inner, first)
                run = _sums_of_run(nest, starts, least(extent - first, RUN))
                for total, term in zip(totals, run, strict=True):
                    total.value += _widened(term)
        for array, total in zip(form.outputs, totals, strict=True):
            result = total.value + _widened(outputs[array][0]) if adds else total.value
            outputs[array][0] = Real(builder().fptrunc(result.llvm, F32))


def _sums_of_run(nest: _Loop, starts: Sequence[Pointer], length: Int) -> list[Real]:
    """Three parts take turns, so that no addition waits for the one before it."""
    parts = [[Variable(Real.of(0)) for _ in range(3)] for _ in nest.form.outputs]
    for _, count, results in nest.results(starts, length):
        for (x, y, z), result in zip(parts, results, strict=True):
            x.value, y.value, z.value = y.value, z.value, x.value + result.first_lanes(count)
    return [_sum_of_lanes(x.value + y.value + z.value) for x, y, z in parts]


def _sum_of_lanes(vector: Real) -> Real:
    for half in (LANES >> shift for shift in range(1, LANES.bit_length())):
        others = LLVM_WORDS([lane ^ half for lane in range(LANES)])
        vector += Real(builder().shuffle_vector(vector.llvm, vector.llvm, others))
    return Real(builder().extract_element(vector.llvm, I32(0)))


def _widened(single: Real) -> Real:
    return Real(builder().fpext(single.llvm, ir.DoubleType()))
