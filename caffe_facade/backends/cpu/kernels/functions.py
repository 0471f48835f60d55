"""Evaluates formulas in vector lanes.

exp, log and their relatives are right to within three units in the last place. Each takes a power
of two out of its argument, and sums a Taylor series of the small remainder.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffe_facade.backends.cpu.kernels.emitter import Real, builder, select
from caffe_facade.backends.cpu.kernels.primitives import LANES, LLVM_VECTOR, LLVM_WORDS
from caffe_facade.ops.formula import Formula, Term, Value, as_tuple

_LN2_HEAD = 355 / 512  # So short that its product with an exponent is exact.
_LN2_TAIL = math.log(2) - _LN2_HEAD
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # Adding this leaves no room for a fraction.
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


class Expression(NamedTuple):
    """A formula as plain data, whose `repr` can name a cached kernel.

    Its values are numbered: first the arguments, and then the result of each step. A step is an
    operation and the numbers of its operands, or a constant's `repr` alone.
    """

    steps: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, formula: Formula, argument_count: int) -> "Expression":
        numbers = {Value("argument"): number for number in range(argument_count)}
        steps: list[tuple[str, tuple[int, ...]]] = []

        def number_of(term: Term) -> int:
            if not isinstance(term, Value):
                steps.append((repr(float(term)), ()))
                return argument_count + len(steps) - 1
            if term not in numbers:
                steps.append((term.operation, tuple(map(number_of, term.operands))))
                numbers[term] = argument_count + len(steps) - 1
            return numbers[term]

        results = tuple(map(number_of, as_tuple(formula(*numbers))))
        return cls(tuple(steps), results)

    def evaluate(self, arguments: Sequence[Real]) -> list[Real]:
        values = list(arguments)
        for operation, places in self.steps:
            operands = [values[place] for place in places]
            values.append(
                _OPERATIONS[operation](*operands) if places else Real.of(float(operation))
            )
        return [values[place] for place in self.results]


def _polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """The constant term comes first."""
    total = Real.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _words(number: int) -> Any:
    return LLVM_WORDS([number] * LANES)


def _at_most(x: Real, limit: float) -> Real:
    """NaN stays."""
    return select(x > limit, Real.of(limit), x)


def _nearest_whole(x: Real) -> Real:
    return x + _ROUNDER - _ROUNDER


def _two_to_the(n: Real) -> Real:
    biased = n + (_ROUNDER + _EXPONENT_BIAS)
    return Real.of_words(builder().shl(biased.words, _words(_MANTISSA_BITS)))


def _split_exponential(x: Real) -> tuple[Real, Real]:
    """n and excess, such that exp(x) = 2**n * (1 + excess)."""
    n = _nearest_whole(x * (1 / math.log(2)))
    rest = n.fma(-_LN2_TAIL, n.fma(-_LN2_HEAD, x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 8)])
    return n, (rest * rest).fma(series, rest)


def _exp(x: Real) -> Real:
    n, excess = _split_exponential(select(x < -110, Real.of(-110), _at_most(x, 90)))
    half = _nearest_whole(n * 0.5)  # 2**n itself may be out of range when the result is not.
    return (excess + 1) * _two_to_the(half) * _two_to_the(n - half)


def _tanh(x: Real) -> Real:
    n, excess = _split_exponential(_at_most(x.apply("fabs"), 10) * 2)
    power = _two_to_the(n)
    growth = power.fma(excess, power - 1)  # exp(2|x|) - 1, accurate also near zero.
    return (growth / (growth + 2)).apply("copysign", x)


def _log(x: Real) -> Real:
    """x = 2**n * m, with m from √½ to √2, and log(m) = 2 * atanh((m - 1) / (m + 1))."""
    emit, bits = builder(), x.words
    exponent = emit.ashr(emit.sub(bits, _words(_ROOT_HALF_BITS)), _words(_MANTISSA_BITS))
    m = Real.of_words(emit.sub(bits, emit.shl(exponent, _words(_MANTISSA_BITS))))
    n = Real(emit.sitofp(exponent, LLVM_VECTOR))
    ratio = (m - 1) / (m + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / k for k in range(1, 11, 2)])
    y = n.fma(_LN2_HEAD, n.fma(_LN2_TAIL, series))
    y = select(x < math.inf, y, x)  # Infinity and NaN stay as they are.
    return select(x < 0, Real.of(math.nan), select(x.equals(0), Real.of(-math.inf), y))


def _log1p(x: Real) -> Real:
    """The factor makes up for what rounding 1 + x has lost."""
    rounded = x + 1
    y = _log(rounded) * (x / (rounded - 1))
    return select(rounded.equals(1) | x.equals(math.inf), x, y)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": lambda a, b: a.equals(b),
    "and": operator.and_,
    "or": operator.or_,
    "where": select,
    "abs": lambda x: x.apply("fabs"),
    "sqrt": lambda x: x.apply("sqrt"),
    "power": lambda a, b: a.apply("pow", b),
    "stored_integer": lambda x: Real(builder().sitofp(x.words, LLVM_VECTOR)),
    "exp": _exp,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
}
