"""Lets any processor run the CPU's bf16 products, by emulating their one special instruction."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import caffe_facade as caffe
from caffe_facade.backends.cpu import ops
from caffe_facade.backends.cpu.kernels import tiles
from caffe_facade.backends.cpu.kernels.emitter import Real, builder
from caffe_facade.backends.cpu.kernels.primitives import HAS_BF16_DOT, LANES, LLVM_WORDS


def _dot_of_pairs(a, b, total):
    """As Intel's manual has VDPBF16PS: a fused multiply-add of the upper halves, then the lower."""
    for instruction, operand in (builder().and_, -(2**16)), (builder().shl, 16):
        x, y = (Real.of_words(instruction(z.words, LLVM_WORDS([operand] * LANES))) for z in (a, b))
        total = x.fma(y, total)
    return total


@contextmanager
def bf16_products():
    """By the real instruction, if the processor has it."""
    dot = tiles.dot_of_pairs if HAS_BF16_DOT else _dot_of_pairs
    with (
        mock.patch.object(ops, "HAS_BF16_DOT", True),
        mock.patch.object(tiles, "dot_of_pairs", dot),
    ):
        caffe.set_precision("bf16")
        yield
        caffe.set_precision("float32")


def rounded(values):
    """To eight significant bits, with ties to even."""
    fractions, exponents = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.rint(fractions * 256), exponents - 8)
