"""Lets any processor run the CPU's bf16 products, by emulating their two special instructions."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np

import caffe_facade as caffe
from caffe_facade.backends.cpu import ops
from caffe_facade.backends.cpu.kernels import bf16
from caffe_facade.backends.cpu.kernels.emitter import Real, builder, select
from caffe_facade.backends.cpu.kernels.primitives import HAS_BF16_DOT, LANES, LLVM_WORDS


def _words(number):
    return LLVM_WORDS([number] * LANES)


def _rounded(x):
    """As VCVTNEPS2BF16: a carry into the upper half rounds, and a NaN is made quiet."""
    emit = builder()
    is_odd = emit.and_(emit.lshr(x.words, _words(16)), _words(1))
    nearest = Real.of_words(emit.add(x.words, emit.add(is_odd, _words(0x7FFF))))
    result = select(x.equals(x), nearest, Real.of_words(emit.or_(x.words, _words(2**22))))
    return emit.trunc(emit.lshr(result.words, _words(16)), bf16.LLVM_HALVES)


def _dot_of_pairs(a, b, total):
    """As Intel's manual has VDPBF16PS: a fused multiply-add of the upper halves, then the lower."""
    for instruction, operand in (builder().and_, -(2**16)), (builder().shl, 16):
        x, y = (Real.of_words(instruction(z.words, _words(operand))) for z in (a, b))
        total = x.fma(y, total)
    return total


@contextmanager
def bf16_products():
    """By the real instructions, if the processor has them."""
    emulation = mock.patch.multiple(bf16, rounded=_rounded, dot_of_pairs=_dot_of_pairs)
    with mock.patch.object(ops, "HAS_BF16_DOT", True), nullcontext() if HAS_BF16_DOT else emulation:
        caffe.set_precision("bf16")
        yield
        caffe.set_precision("float32")


def rounded(values):
    """To eight significant bits, with ties to even."""
    fractions, exponents = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.rint(fractions * 256), exponents - 8)
