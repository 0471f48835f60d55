"""Times a plan op by op, and counts each op's arithmetic and memory traffic."""

from collections.abc import Sequence
from functools import partial
from math import prod
from time import perf_counter

import numpy as np

from caffe_facade.engine.plan import Plan, lower
from caffe_facade.engine.recorder import Op
from caffe_facade.ops.formula import Formula, formula_name, trace_formula
from caffe_facade.ops.protocol import Array, Device, Engine, Program
from caffe_facade.util import trace


class OpTimer:
    """Runs plans one op at a time, with a wait after each."""

    def __init__(self) -> None:
        self._runs: list[tuple[Op, float]] = []
        self._programs: dict[Op, Program] = {}

    def program_for(self, plan: Plan, device: Device, engine: Engine) -> Program:
        for op in plan.ops:
            if op not in self._programs:
                self._programs[op] = lower([op], device, engine)
        return partial(self._run, plan.ops, device)

    def take_runs(self) -> list[tuple[Op, float]]:
        """The ops that have run since the last call, in order, each with its seconds."""
        runs, self._runs = self._runs, []
        return runs

    def _run(self, ops: Sequence[Op], device: Device) -> None:
        device.synchronize()
        for op in ops:
            with trace.span(f"{op.kind} {layer_names(op)}".rstrip(), "op"):
                start = perf_counter()
                self._programs[op]()
                device.synchronize()
                self._runs.append((op, perf_counter() - start))


def layer_names(op: Op) -> str:
    return "+".join(layer.name for layer in op.layers)


def describe(op: Op) -> str:
    """Its kind, with the formulas that it computes or the epilogue that it has."""
    parts = list(dict.fromkeys(formula_name(stage.formula) for stage in op.stages))
    kind = op.kind.removesuffix("_and_map")
    if kind == "convolve":
        bias, gain, slope = op.arguments[3]
        parts = ["gain"] * bool(gain) + ["bias"] * bool(bias) + ["relu"] * (slope is not None)
    if kind != op.kind:
        parts.append(formula_name(op.arguments[4 if kind == "convolve" else 3]))
    return f"{kind} {', '.join(parts)}".rstrip()


def flops_of(op: Op) -> int:
    """Two for each multiply-add of a product, and one for each operation of a formula.

    A convolution counts as if it were direct. Ops that only compare, move or pool count nothing.
    """
    if op.kind.startswith("convolve"):
        halves = op.arguments[1:] if op.kind == "convolve_separable" else [op.arguments]
        return sum(2 * prod(shape.operand_sizes[2]) * shape.fan_in for shape, *_ in halves)
    if op.kind == "gemm":
        depth = op.arguments[0].shape[0 if op.keywords.get("transpose_a") else 1]
        return int(2 * op.keywords["out"].size * depth)
    return sum(
        prod(np.broadcast_shapes(*(array.shape for array in stage.arrays)))
        * (_operations(stage.formula, len(stage.inputs)) + stage.sums * len(stage.outputs))
        for stage in op.stages
    )


def bytes_of(op: Op) -> int:
    """Each element that it reads, and each that it writes, once. Workspaces are left out."""
    touched: dict[tuple[object, range, bool], int] = {}
    for array, reads, writes in op.uses:
        for is_write in [False] * reads + [True] * writes:
            touched[array.storage, array.extent, is_write] = _distinct_bytes(array)
    return sum(touched.values())


def _distinct_bytes(array: Array) -> int:
    count = prod(size for size, step in zip(array.shape, array.strides, strict=True) if step)
    return min(count, len(array.extent)) * array.dtype.size


def _operations(formula: Formula, arguments: int) -> int:
    _, values = trace_formula(formula, arguments)
    return sum(value.operation not in ("argument", "copy") for value in values)
