"""Sums of numbers that are held as logarithms, because they could underflow."""

from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.ops.formula import Value, exp, log, maximum, total
from caffe_facade.ops.protocol import Array, Ops

LOG_ZERO = -1e30  # Stands for minus infinity, of which a difference would be NaN.


def log_add(first: Value, *others: Value) -> Value:
    """log(exp(a) + exp(b) + ...)."""
    peak = first
    for other in others:
        peak = maximum(peak, other)
    return peak + log(total(*(exp(term - peak) for term in (first, *others))))


def _below_peak(x: Value, peak: Value) -> Value:
    return exp(x - peak)


def _above_peak(terms: Value, peak: Value) -> Value:
    return peak + log(terms)


class LogSums:
    """`log_add` along the last axis of an array. The result keeps that axis, with one element."""

    def __init__(self) -> None:
        self._peaks, self._places, self._sums = Tensor(), Tensor(), Tensor()

    def reshape(self, *leading_axes: int) -> None:
        for tensor in self._peaks, self._places, self._sums:
            tensor.reshape((*leading_axes, 1))

    def record(self, ops: Ops, x: Array) -> Array:
        rows = prod(x.shape[:-1])
        if not rows:
            return self.read()
        peaks, places = (t.overwrite().reshape(rows, 1, 1) for t in (self._peaks, self._places))
        ops.top_k(x.reshape(rows, x.shape[-1], 1), out=peaks, argmax=places)
        ops.reduce(_below_peak, x, self._peaks.read(), out=self._sums.overwrite())
        ops.map(_above_peak, self._sums.read(), self._peaks.read(), out=self._sums.overwrite())
        return self.read()

    def read(self) -> Array:
        return self._sums.read()
