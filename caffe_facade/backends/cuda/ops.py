"""The ops protocol on a GPU."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Self

from caffe_facade.backends.cuda import convolution, cublas, cudnn_convolution, loops, trials
from caffe_facade.backends.cuda.compiler import kernel_source, widest_pack
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.cublas import Matrix
from caffe_facade.backends.cuda.fork_ops import ForkOps
from caffe_facade.backends.cuda.layout_ops import LayoutOps
from caffe_facade.backends.cuda.passes import NO_EPILOGUE, EpilogueArguments, Operands, Pass, Task
from caffe_facade.backends.cuda.program import (
    WARP_THREADS,
    Argument,
    Libraries,
    ProgramBuilder,
    Resources,
)
from caffe_facade.backends.cuda.sweeps import Sweep, sweeps_of
from caffe_facade.ops.array import Access, Layout
from caffe_facade.ops.formula import Formula, Value, relu, total, zero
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
_WORTH_PACKS = 2**16  # Elements. With fewer, the launch takes longer than the loads.
_ROW_OWNING_THREADS = 2**16  # Each of them reads all the indices.


class CudaEngine:
    def __init__(self, context: Context) -> None:
        self._resources = Resources(Libraries(context))

    def record(self, resolve: Resolver) -> Ops:
        return CudaOps(resolve, ProgramBuilder(self._resources))


class CudaOps(ForkOps, LayoutOps):
    def __init__(self, resolve: Resolver, program: ProgramBuilder) -> None:
        self._program = program
        self._resolve = lambda a: loops.address_of(a) if isinstance(a.storage, int) else resolve(a)

    def map(self, formula: Formula, *inputs: Operand, out: Array | Sequence[Array]) -> None:
        self._loop([Stage.of(formula, inputs, out)], by_channel=False)

    def reduce(
        self,
        formula: Formula,
        *inputs: Operand,
        out: Array | Sequence[Array],
        accumulate: bool = False,
    ) -> None:
        stage = Stage.of(formula, inputs, out, sums=True, accumulate=accumulate)
        self._loop([stage], by_channel=False)

    def by_channel(self, stages: Sequence[Stage]) -> None:
        self._loop(stages, by_channel=True)

    def _loop(self, stages: Sequence[Stage], by_channel: bool) -> None:
        arrays = [array for stage in stages for array in stage.arrays]
        if not any(a.size >= _WORTH_PACKS or a.layout is Layout.CHANNELS_LAST for a in arrays):
            self._loop_plainly(stages)
            return
        for part in sweeps_of(stages, self._resolve, by_channel):
            if not isinstance(part, Sweep):
                self._loop_plainly([part])
            elif self._trusts_sweep(part):
                part.launch(self._program, part.lanes)
            else:
                self._loop_plainly(part.stages)

    def _loop_plainly(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            loops.launch(self._program, self._resolve, stage)

    def _trusts_sweep(self, sweep: Sweep) -> bool:
        lanes, tried = sweep.lanes, sweep.sample(trials.ELEMENTS)

        def record(ops: Self, is_fast: bool) -> None:
            if is_fast:
                Sweep.of(tried, ops._resolve).launch(ops._program, lanes)
            else:
                ops._loop_plainly(tried)

        arrays = [array for stage in tried for array in stage.arrays]
        rows, columns = tried[0].shape
        key = sweep.source(lanes), rows.bit_length(), columns  # Similar sizes share a trial.
        return self._agree("maps and sums", key, arrays, record)

    def map_each(self, formula: Formula, rows: Sequence[Row]) -> None:
        arrays = [a for row in rows for a in Stage(formula, *row).arrays if len(a.extent) > 1]
        places = [(self._resolve(array), array.dtype) for array in arrays]
        is_large = sum(array.size for array in arrays) >= _WORTH_PACKS
        in_packs = is_large and widest_pack(4, places) == 4 and self._trusts_packed_rows()
        self._map_each(formula, rows, in_packs)

    def _map_each(self, formula: Formula, rows: Sequence[Row], in_packs: bool) -> None:
        each = [plan_loop(self._resolve, formula, row.inputs, row.outputs) for row in rows]
        loops.launch_map_each(self._program, each, in_packs)

    def _trusts_packed_rows(self) -> bool:
        """By a formula of its own, as an update's would do nothing with a random fault log."""
        x, y, one = (
            Array(name, (n,), Access.READ) for name, n in [("x", 9999), ("y", 9999), ("1", 1)]
        )

        def record(ops: Self, is_fast: bool) -> None:
            ops._map_each(total, [Row([x, y, one, 2.0], [y])], is_fast)

        return self._agree("updates", None, [x, y, one], record)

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
        self._program.defer(
            partial(_record_gemm, sizes, left, right, self._resolve(out), accumulate)
        )

    def convolve(
        self, shape: Convolution, x: Array, weights: Array, epilogue: Epilogue, *, out: Array
    ) -> None:
        addresses = Operands(*map(self._resolve, (x, weights, out)))
        if out.layout is Layout.CHANNELS_LAST:
            bias, gain = (
                a and replace(a, storage=self._resolve(a), offset=0) for a in epilogue[:2]
            )
            task = Task(shape, Pass.FORWARD, channels_last=out.dtype)
            epilogue = Epilogue(bias, gain, epilogue.slope)
            self._program.defer(partial(_record_channels_last, task, addresses, epilogue))
            return
        biases, gains = (self._resolve(vector) if vector else 0 for vector in epilogue[:2])
        slope = epilogue.slope
        arguments = EpilogueArguments(gains, biases, slope is not None, float(slope or 0))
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
        if out.layout is Layout.CHANNELS_LAST:
            task = task._replace(channels_last=out.dtype)
        if all(task.counts):
            self._program.defer(partial(cudnn_convolution.record, task, addresses, epilogue))
        elif out.size and not task.accumulate:
            self.map(zero, out=out)
            convolution.apply_epilogue(self._program, task.shape, addresses.y, epilogue)

    def max_pool(self, shape: Pooling, x: Array, *, out: Array, argmax: Array | None) -> None:
        self._pool("max_pool", shape, x, out=out, argmax=argmax)

    def max_pool_grad(self, shape: Pooling, dy: Array, argmax: Array, *, out: Array) -> None:
        self._pool("max_pool_grad", shape, dy, argmax, out=out)

    def average_pool(self, shape: Pooling, x: Array, *, out: Array) -> None:
        self._pool("average_pool", shape, x, out=out)

    def average_pool_grad(self, shape: Pooling, dy: Array, *, out: Array) -> None:
        self._pool("average_pool_grad", shape, dy, out=out)

    def _pool(
        self, kind: str, shape: Pooling, *inputs: Array, out: Array, **more: Array | None
    ) -> None:
        if out.layout is Layout.CHANNELS_LAST:
            self._over_windows(kind, shape, *inputs, out=out, **more)
        else:
            arrays = *inputs, out, *(array or 0 for array in more.values())
            self._launch("pooling", kind, out.size, astuple(shape), *arrays)

    def sample_pool(
        self, shape: Pooling, x: Array, chances: Array, *, out: Array, argmax: Array
    ) -> None:
        self._launch("pooling", "sample_pool", out.size, astuple(shape), x, chances, out, argmax)

    def lrn(self, lrn: Lrn, x: Array, *, out: Array) -> None:
        if out.layout is Layout.CHANNELS_LAST:
            self._over_windows("lrn", lrn, x, out=out)
        else:
            self._launch("lrn", "lrn", x.size, *lrn, x.size, *x.shape[1:], x, out)

    def lrn_grad(self, lrn: Lrn, x: Array, y: Array, dy: Array, *, out: Array) -> None:
        if out.layout is Layout.CHANNELS_LAST:
            self._over_windows("lrn_grad", lrn, x, y, dy, out=out)
            return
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
        self._launch_source(kernel_source(file), name, threads, *arguments)

    def _launch_source(
        self, source: str, name: str, threads: int, *arguments: Array | Argument
    ) -> None:
        values = [self._resolve(a) if isinstance(a, Array) else a for a in arguments]
        self._program.launch(source, name, threads, *values)


