"""The ops protocol on a GPU."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import partial

from caffe_facade.backends.cuda import convolution, cudnn_convolution, loops
from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.cublas import Matrix
from caffe_facade.backends.cuda.fork_ops import ForkOps
from caffe_facade.backends.cuda.passes import NO_EPILOGUE, EpilogueArguments, Operands, Pass, Task
from caffe_facade.backends.cuda.program import (
    WARP_THREADS,
    Argument,
    Libraries,
    ProgramBuilder,
    Resources,
)
from caffe_facade.ops.formula import Formula, zero
from caffe_facade.ops.geometry import Convolution, Lrn, Pooling
from caffe_facade.ops.loops import ceil_div, plan_loop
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

LRN_WORKSPACE_FLOATS = 2**24
_ROW_OWNING_THREADS = 2**16  # Each of them reads all the indices.


class CudaEngine:
    def __init__(self, context: Context) -> None:
        self._resources = Resources(Libraries(context))

    def record(self, resolve: Resolver) -> Ops:
        return CudaOps(resolve, ProgramBuilder(self._resources))


class CudaOps(ForkOps):
    def __init__(self, resolve: Resolver, program: ProgramBuilder) -> None:
        self._resolve, self._program = resolve, program

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        loops.launch_map(self._program, plan_loop(self._resolve, formula, inputs, out))

    def map_each(self, formula: Formula, rows: Sequence[Row]) -> None:
        each = [plan_loop(self._resolve, formula, row.inputs, row.outputs) for row in rows]
        loops.launch_map_each(self._program, each)

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        loop = plan_loop(self._resolve, formula, inputs, out)
        loops.launch_reduce(self._program, loop, accumulate)

    def by_channel(self, stages: Sequence[Stage]) -> None:
        for formula, inputs, outputs, sums, accumulate in stages:
            if sums:
                self.reduce(formula, *inputs, out=outputs, accumulate=accumulate)
            else:
                self.map(formula, *inputs, out=outputs)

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
        left, right = Matrix(self._resolve(a), transpose_a), Matrix(self._resolve(b), transpose_b)
        sizes = out.shape[0], out.shape[1], a.shape[0 if transpose_a else 1]
        self._program.gemm(sizes, left, right, self._resolve(out), accumulate)

    def convolve(
        self, shape: Convolution, x: Array, weights: Array, epilogue: Epilogue, *, out: Array
    ) -> None:
        gain, bias = (self._resolve(part) if part else 0 for part in (epilogue.gain, epilogue.bias))
        arguments = EpilogueArguments(
            gain, bias, epilogue.slope is not None, float(epilogue.slope or 0)
        )
        addresses = Operands(*map(self._resolve, (x, weights, out)))
        self._convolve(Task(shape, Pass.FORWARD), addresses, out, arguments)

    def convolve_input_grad(
        self, shape: Convolution, dy: Array, weights: Array, *, out: Array
    ) -> None:
        y, filters, x = map(self._resolve, (dy, weights, out))
        self._convolve(Task(shape, Pass.INPUT_GRAD), Operands(x, filters, y), out)

    def convolve_weight_grad(
        self, shape: Convolution, x: Array, dy: Array, *, out: Array, accumulate: bool
    ) -> None:
        inputs, y, filters = map(self._resolve, (x, dy, out))
        self._convolve(Task(shape, Pass.WEIGHT_GRAD, accumulate), Operands(inputs, filters, y), out)

    def _convolve(
        self, task: Task, addresses: Operands, out: Array, epilogue: EpilogueArguments = NO_EPILOGUE
    ) -> None:
        if all(task.counts):
            self._program.defer(partial(cudnn_convolution.record, task, addresses, epilogue))
        elif out.size and not task.accumulate:
            self.map(zero, out=out)
            convolution.apply_epilogue(self._program, task.shape, addresses.y, epilogue)

    def max_pool(self, shape: Pooling, x: Array, *, out: Array, argmax: Array | None) -> None:
        self._launch("pooling", "max_pool", out.size, astuple(shape), x, out, argmax or 0)

    def max_pool_grad(self, shape: Pooling, dy: Array, argmax: Array, *, out: Array) -> None:
        self._launch("pooling", "max_pool_grad", out.size, astuple(shape), dy, argmax, out)

    def average_pool(self, shape: Pooling, x: Array, *, out: Array) -> None:
        self._launch("pooling", "average_pool", out.size, astuple(shape), x, out)

    def average_pool_grad(self, shape: Pooling, dy: Array, *, out: Array) -> None:
        self._launch("pooling", "average_pool_grad", out.size, astuple(shape), dy, out)

    def sample_pool(
        self, shape: Pooling, x: Array, chances: Array, *, out: Array, argmax: Array
    ) -> None:
        self._launch("pooling", "sample_pool", out.size, astuple(shape), x, chances, out, argmax)

    def lrn(self, lrn: Lrn, x: Array, *, out: Array) -> None:
        self._launch("lrn", "lrn", x.size, *lrn, x.size, *x.shape[1:], x, out)

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None:
        images, channels, pixels = x.shape
        share = max(1, LRN_WORKSPACE_FLOATS // max(1, channels * pixels))
        ratios, factor = self._program.workspace(x[:share].size), 2 * lrn.weight * lrn.beta
        for first in range(0, images, share):
            some = slice(first, first + share)
            count = x[some].size
            common = count, channels, pixels, x[some], out[some], ratios
            self._launch("lrn", "begin_lrn_grad", count, *lrn, *common, y[some], dy[some])
            self._launch("lrn", "finish_lrn_grad", count, lrn.radius, factor, *common)

    def softmax(self, x: Array, *, out: Array) -> None:
        outer, _, inner = x.shape
        name, lanes = ("softmax_by_warp", WARP_THREADS) if inner == 1 else ("softmax_by_thread", 1)
        self._launch("classification", name, outer * inner * lanes, x, out, *x.shape)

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
        options = ignore is not None, ignore or 0, fault.status, float(fault.code)
        self._launch(
            "classification", "gather_labels", out.size, x, labels, out, classes, *x.shape, *options
        )

    def check_indices(self, indices: Array, count: int, fault: FaultSite) -> None:
        arguments = indices, indices.size, count, fault.status, float(fault.code)
        self._launch("indexing", "check_indices", indices.size, *arguments)

    def gather(self, table: Array, indices: Array, *, out: Array) -> None:
        sizes = *table.shape, indices.size
        self._launch("indexing", "gather", out.size, table, indices, out, *sizes)

    def scatter_add(self, terms: Array, indices: Array, *, out: Array) -> None:
        rows, width = out.shape
        most = min(rows, indices.size, _ROW_OWNING_THREADS // max(1, width))
        owners = 1 << max(0, most.bit_length() - 1)
        sizes = rows, width, indices.size, owners
        self._launch("indexing", "scatter_add", owners * width, terms, indices, out, *sizes)

    def top_k(self, x: Array, *, out: Array, argmax: Array) -> None:
        outer, k, inner = out.shape
        self._launch("indexing", "top_k", outer * inner, x, out, argmax, *x.shape, k)

    def uniform(self, state: Array, *, out: Array) -> None:
        self._launch("random", "uniform", ceil_div(out.size, 4), state, out, out.size)
        self._launch("random", "advance", 1, state)

    def finish(self) -> Program:
        return self._program.finish()

    def _launch(self, file: str, name: str, threads: int, *arguments: Array | Argument) -> None:
        values = [self._resolve(a) if isinstance(a, Array) else a for a in arguments]
        self._program.launch(kernel_source(file), name, threads, *values)
