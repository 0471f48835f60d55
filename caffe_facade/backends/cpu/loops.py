"""Generates and launches the Numba kernels of `map` and `reduce`."""

import functools
from collections.abc import Sequence

from caffe_facade.backends.cpu.compiler import compile_entry, unpack
from caffe_facade.backends.cpu.kernels.primitives import Floats
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.backends.loops import Loop, Pattern, ceil_div, unravel

_DIALECT = {
    "assign": "{} = {}",
    "constant": "float32({})",
    "where": "{1} if {0} else {2}",
    "abs": "abs({})",
    "exp": "math.exp({})",
    "log1p": "math.log1p({})",
    "power": "math.pow({}, {})",
    "tanh": "math.tanh({})",
    "log": "math.log({})",
    "sqrt": "math.sqrt({})",
    "stored_integer": "float32(bits_of_float({}))",
}
_TASK_ELEMENTS = 32768
# The innermost axis is cut into runs. A run is summed in float32, and the runs in float64.
_RUN = 2048


def launch_map(program: ProgramBuilder, loop: Loop) -> None:
    assert not loop.pattern.summed
    _launch(program, _map_kernel(loop.pattern), loop)


def launch_reduce(program: ProgramBuilder, loop: Loop, accumulate: bool) -> None:
    scratch = _RUN * len(loop.pattern.outputs)
    _launch(program, _reduce_kernel(loop.pattern, accumulate), loop, scratch)


def _launch(program: ProgramBuilder, kernel: int, loop: Loop, scratch: int = 0) -> None:
    """Tasks share out *units*: a run of outputs each, or one if the innermost axis is summed."""
    kept, terms = loop.pattern.kept, loop.count(loop.pattern.summed)
    outputs = units = loop.count(kept)
    if outputs == 0:
        return
    if loop.pattern.rank - 1 in kept:
        units = loop.count(kept[:-1]) * ceil_div(loop.extents[-1], _RUN)
    share = max(1, _TASK_ELEMENTS * units // max(1, outputs * terms))
    arguments = (*loop.arguments, units, share, terms)
    program.launch(kernel, ceil_div(units, share), *arguments, scratch=scratch)


@functools.lru_cache(maxsize=1024)
def _map_kernel(pattern: Pattern) -> int:
    statements, results = _spell(pattern)
    stores = [f"{pattern.element(a)} = {r}" for a, r in zip(pattern.outputs, results, strict=True)]
    unit = [*_locate_run(pattern), *_over_run(pattern, [*statements, *stores], hoist=True)]
    return compile_entry(_over_units(pattern, unit))


@functools.lru_cache(maxsize=1024)
def _reduce_kernel(pattern: Pattern, accumulate: bool) -> int:
    store = "+=" if accumulate else "="
    inner_is_kept = pattern.rank - 1 in pattern.kept
    unit = _sum_runs(pattern, store) if inner_is_kept else _sum_to_one(pattern, store)
    return compile_entry(_over_units(pattern, unit), reassociate=not inner_is_kept)


def _sum_runs(pattern: Pattern, store: str) -> list[str]:
    statements, results = _spell(pattern)
    totals = [f"scratch[{number * _RUN} + i]" for number in range(len(results))]
    adds = [f"{total} += {result}" for total, result in zip(totals, results, strict=True)]
    stores = [
        f"{pattern.element(a)} {store} {t}" for a, t in zip(pattern.outputs, totals, strict=True)
    ]
    term = [*_unravel("term", pattern.summed), *_over_run(pattern, statements + adds, hoist=True)]
    return [
        *_locate_run(pattern),
        *_over_run(pattern, [f"{total} = 0" for total in totals]),
        *_block("for term in range(terms):", term),
        *_over_run(pattern, stores),
    ]


def _sum_to_one(pattern: Pattern, store: str) -> list[str]:
    statements, results = _spell(pattern)
    numbers, inner = range(len(results)), pattern.rank - 1
    adds = [f"part{n} += {results[n]}" for n in numbers]
    run = [
        f"length = min({_RUN}, n{inner} - start)",
        *(f"part{n} = float32(0)" for n in numbers),
        *_over_run(pattern, statements + adds, hoist=True),
        *(f"total{n} += part{n}" for n in numbers),
    ]
    row = [
        *_unravel("row", pattern.summed[:-1]),
        *_block(f"for start in range(0, n{inner}, {_RUN}):", run),
    ]
    return [
        *_unravel("unit", pattern.kept),
        *(f"total{n} = 0.0" for n in numbers),
        *_block(f"for row in range(terms // max(1, n{inner})):", row),
        *(f"{pattern.element(pattern.outputs[n])} {store} total{n}" for n in numbers),
    ]


def _over_units(pattern: Pattern, unit: Sequence[str]) -> list[str]:
    parameters: dict[str, type] = {
        **{f"p{array}": Floats for array in range(len(pattern.varies))},
        **{f"s{scalar}": float for scalar in range(pattern.scalar_count)},
        **{f"n{axis}": int for axis in range(pattern.rank)},
        **dict.fromkeys([*pattern.stride_names, "units", "share", "terms"], int),
    }
    values = unpack(list(parameters.values()))
    return [
        *(f"{name} = {value}" for name, value in zip(parameters, values, strict=True)),
        *_block("for unit in range(task * share, min(units, (task + 1) * share)):", unit),
    ]


def _locate_run(pattern: Pattern) -> list[str]:
    extent = f"n{pattern.rank - 1}"
    return [
        f"row, run = divmod(unit, ({extent} + {_RUN - 1}) // {_RUN})",
        f"start = run * {_RUN}",
        f"length = min({_RUN}, {extent} - start)",
        *_unravel("row", pattern.kept[:-1]),
    ]


def _over_run(pattern: Pattern, body: Sequence[str], hoist: bool = False) -> list[str]:
    loads = [f"{name} = {pattern.element(a)}" for a, name in _invariants(pattern).items()]
    loop = _block("for i in range(length):", [f"i{pattern.rank - 1} = start + i", *body])
    return loads + loop if hoist else loop


def _invariants(pattern: Pattern) -> dict[int, str]:
    """Inputs that are constant along a run. LLVM cannot prove that stores leave them alone."""
    return {a: f"c{a}" for a in pattern.inputs if a is not None and not pattern.varies[a][-1]}


def _spell(pattern: Pattern) -> tuple[list[str], list[str]]:
    return pattern.spell(_DIALECT, _invariants(pattern))


def _unravel(flat: str, axes: Sequence[int]) -> list[str]:
    return unravel(flat, axes, _DIALECT["assign"], "//")


def _block(header: str, body: Sequence[str]) -> list[str]:
    return [header, *(f"    {line}" for line in body)]
