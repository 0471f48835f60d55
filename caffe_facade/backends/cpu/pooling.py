"""Describes the windows of a channels-last pooling to its kernels, and cuts LRN into tasks."""

from dataclasses import astuple

import numpy as np

from caffe_facade.backends.cpu.kernels import lrn as lrn_kernels
from caffe_facade.backends.cpu.kernels import windows as kernels
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.memory import whole_lines
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.backends.cpu.windows import Sliding, Walk, span_of
from caffe_facade.ops.geometry import Lrn, Pooling
from caffe_facade.ops.loops import ceil_div

_LRN_FLOATS = 2048  # Of a task, so that its copies stay in the L1 cache.


class Pool:
    def __init__(self, program: ProgramBuilder, shape: Pooling, channels: int) -> None:
        self._program, self._span = program, span_of(channels)
        self._sizes, sizes = (shape.planes // channels, channels), astuple(shape)
        self._axes = Sliding(*sizes[1::2]), Sliding(*sizes[2::2])

    def maxima(self, x: int, y: int, argmax: int = 0) -> None:
        kernel = kernels.max_pool.address(span=self._span, keeps_argmax=argmax != 0)
        self._launch(kernel, False, x, y, argmax)

    def maxima_grad(self, dy: int, argmax: int, dx: int) -> None:
        self._launch(kernels.max_pool_grad.address(span=self._span), True, dy, argmax, dx)

    def averages(self, source: int, out: int, is_backward: bool) -> None:
        lengths = (
            np.minimum(
                axis.kernel, axis.size + 2 * axis.pad - np.arange(axis.out_size) * axis.stride
            )
            for axis in self._axes
        )
        kernel = kernels.average_pool.address(span=self._span, is_backward=is_backward)
        self._launch(kernel, is_backward, source, out, self._program.table(np.outer(*lengths)))

    def _launch(self, kernel: int, is_backward: bool, *arguments: int) -> None:
        """A tap's tags add up to its place in the source."""
        rows, columns = axes = [axis.taps(is_backward) for axis in self._axes]
        tags = rows.sources.times(columns.source_size), columns.sources
        walk = Walk(*self._sizes, axes, tags)
        self._program.launch(kernel, walk.tasks, walk.fields(self._program), arguments)


def launch_lrn(program: ProgramBuilder, lrn: Lrn, pixels: int, channels: int, *arrays: int) -> None:
    """`arrays` are x and y, and for the gradient also dy and dx."""
    kernel = lrn_kernels.backward if arrays[2:] else lrn_kernels.forward
    radius, share = min(lrn.radius, channels), ceil_div(_LRN_FLOATS, channels)
    pitch = LANES * (ceil_div(channels, LANES) + ceil_div(radius, LANES))
    program.launch(
        kernel.address(is_usual=lrn.beta == 0.75),
        ceil_div(pixels, share),
        (radius, *map(float, lrn[1:]), pixels, channels, share, pitch, arrays),
        scratch=whole_lines((3 * share + 4) * pitch),
    )
