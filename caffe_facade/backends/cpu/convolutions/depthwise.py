"""A convolution with a filter for each channel, as a walk over windows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import product

from caffe_facade.backends.cpu import gemm, loops
from caffe_facade.backends.cpu.convolutions.output import Output
from caffe_facade.backends.cpu.kernels import depthwise as kernels
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.program import ProgramBuilder, Words, address_of, array_at
from caffe_facade.backends.cpu.windows import Sliding, Walk, span_of
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array

_MAX_UNROLLED_TAPS = 7
_RESULTS = {1: 4, 2: 2}  # Side by side, for each stride. Their sums fill eight vectors.
_MIN_PART_PIXELS = 16  # For each tap. Fewer would not pay for a private copy of the gradient.


class Depthwise:
    def __init__(self, program: ProgramBuilder, shape: Convolution) -> None:
        self._program, self._shape = program, shape
        is_short = shape.kernel[1] <= _MAX_UNROLLED_TAPS
        self._results = _RESULTS.get(shape.stride[1], 1) if is_short else 1
        self._span = span_of(shape.groups, min(4, 8 // self._results))
        sizes = shape.in_size, shape.out_size, shape.kernel, shape.stride, shape.pad, shape.dilation
        self._axes = list(map(Sliding, *sizes))

    def forward(self, x: int, weights: Array, output: Output, is_backward: bool = False) -> None:
        walk = self._walk(self._shape.groups, is_backward)
        with self._call(x, weights, output, walk, is_backward, False) as (kernel, arguments):
            self._program.launch(kernel, walk.tasks, arguments)

    def input_grad(self, dy: int, weights: int, output: Output) -> None:
        self.forward(dy, array_at(weights), output, is_backward=True)

    def into_scratch(
        self, x: int, weights: Array, output: Output, band: int
    ) -> AbstractContextManager[tuple[int, Sequence[Words]]]:
        """A kernel and its arguments, whose tasks each put so many rows of y into their scratch."""
        walk = self._walk(self._shape.groups)
        walk.share = band
        return self._call(x, weights, output, walk, False, True)

    @contextmanager
    def _call(
        self,
        x: int,
        weights: Array,
        output: Output,
        walk: Walk,
        is_backward: bool,
        to_scratch: bool,
    ) -> Iterator[tuple[int, Sequence[Words]]]:
        channels, taps, program = self._shape.groups, self._shape.fan_in, self._program

        def pack(program: ProgramBuilder, out: int) -> None:
            gemm.launch_transpose(program, address_of(weights), (1, channels, taps), out)

        stencil, source = self._stencil(is_backward), self._source(x, channels, is_backward)
        kernel = kernels.convolve.address(
            span=self._span, stencil=stencil, finish=output.finish, to_scratch=to_scratch
        )
        with program.packed(weights, ("depthwise", channels), channels * taps, pack) as filters:
            yield kernel, (walk.fields(program), source, filters, program.table(output.words))

    def weight_grad(self, x: int, dy: int, out: int, adds: bool) -> None:
        channels, taps, program = self._shape.groups, self._shape.fan_in, self._program
        width = ceil_div(self._span.channels, LANES) * LANES
        padded = ceil_div(channels, width) * width
        walk = self._walk(padded, least_floats=_MIN_PART_PIXELS * taps * channels)
        with program.workspace(walk.tasks * taps * padded) as (start,):
            kernel = kernels.weight_grad.address(span=self._span, stencil=self._stencil())
            arguments = walk.fields(program), self._source(x, padded), dy, start, taps * padded
            program.launch(kernel, walk.tasks, arguments)
            parts = array_at(start, walk.tasks, taps, padded)[:, :, :channels]
            loops.launch_sum(program, parts, array_at(out, channels, taps).transpose(1, 0), adds)

    def _stencil(self, is_backward: bool = False) -> kernels.Stencil | None:
        if (results := self._results) == 1:
            return None
        shape, uses = self._shape, defaultdict(list)
        stride, pad, dilation = shape.stride[1], shape.pad[1], shape.dilation[1]
        for result, tap in product(range(results), range(shape.kernel[1])):
            shift = tap * dilation - pad
            if not is_backward:
                uses[result * stride + shift].append((result, tap))
            elif (result - shift) % stride == 0:
                uses[(result - shift) // stride].append((result, tap))
        columns = tuple((column, tuple(uses[column])) for column in sorted(uses))
        advance = results // stride if is_backward else results * stride
        return kernels.Stencil(results, advance, columns)

    def _source(self, start: int, tap_step: int, is_backward: bool = False) -> Words:
        width = (self._shape.out_size if is_backward else self._shape.in_size)[1]
        return start, width, self._program.constant(0, self._span.channels + LANES), tap_step

    def _walk(self, tap_step: int, is_backward: bool = False, least_floats: int = 0) -> Walk:
        shape = self._shape
        rows, columns = axes = [axis.taps(is_backward) for axis in self._axes]
        tags = [rows.numbers.times(shape.kernel[1] * tap_step), columns.numbers.times(tap_step)]
        return Walk(shape.images, shape.groups, axes, tags, least_floats)