def _record_channels_last(
    task: Task, addresses: Operands, epilogue: Epilogue, program: ProgramBuilder
) -> None:
    """A forward pass. cuDNN can add a bias and apply a plain ReLU. A map does other epilogues."""
    bias, gain, slope = epilogue
    if bias and not (gain or slope):
        fused = task._replace(adds_bias=True, rectifies=slope is not None)
        if cudnn_convolution.record_with_bias(fused, addresses, bias.storage, program):
            return
    cudnn_convolution.record(task, addresses, NO_EPILOGUE, program)
    if epilogue != Epilogue():
        y = task.arrays(addresses)[2]
        vectors = (a.reshape(a.size, 1) if a else n for a, n in [(gain, 1.0), (bias, 0.0)])
        formula, rest = (_affine, ()) if slope is None else (_affine_then_relu, (slope,))
        CudaOps(loops.address_of, program).map(formula, y, *vectors, *rest, out=y)


def _affine(y: Value, gain: Value, bias: Value) -> Value:
    return y * gain + bias


def _affine_then_relu(y: Value, gain: Value, bias: Value, slope: Value) -> Value:
    return relu(_affine(y, gain, bias), slope)


def _record_gemm(
    sizes: tuple[int, int, int], a: Matrix, b: Matrix, out: int, add: bool, program: ProgramBuilder
) -> None:
    wants_bf16 = cublas.precision() == "bf16" and program.resources.context.has_tf32
    program.gemm(sizes, a, b, out, add, in_bf16=wants_bf16 and _trusts_bf16_gemm(program))


def _trusts_bf16_gemm(program: ProgramBuilder) -> bool:
    """A trial's numbers are exact in bf16, so the two products should agree closely."""
    arrays = [Array(name, (64 * 64,), Access.READ) for name in "abc"]

    def multiply(resolve: Resolver, builder: ProgramBuilder, in_bf16: bool) -> None:
        a, b, c = map(resolve, arrays)
        builder.gemm((48, 56, 64), Matrix(a), Matrix(b, transposed=True), c, True, in_bf16=in_bf16)

    return trials.agree(program, "products in bf16", None, arrays, multiply)
