"""The ops protocol on the CPU."""

from collections.abc import Sequence

from caffe_facade.backends.cpu import loops, pooling
from caffe_facade.backends.cpu.convolutions import choose_method
from caffe_facade.backends.cpu.fork_ops import ForkOps
from caffe_facade.backends.cpu.gemm import launch_gemm
from caffe_facade.backends.cpu.kernels import classification, indexing, random
from caffe_facade.backends.cpu.kernels import lrn as lrn_kernels
from caffe_facade.backends.cpu.kernels.epilogue import EpilogueWords
from caffe_facade.backends.cpu.kernels.pooling import max_pool_grad, sample_pool
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.program import PackedWeights, ProgramBuilder, Weights, Workspace
from caffe_facade.ops.formula import Formula, product
from caffe_facade.ops.geometry import Convolution, Lrn, Pooling
from caffe_facade.ops.loops import ceil_div, even_share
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

_SCATTERED_ELEMENTS = 16384
_EXPONENTIALS = 2048
_LRN_VECTORS = 64  # Of one channel at a time, so that a window of channels stays in the L1 cache.
_MAX_ROW_OWNERS = 32  # Each of them reads all the indices.


class CpuEngine:
    def __init__(self) -> None:
        self._shared, self._per_thread = Workspace(), Workspace()
        self._packed = PackedWeights()

    def record(self, resolve: Resolver) -> Ops:
        return CpuOps(resolve, ProgramBuilder(self._shared, self._per_thread, self._packed))


class CpuOps(ForkOps):
    def __init__(self, resolve: Resolver, program: ProgramBuilder) -> None:
        self._resolve, self._program = resolve, program

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        loops.launch(self._program, loops.call_of(self._resolve, Stage.of(formula, inputs, out)))

    def map_each(self, formula: Formula, rows: Sequence[Row]) -> None:
        each = [loops.call_of(self._resolve, Stage(formula, *row)) for row in rows]
        loops.launch_side_by_side(self._program, each)

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        stage = Stage.of(formula, inputs, out, sums=True, accumulate=accumulate)
        loops.launch(self._program, loops.call_of(self._resolve, stage))

    def by_channel(self, stages: Sequence[Stage]) -> None:
        loops.launch_by_channel(self._program, self._resolve, stages)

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
        # One row would leave a tile's lanes empty.
        if out.shape[0] == 1 and transpose_b and a.size and not direct:
            row, sums = a.reshape(1, a.size), out.reshape(out.size, 1)
            self.reduce(product, b, row, out=sums, accumulate=accumulate)
            return
        addresses = self._resolve(a), self._resolve(b), self._resolve(out)
        sizes = out.shape[0], out.shape[1], a.shape[0 if transpose_a else 1]
        launch_gemm(self._program, addresses, (transpose_a, transpose_b), sizes, accumulate, direct)

    def convolve(
        self, shape: Convolution, x: Array, weights: Array, epilogue: Epilogue, *, out: Array
    ) -> None:
        given = Weights(self._resolve(weights), weights.lasting)
        epilogue_words = self._epilogue_words(epilogue, shape.out_channels)
        choose_method(self._program, shape).forward(
            self._resolve(x), given, epilogue_words, self._resolve(out)
        )

    def _epilogue_words(self, epilogue: Epilogue, channels: int) -> EpilogueWords:
        gains, biases = (
            self._resolve(array) if array else self._program.constant(neutral, channels)
            for array, neutral in [(epilogue.gain, 1.0), (epilogue.bias, 0.0)]
        )
        return (
            epilogue != Epilogue(),
            gains,
            biases,
            1.0 if epilogue.slope is None else float(epilogue.slope),
        )

    def convolve_input_grad(
        self, shape: Convolution, dy: Array, weights: Array, *, out: Array
    ) -> None:
        choose_method(self._program, shape).input_grad(*self._addresses(dy, weights, out))

    def convolve_weight_grad(
        self, shape: Convolution, x: Array, dy: Array, *, out: Array, accumulate: bool
    ) -> None:
        resolve = self._resolve
        choose_method(self._program, shape).weight_grad(
            resolve(x), resolve(dy), resolve(out), accumulate
        )

    def max_pool(self, shape: Pooling, x: Array, *, out: Array, argmax: Array | None) -> None:
        address = self._resolve(argmax) if argmax else 0
        pooling.launch_max(self._program, shape, self._resolve(x), self._resolve(out), address)

    def max_pool_grad(self, shape: Pooling, dy: Array, argmax: Array, *, out: Array) -> None:
        arrays = self._addresses(dy, argmax, out)
        pooling.launch_over_planes(self._program, max_pool_grad.address, shape, *arrays)

    def average_pool(self, shape: Pooling, x: Array, *, out: Array) -> None:
        pooling.launch_average(self._program, shape, *self._addresses(x, out))

    def average_pool_grad(self, shape: Pooling, dy: Array, *, out: Array) -> None:
        pooling.launch_average_grad(self._program, shape, *self._addresses(dy, out))

    def sample_pool(
        self, shape: Pooling, x: Array, chances: Array, *, out: Array, argmax: Array
    ) -> None:
        arrays = self._addresses(x, chances, out, argmax)
        pooling.launch_over_planes(self._program, sample_pool.address, shape, *arrays)

    def lrn(self, lrn: Lrn, x: Array, *, out: Array) -> None:
        self._lrn(lrn_kernels.forward.address, lrn, x, out)

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None:
        self._lrn(lrn_kernels.backward.address, lrn, x, y, dy, out)

    def _lrn(self, kernel: int, lrn: Lrn, x: Array, *others: Array) -> None:
        images, channels, pixels = x.shape
        if x.size:
            vectors = ceil_div(pixels, LANES)
            stretch = LANES * even_share(vectors, _LRN_VECTORS)
            self._program.launch(
                kernel,
                images * ceil_div(pixels, stretch),
                *(*lrn, *self._addresses(x, *others), channels, pixels, stretch),
                scratch=(2 * min(lrn.radius, channels) + 3) * stretch,
            )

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
