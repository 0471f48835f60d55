"""What a kernel does with each vector of sums while that is still in a register."""

from collections.abc import Callable
from typing import NamedTuple

from caffe_facade.backends.cpu.kernels.bf16 import narrow_if
from caffe_facade.backends.cpu.kernels.emitter import Count, Int, Pointer, Real, Table, table_of
from caffe_facade.backends.cpu.kernels.functions import Expression
from caffe_facade.ops.array import DType
from caffe_facade.ops.formula import identity, total

# What an operand has a value for. The sums are a matrix, with a row for each pixel.
NUMBER, ALL, COLUMN, ELEMENT, _NARROW_ELEMENT = range(5)
_WORDS = 2  # For each operand and then each output: its address or bits, and its step a row.


class Finish(NamedTuple):
    """Stores expression(sums * gain + bias, *others). Its operands are those of these three."""

    expression: Expression
    others: tuple[int, ...] = ()
    has_gain: bool = False
    has_bias: bool = False
    is_narrow: bool = False  # Whether the outputs are bf16.

    @property
    def kinds(self) -> tuple[int, ...]:
        return (COLUMN,) * (self.has_gain + self.has_bias) + self.others

    def origin(self, words: Table) -> "Place":
        count = len(self.kinds) + len(self.expression.results)
        starts, steps = ([words[_WORDS * n + word] for n in range(count)] for word in range(_WORDS))
        return Place(self, starts, steps)


class Place(NamedTuple):
    """Where a `Finish` has each of its arrays for one row and column."""

    finish: Finish
    words: list[Int]  # Addresses, or a number's bits.
    steps: list[Int]

    def moved(self, rows: Int | int, columns: Int | int) -> "Place":
        words = []
        for kind, word, step in zip(self._kinds, self.words, self.steps, strict=True):
            elements = {NUMBER: 0, ALL: 0, COLUMN: columns}.get(kind, step * rows + columns)
            dtype = DType.BFLOAT16 if kind == _NARROW_ELEMENT else DType.FLOAT32
            words.append(word + elements * dtype.size)
        return self._replace(words=words)

    def storer(self, count: Count) -> Callable[[Int | int, Real], None]:
        """It finishes sums for so many rows further down. What all rows share is loaded once."""
        finish, inputs = self.finish, len(self.finish.kinds)
        kinds = list(enumerate(finish.kinds))
        shared = {n: self.operand(n, count) for n, kind in kinds if kind != ELEMENT}

        def store(rows: Int | int, sums: Real) -> None:
            here = self.moved(rows, 0)
            operands = [shared[n] if n in shared else here.operand(n, count) for n, _ in kinds]
            if finish.has_gain:
                gain = operands.pop(0)
                sums = sums.fma(gain, operands.pop(0)) if finish.has_bias else sums * gain
            elif finish.has_bias:
                sums += operands.pop(0)
            results = finish.expression.evaluate([sums, *operands])
            for address, result in zip(here.words[inputs:], results, strict=True):
                narrow_if(finish.is_narrow, Pointer.at(address)).store(result, count)

        return store

    def prefetch(self) -> None:
        for kind, word in zip(self._kinds, self.words, strict=True):
            if kind == ELEMENT:
                Pointer.at(word).prefetch(cache=2)

    def operand(self, number: int, count: Count) -> Real:
        kind, word = self.finish.kinds[number], self.words[number]
        if kind == NUMBER:
            return word.bits()
        return Pointer.at(word)[0].in_every_lane() if kind == ALL else Pointer.at(word).load(count)

    @property
    def _kinds(self) -> tuple[int, ...]:
        output = _NARROW_ELEMENT if self.finish.is_narrow else ELEMENT
        return self.finish.kinds + (output,) * len(self.finish.expression.results)


STORE = Finish(Expression.of(identity, 1))
ADD = Finish(Expression.of(total, 2), (ELEMENT,))


def matrix_words(start: Pointer, row_step: Int | int) -> Table:
    """They serve both `STORE` and `ADD`."""
    return table_of(start, row_step, start, row_step)
