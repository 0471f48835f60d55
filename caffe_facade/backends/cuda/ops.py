"""The ops protocol on a GPU."""

from collections.abc import Sequence
from dataclasses import astuple

from caffe_facade.backends.cuda import loops
from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.convolution import ConvolutionPlan
from caffe_facade.backends.cuda.cublas import Matrix
from caffe_facade.backends.cuda.program import WARP_THREADS, Argument, ProgramBuilder, Resources
from caffe_facade.backends.formula import Formula
from caffe_facade.backends.geometry import Convolution, Pooling
from caffe_facade.backends.loops import ceil_div, plan_loop
from caffe_facade.backends.protocol import Array, FaultSite, Operand, Ops, Program, Resolver, Row


class CudaEngine:
    def __init__(self, context: Context) -> None:
        self._resources = Resources(context)

    def record(self, resolve: Resolver) -> Ops:
        return CudaOps(resolve, ProgramBuilder(self._resources))


class CudaOps:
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

    def gemm(
        self,
        a: Array,
        b: Array,
        *,
        out: Array,
        transpose_a: bool = False,
        transpose_b: bool = False,
        accumulate: bool = False,
    ) -> None:
        left, right = Matrix(self._resolve(a), transpose_a), Matrix(self._resolve(b), transpose_b)
        sizes = out.shape[0], out.shape[1], a.shape[0 if transpose_a else 1]
        self._program.gemm(sizes, left, right, self._resolve(out), accumulate)

    def convolve(
        self, shape: Convolution, x: Array, weights: Array, bias: Array | None, *, out: Array
    ) -> None:
        resolve = self._resolve
        ConvolutionPlan(self._program, shape).forward(
            resolve(x), resolve(weights), resolve(bias) if bias else None, resolve(out)
        )

    def convolve_input_grad(
        self, shape: Convolution, dy: Array, weights: Array, *, out: Array
    ) -> None:
        ConvolutionPlan(self._program, shape).input_grad(*map(self._resolve, (dy, weights, out)))

    def convolve_weight_grad(self, shape: Convolution, x: Array, dy: Array, *, out: Array) -> None:
        ConvolutionPlan(self._program, shape).weight_grad(*map(self._resolve, (x, dy, out)))

    def max_pool(self, shape: Pooling, x: Array, *, out: Array, argmax: Array) -> None:
        self._launch("pooling", "max_pool", out.size, astuple(shape), x, out, argmax)

    def max_pool_grad(self, shape: Pooling, dy: Array, argmax: Array, *, out: Array) -> None:
        self._launch("pooling", "max_pool_grad", out.size, astuple(shape), dy, argmax, out)

    def average_pool(self, shape: Pooling, x: Array, *, out: Array) -> None:
        self._launch("pooling", "average_pool", out.size, astuple(shape), x, out)

    def average_pool_grad(self, shape: Pooling, dy: Array, *, out: Array) -> None:
        self._launch("pooling", "average_pool_grad", out.size, astuple(shape), dy, out)

    def softmax(self, x: Array, *, out: Array) -> None:
        outer, _, inner = x.shape
        name, lanes = ("softmax_by_warp", WARP_THREADS) if inner == 1 else ("softmax_by_thread", 1)
        self._launch("classification", name, outer * inner * lanes, x, out, *x.shape)

    def pick(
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
            "classification", "pick", out.size, x, labels, out, classes, *x.shape, *options
        )

    def uniform(self, state: Array, *, out: Array) -> None:
        self._launch("random", "uniform", ceil_div(out.size, 4), state, out, out.size)
        self._launch("random", "advance", 1, state)

    def finish(self) -> Program:
        return self._program.finish()

    def _launch(self, file: str, name: str, threads: int, *arguments: Array | Argument) -> None:
        values = [self._resolve(a) if isinstance(a, Array) else a for a in arguments]
        self._program.launch(kernel_source(file), name, threads, *values)
