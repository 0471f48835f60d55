"""The ops protocol on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from math import prod
from typing import Any

from caffe_facade.backends.cpu import CPU, loops
from caffe_facade.backends.cpu.convolutions import Method, choose_method
from caffe_facade.backends.cpu.convolutions.direct import Direct
from caffe_facade.backends.cpu.convolutions.output import Output
from caffe_facade.backends.cpu.convolutions.separable import launch_separable
from caffe_facade.backends.cpu.fork_ops import ForkOps
from caffe_facade.backends.cpu.gemm import THIN, launch_gemm, launch_transpose
from caffe_facade.backends.cpu.kernels import classification, indexing, random, resampling
from caffe_facade.backends.cpu.kernels.primitives import HAS_BF16_DOT, LANES
from caffe_facade.backends.cpu.pooling import Pool, launch_lrn
from caffe_facade.backends.cpu.program import PackedWeights, ProgramBuilder, Workspace
from caffe_facade.ops.array import Access, ChannelsLast, DType, Layout
from caffe_facade.ops.formula import Formula, identity, product
from caffe_facade.ops.geometry import Convolution, Lrn, Pooling, Shape
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import (
    Array,
    Epilogue,
    FaultSite,
    Operand,
    Ops,
    Program,
    Resolver,
    Row,
    Stage,
)
from caffe_facade.util import glog

_SCATTERED_ELEMENTS = 16384
_EXPONENTIALS = 2048
_MAX_KEPT_DEPTH = 2**16  # To pack weights, each thread needs room for a panel of their depth.
_MAX_ROW_OWNERS = 32  # Each of them reads all the indices.


class CpuEngine:
    def __init__(self) -> None:
        self._shared, self._per_thread = Workspace(), Workspace()
        self._packed = PackedWeights()

    def record(self, resolve: Resolver) -> Ops:
        if CPU.wants_bf16 and not HAS_BF16_DOT:
            glog.warn_once("cpu bf16", "This CPU has no AVX512-BF16, so it computes in float32.")
        program = ProgramBuilder(self._shared, self._per_thread, self._packed)
        return CpuOps(resolve, program, CPU.wants_bf16 and HAS_BF16_DOT)


class CpuOps(ForkOps):
    def __init__(self, resolve: Resolver, program: ProgramBuilder, is_bf16: bool) -> None:
        self._resolve, self._program, self._is_bf16 = resolve, program, is_bf16

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        loops.launch(self._program, Stage.of(formula, inputs, out).viewed(self._placed))

    def map_each(self, formula: Formula, rows: Sequence[Row]) -> None:
        stages = [Stage(formula, *row).viewed(self._placed) for row in rows]
        loops.launch_side_by_side(self._program, stages)

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        stage = Stage.of(formula, inputs, out, sums=True, accumulate=accumulate)
        loops.launch(self._program, stage.viewed(self._placed))

    def by_channel(self, stages: Sequence[Stage]) -> None:
        loops.launch_by_channel(self._program, [stage.viewed(self._placed) for stage in stages])

    def convert(self, copies: Sequence[Stage]) -> None:
        for copy in copies:
            source, target = copy.arrays
            self._reorder(source.shape, self._resolve(source), self._resolve(target), target.layout)

    def gemm(
        self,
        a: Array,
        b: Array,
        *,
        out: Array,
        transpose_a: bool = False,
        transpose_b: bool = False,
        accumulate: bool = False,
        direct: bool = False,
    ) -> None:
        is_bf16 = self._uses_bf16(direct)
        if is_bf16 and not (transpose_a or accumulate) and _is_worth_keeping(a, b, out):
            self._product_with_kept_weights(a, b, out, transpose_b)
            return
        # One row would leave a tile's lanes empty.
        if out.shape[0] == 1 and transpose_b and a.size and not direct:
            row, sums = a.reshape(1, a.size), out.reshape(out.size, 1)
            self.reduce(product, b, row, out=sums, accumulate=accumulate)
            return
        a, b = (
            x.transpose(1, 0) if flag else x for x, flag in [(a, transpose_a), (b, transpose_b)]
        )
        a, b, out = map(self._placed, (a, b, out))
        launch_gemm(self._program, a, b, out, accumulate, direct=direct, is_bf16=is_bf16)

    def _product_with_kept_weights(self, a: Array, b: Array, out: Array, transpose_b: bool) -> None:
        """Memory limits a thin product. As a 1x1 convolution, it keeps its weights in bf16."""
        (rows, depth), columns = a.shape, out.shape[1]
        shape = Convolution(rows, depth, columns, 1, (1,), (1,), (1,), (0,), (1,))
        method = Direct(self._program, shape, is_bf16=True)
        output = Output.plain(self._resolve(out), columns)
        method.forward(self._resolve(a), self._placed(b), output, not transpose_b)

    def convolve(
        self, shape: Convolution, x: Array, weights: Array, epilogue: Epilogue, *, out: Array
    ) -> None:
        if not shape.images:
            return
        x_sizes, _, y_sizes = shape.operand_sizes
        with self._channels_last([(x, x_sizes)], [(out, y_sizes)]) as (source, target):
            y = ChannelsLast(*y_sizes, DType.FLOAT32).array(target, Access.WRITE)
            output = Output.of(self._placed_epilogue(epilogue), Stage(identity, [], [y]))
            self._method(shape, is_forward=True).forward(source, self._placed(weights), output)

    def convolve_and_map(
        self,
        shape: Convolution,
        x: Array,
        weights: Array,
        epilogue: Epilogue,
        formula: Formula,
        *inputs: Operand,
        out: Sequence[Array],
    ) -> None:
        """`engine.fuse_convolutions.absorb_maps` makes this op, and says what it does."""
        rest = Stage(formula, inputs, out).viewed(self._placed)
        output = Output.of(self._placed_epilogue(epilogue), rest)
        self._method(shape, is_forward=True).forward(
            self._resolve(x), self._placed(weights), output
        )

    def convolve_separable(
        self, x: Array, depthwise: Sequence[Any], pointwise: Sequence[Any], *, out: Sequence[Array]
    ) -> None:
        """`engine.fuse_convolutions.join_separable` makes this op, and says what it does."""
        shape: Convolution = depthwise[0]
        between = ChannelsLast(*shape.operand_sizes[2], DType.FLOAT32).array(0, Access.WRITE)
        parts = []
        for half, outputs in (depthwise, [between]), (pointwise, list(map(self._placed, out))):
            shape, weights, epilogue, formula, *inputs = half
            rest = Stage(formula, inputs, []).viewed(self._placed)._replace(outputs=outputs)
            parts.append(
                (shape, self._placed(weights), Output.of(self._placed_epilogue(epilogue), rest))
            )
        shapes, filters, ends = zip(*parts, strict=True)
        is_bf16 = self._uses_bf16(shapes[1].direct)
        launch_separable(self._program, self._resolve(x), shapes, filters, ends, is_bf16)

    def convolve_input_grad(
        self, shape: Convolution, dy: Array, weights: Array, *, out: Array
    ) -> None:
        if not shape.images:
            return
        x_sizes, _, y_sizes = shape.operand_sizes
        with self._channels_last([(dy, y_sizes)], [(out, x_sizes)]) as (grads, dx):
            output = Output.plain(dx, shape.in_channels)
            self._method(shape).input_grad(grads, self._resolve(weights), output)

    def convolve_input_grad_and_map(
        self,
        shape: Convolution,
        dy: Array,
        weights: Array,
        formula: Formula,
        *inputs: Operand,
        out: Sequence[Array],
    ) -> None:
        output = Output.of(Epilogue(), Stage(formula, inputs, out).viewed(self._placed))
        self._method(shape).input_grad(self._resolve(dy), self._resolve(weights), output)

    def convolve_weight_grad(
        self, shape: Convolution, x: Array, dy: Array, *, out: Array, accumulate: bool
    ) -> None:
        x_sizes, _, y_sizes = shape.operand_sizes
        if shape.images:
            with self._channels_last([(x, x_sizes), (dy, y_sizes)], []) as (source, grads):
                self._method(shape).weight_grad(source, grads, self._resolve(out), accumulate)
        elif not accumulate:
            loops.launch_clear(self._program, self._placed(out))

    def _method(self, shape: Convolution, is_forward: bool = False) -> Method:
        return choose_method(self._program, shape, self._uses_bf16(shape.direct), is_forward)

    def _uses_bf16(self, direct: bool) -> bool:
        """A layer that asks for direct sums stays float32."""
        return self._is_bf16 and not direct

    def max_pool(self, shape: Pooling, x: Array, *, out: Array, argmax: Array | None) -> None:
        if shape.planes:
            with self._pooling(shape, [x], [out, argmax] if argmax else [out]) as (pool, addresses):
                pool.maxima(*addresses)

    def max_pool_grad(self, shape: Pooling, dy: Array, argmax: Array, *, out: Array) -> None:
        if shape.planes:
            with self._pooling(shape, [dy, argmax], [out]) as (pool, addresses):
                pool.maxima_grad(*addresses)

    def average_pool(self, shape: Pooling, x: Array, *, out: Array) -> None:
        if shape.planes:
            with self._pooling(shape, [x], [out]) as (pool, (source, y)):
                pool.averages(source, y, is_backward=False)

    def average_pool_grad(self, shape: Pooling, dy: Array, *, out: Array) -> None:
        if shape.planes:
            with self._pooling(shape, [dy], [out]) as (pool, (grads, dx)):
                pool.averages(grads, dx, is_backward=True)

    @contextmanager
    def _pooling(
        self, shape: Pooling, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[tuple[Pool, list[int]]]:
        """In Caffe's order, all planes count as the channels of one image."""
        first = inputs[0]
        planes = first.shape[:2] if first.layout is Layout.CHANNELS_LAST else (1, shape.planes)
        sized = (
            [(a, (*planes, a.size // shape.planes)) for a in some] for some in (inputs, outputs)
        )
        with self._channels_last(*sized) as addresses:
            yield Pool(self._program, shape, planes[1]), addresses

    def sample_pool(
        self, shape: Pooling, x: Array, chances: Array, *, out: Array, argmax: Array
    ) -> None:
        share = ceil_div(_SCATTERED_ELEMENTS, shape.height * shape.width)
        self._program.launch(
            resampling.sample_pool.address,
            ceil_div(shape.planes, share),
            (self._addresses(x, chances, out, argmax), self._program.table(astuple(shape)), share),
        )

    def lrn(self, lrn: Lrn, x: Array, *, out: Array) -> None:
        self._lrn(lrn, [x], out)

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None:
        self._lrn(lrn, [x, y, dy], out)

    def _lrn(self, lrn: Lrn, inputs: Sequence[Array], out: Array) -> None:
        images, channels, pixels = sizes = out.shape
        if out.size:
            with self._channels_last([(x, sizes) for x in inputs], [(out, sizes)]) as addresses:
                launch_lrn(self._program, lrn, images * pixels, channels, *addresses)

    def softmax(self, x: Array, *, out: Array) -> None:
        outer, classes, inner = x.shape
        if x.size:
            share = ceil_div(_EXPONENTIALS, classes)
            self._program.launch(
                classification.softmax.address,
                ceil_div(outer * inner, share),
                *(*self._addresses(x, out), outer * inner, share, classes, inner),
                scratch=classes,
            )

    def gather_labels(
        self,
        x: Array,
        labels: Array,
        ignore: int | None,
        fault: FaultSite,
        *,
        out: Array,
        classes: Array,
    ) -> None:
        self._program.launch(
            classification.gather_labels.address,
            1,
            *(*self._addresses(x, labels, out, classes), *x.shape),
            *(ignore is not None, ignore or 0, self._resolve(fault.status), fault.code),
        )

    def check_indices(self, indices: Array, count: int, fault: FaultSite) -> None:
        site = self._resolve(fault.status), fault.code
        arguments = self._resolve(indices), indices.size, count, *site
        self._program.launch(indexing.check_indices.address, 1, *arguments)

    def gather(self, table: Array, indices: Array, *, out: Array) -> None:
        share = ceil_div(_SCATTERED_ELEMENTS, max(1, table.shape[1]))
        self._program.launch(
            indexing.gather.address,
            ceil_div(indices.size, share) if out.size else 0,
            *(*self._addresses(table, indices, out), *table.shape, indices.size, share),
        )

    def scatter_add(self, terms: Array, indices: Array, *, out: Array) -> None:
        tasks = min(_MAX_ROW_OWNERS, ceil_div(terms.size, _SCATTERED_ELEMENTS))
        arguments = *self._addresses(terms, indices, out), *out.shape, indices.size, tasks
        self._program.launch(indexing.scatter_add.address, tasks, *arguments)

    def top_k(self, x: Array, *, out: Array, argmax: Array) -> None:
        (outer, length, inner), k = x.shape, out.shape[1]
        share = ceil_div(_SCATTERED_ELEMENTS, length * k)
        self._program.launch(
            indexing.top_k.address,
            ceil_div(outer * inner, share),
            *(*self._addresses(x, out, argmax), outer * inner, share, length, inner, k),
        )

    def uniform(self, state: Array, *, out: Array) -> None:
        self._program.launch(
            random.uniform.address,
            ceil_div(out.size, random.TASK_NUMBERS),
            *(*self._addresses(state, out), out.size),
            scratch=random.TASK_NUMBERS,
        )
        self._program.launch(random.advance.address, 1, self._resolve(state))

    def finish(self) -> Program:
        return self._program.finish()

    def _addresses(self, *arrays: Array) -> list[int]:
        return [self._resolve(array) for array in arrays]

    def _placed(self, array: Array) -> Array:
        """As `program.array_at` would give it."""
        return array.moved(self._resolve(array), 0)

    def _placed_epilogue(self, epilogue: Epilogue) -> Epilogue:
        bias, gain, slope = epilogue
        return Epilogue(bias and self._placed(bias), gain and self._placed(gain), slope)

    @contextmanager
    def _channels_last(
        self, inputs: Sequence[tuple[Array, Shape]], outputs: Sequence[tuple[Array, Shape]]
    ) -> Iterator[list[int]]:
        """The addresses of arrays of those (images, channels, pixels), or else of copies.

        The layout pass seldom leaves these ops an array in Caffe's order.
        """
        operands = [*inputs, *outputs]
        counts = [
            prod(sizes) * (a.layout is Layout.CAFFE and 1 not in sizes[1:]) for a, sizes in operands
        ]
        with self._program.workspace(*counts) as copies:
            given = self._addresses(*(array for array, _ in operands))
            copied = [n for n, count in enumerate(counts) if count]
            for n in (n for n in copied if n < len(inputs)):
                self._reorder(operands[n][1], given[n], copies[n], Layout.CHANNELS_LAST)
            yield [copies[n] if n in copied else address for n, address in enumerate(given)]
            for n in (n for n in copied if n >= len(inputs)):
                self._reorder(operands[n][1], copies[n], given[n], Layout.CAFFE)

    def _reorder(self, sizes: Shape, source: int, out: int, layout: Layout) -> None:
        images, channels, pixels = sizes
        matrix = (pixels, channels) if layout is Layout.CAFFE else (channels, pixels)
        launch_transpose(self._program, source, (images, *matrix), out)


def _is_worth_keeping(a: Array, b: Array, out: Array) -> bool:
    """Whether a copy of b in bf16 would shorten a product. Its columns are padded to vectors."""
    rows, columns = out.shape
    is_thin = 0 < rows < THIN and 0 < a.size <= rows * _MAX_KEPT_DEPTH
    return b.lasting is not None and is_thin and columns > LANES // 2
