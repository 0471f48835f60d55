"""Generates and launches the Numba kernels of `map` and `reduce`.

A task makes `share` consecutive outputs. It walks the innermost axis in *runs*, a vector at a time.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from caffe_facade.backends.cpu import threads
from caffe_facade.backends.cpu.compiler import compile_entry, unpack
from caffe_facade.backends.cpu.kernels import runner
from caffe_facade.backends.cpu.kernels.primitives import LANES, Floats
from caffe_facade.backends.cpu.memory import whole_lines
from caffe_facade.backends.cpu.program import ProgramBuilder, as_word
from caffe_facade.ops.loops import Loop, Pattern, ceil_div, plan_loop, unravel
from caffe_facade.ops.protocol import Array, Resolver, Stage

_IMPORTS = "from caffe_facade.backends.cpu.kernels import functions, vectors\n"
_DIALECT = {
    "assign": "{} = {}",
    "constant": "splat(float32({}))",
    "add": "add({}, {})",
    "divide": "divide({}, {})",
    "abs": "vectors.absolute({})",
    "and": "vectors.both({}, {})",
    "or": "vectors.either({}, {})",
    "where": "vectors.where({}, {}, {})",
    **{name: f"vectors.{name}({{}})" for name in ("negate", "sqrt", "stored_integer")},
    **{
        name: f"vectors.{name}({{}}, {{}})"
        for name in ("subtract", "multiply", "power", "less", "at_most", "equal")
    },
    **{name: f"functions.{name}({{}})" for name in ("exp", "log", "log1p", "tanh")},
}
_TASK_ELEMENTS = 32768  # Of each array, so that a few of them fit in the L2 cache.
_RUN = 2048  # A run is summed in float32, and the runs in float64.
_MIN_COLUMNS = 256  # For a task that sums down them.
_AHEAD = 256  # Floats. Rows are often too short for the hardware to start prefetching.
_ZEROS = "splat(float32(0))"


class Call(NamedTuple):
    """A loop with its kernel."""

    kernel: int
    loop: Loop
    share: int
    scratch: int = 0

    @property
    def outputs(self) -> int:
        return self.loop.count(self.loop.pattern.kept)

    @property
    def tasks(self) -> int:
        return ceil_div(self.outputs, self.share)

    @property
    def arguments(self) -> tuple[int | float, ...]:
        terms = self.loop.count(self.loop.pattern.summed)
        return (*self.loop.arguments, self.outputs, self.share, terms)


def call_of(resolve: Resolver, stage: Stage) -> Call:
    loop = plan_loop(resolve, stage.formula, stage.inputs, stage.outputs)
    pattern = loop.pattern
    if not stage.sums:
        assert not pattern.summed
        return Call(_map_kernel(pattern), loop, _TASK_ELEMENTS)
    share = max(1, _TASK_ELEMENTS // max(1, loop.count(pattern.summed)))
    if pattern.rank - 1 not in pattern.kept:
        return Call(_row_sum_kernel(pattern, stage.accumulate), loop, share)
    kernel, share = _column_sum_kernel(pattern, stage.accumulate), max(share, _MIN_COLUMNS)
    return Call(kernel, loop, whole_lines(share), _RUN * len(pattern.outputs))


def launch(program: ProgramBuilder, call: Call) -> None:
    program.launch(call.kernel, call.tasks, *call.arguments, scratch=call.scratch)


def launch_side_by_side(program: ProgramBuilder, each: Sequence[Call]) -> None:
    _launch_together(program, runner.side_by_side.address, sum(c.tasks for c in each), each)


def launch_by_channel(program: ProgramBuilder, resolve: Resolver, stages: Sequence[Stage]) -> None:
    """A task takes a few channels through all stages, while they are in its cache."""
    images, channels, pixels = np.max([stage.outputs[0].shape for stage in stages], 0).tolist()
    if pixels < LANES:
        for stage in stages:
            launch(program, call_of(resolve, stage))
        return
    each = [call_of(resolve, stage.viewed(_channels_first)) for stage in stages]
    group = ceil_div(_TASK_ELEMENTS, images * pixels)
    if channels // group < 2 * (threads.thread_count() - 1):  # Either way gives the same bits.
        for call in each:
            launch(program, call)
        return
    each = [call._replace(share=call.outputs // channels * group) for call in each]
    _launch_together(program, runner.in_turn.address, ceil_div(channels, group), each)


def _channels_first(array: Array) -> Array:
    return array.transpose(1, 0, 2)


def _launch_together(
    program: ProgramBuilder, kernel: int, tasks: int, each: Sequence[Call]
) -> None:
    rows, words = [], list[int]()
    for call, first in zip(each, accumulate((c.tasks for c in each), initial=0), strict=False):
        rows.append((call.kernel, len(words), first))
        words += map(as_word, call.arguments)
    tables = program.table(rows), len(rows), program.table(words)
    program.launch(kernel, tasks, *tables, scratch=max((c.scratch for c in each), default=0))


@functools.lru_cache(maxsize=1024)
def _map_kernel(pattern: Pattern) -> int:
    def use(results: Sequence[str], count: str) -> list[str]:
        return [_store(pattern, a, r, count) for a, r in zip(pattern.outputs, results, strict=True)]

    return _compile(pattern, _over_runs(pattern, "stop", _evaluate_run(pattern, use)))


@functools.lru_cache(maxsize=1024)
def _column_sum_kernel(pattern: Pattern, accumulates: bool) -> int:
    """The innermost axis is kept, and a run of sums grows in scratch."""
    totals = [f"scratch, {number * _RUN} + i" for number in range(len(pattern.outputs))]

    def use(results: Sequence[str], count: str) -> list[str]:
        return [f"store({t}, add(load({t}), {r}))" for t, r in zip(totals, results, strict=True)]

    store = "+=" if accumulates else "="
    clears = [f"store({total}, {_ZEROS})" for total in totals]
    stores = [
        f"{pattern.element(array)} {store} scratch[{number * _RUN} + i]"
        for number, array in enumerate(pattern.outputs)
    ]
    term = [*_unravel("term", pattern.summed), *_evaluate_run(pattern, use)]
    run = [
        *_block(f"for i in range(0, length, {LANES}):", clears),
        *_block("for term in range(terms):", term),
        *_block("for i in range(length):", [f"i{pattern.rank - 1} = start + i", *stores]),
    ]
    return _compile(pattern, _over_runs(pattern, f"min(stop, position + {_RUN})", run))


@functools.lru_cache(maxsize=1024)
def _row_sum_kernel(pattern: Pattern, accumulates: bool) -> int:
    """The innermost axis is summed. Three parts take turns, so that no addition waits."""
    numbers, inner = range(len(pattern.outputs)), pattern.rank - 1

    def use(results: Sequence[str], count: str) -> list[str]:
        terms = [f"vectors.keep_first({r}, {count})" for r in results] if count else results
        return [f"x{n}, y{n}, z{n} = y{n}, z{n}, add(x{n}, {terms[n]})" for n in numbers]

    run = [
        f"length = min({_RUN}, n{inner} - start)",
        *(f"x{n} = y{n} = z{n} = {_ZEROS}" for n in numbers),
        *_evaluate_run(pattern, use),
        *(f"total{n} += vectors.sum_of_lanes(add(add(x{n}, y{n}), z{n}))" for n in numbers),
    ]
    row = [
        *_unravel("row", pattern.summed[:-1]),
        *_block(f"for start in range(0, n{inner}, {_RUN}):", run),
    ]
    store = "+=" if accumulates else "="
    output = [
        *_unravel("output", pattern.kept),
        *(f"total{n} = 0.0" for n in numbers),
        *_block("for row in range(rows):", row),
        *(f"{pattern.element(pattern.outputs[n])} {store} total{n}" for n in numbers),
    ]
    rows = f"rows = terms // max(1, n{inner})"
    return _compile(pattern, [rows, *_block("for output in range(position, stop):", output)])


def _compile(pattern: Pattern, body: Sequence[str]) -> int:
    """`body` makes the outputs from `position` to `stop`."""
    parameters: dict[str, type] = {
        **{f"p{array}": Floats for array in range(len(pattern.varies))},
        **{f"s{scalar}": float for scalar in range(pattern.scalar_count)},
        **{f"n{axis}": int for axis in range(pattern.rank)},
        **dict.fromkeys([*pattern.stride_names, "outputs", "share", "terms"], int),
    }
    values = zip(parameters.items(), unpack(list(parameters.values())), strict=True)
    heading = [
        *(f"{name} = {f'splat({x})' if kind is float else x}" for (name, kind), x in values),
        "position = task * share",
        "stop = min(outputs, position + share)",
    ]
    return compile_entry([*heading, *body], _IMPORTS)


def _over_runs(pattern: Pattern, limit: str, body: Sequence[str]) -> list[str]:
    """Runs of outputs, each of which ends with its row or at `limit`."""
    extent = f"n{pattern.rank - 1}"
    run = [
        f"length = min({extent} - start, {limit} - position)",
        *_unravel("row", pattern.kept[:-1]),
        *body,
        "position += length",
        "start += length",
        *_block(f"if start == {extent}:", ["row, start = row + 1, 0"]),
    ]
    return [f"row, start = divmod(position, {extent})", *_block("while position < stop:", run)]


def _evaluate_run(pattern: Pattern, use: Callable[[Sequence[str], str], list[str]]) -> list[str]:
    """`use` gets the formula's results, and the count of lanes if the vector is not whole."""
    inputs = {array for array in pattern.inputs if array is not None}
    constant = {array for array in inputs if not pattern.varies[array][-1]}

    def vector(count: str) -> list[str]:
        loads = {a: f"c{a}" if a in constant else _load(pattern, a, count) for a in inputs}
        statements, results = pattern.spell(_DIALECT, loads)
        return [*statements, *use(results, count)]

    dense = (array for array, strides in enumerate(pattern.strides) if strides[-1] == 1)
    prefetches = [f"prefetch(r{array}, i + {_AHEAD})" for array in dense]
    return [
        f"i{pattern.rank - 1} = start",
        *(f"r{a} = at(p{a}, {pattern.offset(a)})" for a in range(len(pattern.varies))),
        *(f"c{array} = splat(r{array}[0])" for array in sorted(constant)),
        "i = 0",
        *_block(f"while i + {LANES} <= length:", [*prefetches, *vector(""), f"i += {LANES}"]),
        *_block("if i < length:", vector("length - i")),
    ]


def _load(pattern: Pattern, array: int, count: str) -> str:
    if pattern.strides[array][-1] is None:
        return f"vectors.gather(r{array}, i, t{array}_{pattern.rank - 1}, {count or LANES})"
    return f"load_first(r{array}, i, {count})" if count else f"load(r{array}, i)"


def _store(pattern: Pattern, array: int, value: str, count: str) -> str:
    if pattern.strides[array][-1] is None:
        step = f"t{array}_{pattern.rank - 1}"
        return f"vectors.scatter(r{array}, i, {step}, {value}, {count or LANES})"
    if count:
        return f"vectors.store_first(r{array}, i, {value}, {count})"
    return f"store(r{array}, i, {value})"


def _unravel(flat: str, axes: Sequence[int]) -> list[str]:
    return unravel(flat, axes, _DIALECT["assign"], "//")


def _block(header: str, body: Sequence[str]) -> list[str]:
    return [header, *(f"    {line}" for line in body)]
