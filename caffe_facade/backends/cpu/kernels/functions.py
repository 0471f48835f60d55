"""exp, log and their relatives in vector lanes, to within three units in the last place.

Each takes a power of two out of its argument, and sums a Taylor series of the small remainder.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_facade.backends.cpu.kernels.primitives import LANES, LLVM_VECTOR, VECTOR, primitive
from caffe_facade.backends.cpu.kernels.vectors import LLVM_WORDS, emit_function

_LN2_HEAD = 355 / 512  # So short that its product with an exponent is exact.
_LN2_TAIL = math.log(2) - _LN2_HEAD
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # Adding this leaves no room for a fraction.
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


@dataclass
class _Lanes:
    """A vector whose arithmetic writes LLVM."""

    builder: Any
    value: Any

    def like(self, value: Any) -> _Lanes:
        return _Lanes(self.builder, value)

    def operand(self, other: _Lanes | float) -> Any:
        if isinstance(other, _Lanes):
            return other.value
        return LLVM_VECTOR([float(np.float32(other))] * LANES)

    def __add__(self, other: _Lanes | float) -> _Lanes:
        return self.like(self.builder.fadd(self.value, self.operand(other)))

    def __sub__(self, other: _Lanes | float) -> _Lanes:
        return self.like(self.builder.fsub(self.value, self.operand(other)))

    def __mul__(self, other: _Lanes | float) -> _Lanes:
        return self.like(self.builder.fmul(self.value, self.operand(other)))

    def __truediv__(self, other: _Lanes | float) -> _Lanes:
        return self.like(self.builder.fdiv(self.value, self.operand(other)))

    def call(self, function: str, *others: _Lanes | float) -> _Lanes:
        operands = map(self.operand, others)
        return self.like(emit_function(self.builder, function, self.value, *operands))

    def unless(self, x: _Lanes, relation: str, limit: float, other: _Lanes | float) -> _Lanes:
        """`other` where x is in that relation to the limit, which NaN never is."""
        holds = self.builder.fcmp_ordered(relation, x.value, self.operand(limit))
        return self.like(self.builder.select(holds, self.operand(other), self.value))

    def polynomial(self, coefficients: Sequence[float]) -> _Lanes:
        """The constant term comes first."""
        total = self.like(self.operand(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = total.call("fmuladd", self, coefficient)
        return total


def _words(number: int) -> Any:
    return LLVM_WORDS([number] * LANES)


def _nearest_whole(x: _Lanes) -> _Lanes:
    return x + _ROUNDER - _ROUNDER


def _two_to_the(n: _Lanes) -> _Lanes:
    biased = n.builder.bitcast((n + (_ROUNDER + _EXPONENT_BIAS)).value, LLVM_WORDS)
    return n.like(n.builder.bitcast(n.builder.shl(biased, _words(_MANTISSA_BITS)), LLVM_VECTOR))


def _split_exponential(x: _Lanes) -> tuple[_Lanes, _Lanes]:
    """n and excess, such that exp(x) = 2**n * (1 + excess)."""
    n = _nearest_whole(x * (1 / math.log(2)))
    rest = n.call("fmuladd", -_LN2_TAIL, n.call("fmuladd", -_LN2_HEAD, x))
    series = rest.polynomial([1 / math.factorial(k) for k in range(2, 8)])
    return n, (rest * rest).call("fmuladd", series, rest)


def _exp(x: _Lanes) -> _Lanes:
    n, excess = _split_exponential(x.unless(x, ">", 90, 90).unless(x, "<", -110, -110))
    half = _nearest_whole(n * 0.5)  # 2**n itself may be out of range when the result is not.
    return (excess + 1) * _two_to_the(half) * _two_to_the(n - half)


def _tanh(x: _Lanes) -> _Lanes:
    size = x.call("fabs")
    n, excess = _split_exponential(size.unless(size, ">", 10, 10) * 2)
    power = _two_to_the(n)
    growth = power.call("fmuladd", excess, power - 1)  # exp(2|x|) - 1, accurate also near zero.
    return (growth / (growth + 2)).call("copysign", x)


def _log(x: _Lanes) -> _Lanes:
    """x = 2**n * m, with m from √½ to √2, and log(m) = 2 * atanh((m - 1) / (m + 1))."""
    builder = x.builder
    bits = builder.bitcast(x.value, LLVM_WORDS)
    exponent = builder.ashr(builder.sub(bits, _words(_ROOT_HALF_BITS)), _words(_MANTISSA_BITS))
    mantissa = builder.sub(bits, builder.shl(exponent, _words(_MANTISSA_BITS)))
    n = x.like(builder.sitofp(exponent, LLVM_VECTOR))
    m = x.like(builder.bitcast(mantissa, LLVM_VECTOR))
    ratio = (m - 1) / (m + 1)
    series = ratio * (ratio * ratio).polynomial([2 / k for k in range(1, 11, 2)])
    y = n.call("fmuladd", _LN2_HEAD, n.call("fmuladd", _LN2_TAIL, series))
    y = x.unless(x, "<", math.inf, y)  # Infinity and NaN stay as they are.
    return y.unless(x, "==", 0, -math.inf).unless(x, "<", 0, math.nan)


def _log1p(x: _Lanes) -> _Lanes:
    """The factor makes up for what rounding 1 + x has lost."""
    rounded = x + 1
    y = _log(rounded) * (x / (rounded - 1))
    return y.unless(rounded, "==", 1, x).unless(x, "==", math.inf, x)


def _in_lanes(function: Callable[[_Lanes], _Lanes]) -> Callable[..., Any]:
    return primitive(VECTOR(VECTOR))(lambda builder, x: function(_Lanes(builder, x)).value)


exp, tanh, log, log1p = map(_in_lanes, (_exp, _tanh, _log, _log1p))
