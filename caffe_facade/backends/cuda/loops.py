"""Generates and launches the CUDA kernels of `map`, `map_each` and `reduce`."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from caffe_facade.backends.cuda.compiler import with_prelude
from caffe_facade.backends.cuda.program import BLOCK_THREADS, WARP_THREADS, ProgramBuilder
from caffe_facade.ops.formula import formula_name, identity
from caffe_facade.ops.loops import Loop, Pattern, plan_loop, unravel
from caffe_facade.ops.protocol import FLOAT_BYTES, Access, Array

_DIALECT = {
    "assign": "const auto {} = {};",
    "constant": "float({})",
    "where": "{} ? {} : {}",
    "abs": "fabsf({})",
    "exp": "expf({})",
    "log1p": "log1pf({})",
    "power": "powf({}, {})",
    "tanh": "tanhf({})",
    "log": "logf({})",
    "sqrt": "sqrtf({})",
    "stored_integer": "float(__float_as_int({}))",
}
_PIECE = 16 * BLOCK_THREADS  # The elements that one block of `map_each` takes at a time.
_BUSY_THREADS = 2**17
_MIN_TERMS = 32  # For each thread, when a sum is split to keep more threads busy.


def launch_map(program: ProgramBuilder, loop: Loop) -> None:
    assert not loop.pattern.summed
    count = loop.count(loop.pattern.kept)
    source, label = _map_source(loop.pattern), formula_name(loop.pattern.formula)
    program.launch(source, "map", count, *loop.arguments, count, label=label)


def launch_map_each(program: ProgramBuilder, loops: Sequence[Loop]) -> None:
    """One launch for all loops of a pattern, over a table of pieces: (count, arrays, scalars)."""
    pieces: dict[Pattern, list[list[int]]] = defaultdict(list)
    for loop in loops:
        (count,) = loop.extents
        scalars = np.array(loop.scalars, np.float32).view(np.int32).tolist()
        for start in range(0, count, _PIECE):
            arrays = zip(loop.addresses, loop.pattern.varies, strict=True)
            addresses = [address + varies * start * FLOAT_BYTES for address, (varies,) in arrays]
            pieces[loop.pattern].append([min(_PIECE, count - start), *addresses, *scalars])
    for pattern, rows in pieces.items():
        table, threads = program.table(np.array(rows, np.int64)), len(rows) * BLOCK_THREADS
        source, label = _map_each_source(pattern), formula_name(pattern.formula)
        program.launch(source, "map_each", threads, table, len(rows), label=label)


def launch_reduce(program: ProgramBuilder, loop: Loop, accumulate: bool) -> None:
    """A long sum with few outputs is split, and a second launch adds the parts. No atomics."""
    pattern = loop.pattern
    outputs, terms = loop.count(pattern.kept), loop.count(pattern.summed)
    lanes = _lanes(pattern)
    splits = min(terms // (lanes * _MIN_TERMS), _BUSY_THREADS // max(1, outputs * lanes))
    if splits < 2:
        _launch_sums(program, loop, accumulate)
        return
    parts = program.workspace(len(pattern.outputs) * outputs * splits)
    _launch_sums(program, loop, accumulate, splits, parts)
    step = outputs * splits * FLOAT_BYTES
    shape = *(loop.extents[axis] for axis in pattern.kept), splits
    sources = [Array(parts + n * step, shape, Access.READ) for n in range(len(pattern.outputs))]
    targets = [_split_sum_target(loop, array) for array in pattern.outputs]
    _launch_sums(program, plan_loop(lambda x: x.storage, identity, sources, targets), accumulate)


def _split_sum_target(loop: Loop, array: int) -> Array:
    """An output as the second launch sees it, with its address for a storage."""
    kept = loop.pattern.kept
    shape, strides = [loop.extents[a] for a in kept], [loop.strides[array][a] for a in kept]
    return Array(loop.addresses[array], (*shape, 1), Access.WRITE, steps=(*strides, 0))


def _launch_sums(
    program: ProgramBuilder, loop: Loop, accumulate: bool, splits: int = 1, parts: int = 0
) -> None:
    pattern = loop.pattern
    outputs, terms = loop.count(pattern.kept), loop.count(pattern.summed)
    threads = outputs * splits * _lanes(pattern)
    arguments = (*loop.arguments, outputs, terms, splits, parts, accumulate)
    source, label = _reduce_source(pattern), formula_name(pattern.formula)
    program.launch(source, "reduce", threads, *arguments, label=label)


def _lanes(pattern: Pattern) -> int:
    """The threads that share a sum. Neighbouring threads should read neighbouring elements."""
    return 1 if pattern.rank - 1 in pattern.kept else WARP_THREADS


@functools.lru_cache(maxsize=1024)
def _map_source(pattern: Pattern) -> str:
    body = [*_unravel("flat", pattern.kept), *_assignments(pattern)]
    loop = _block("FOR_EACH(flat, count)", body)
    return _kernel("map", [*_parameters(pattern), "unsigned count"], loop)


@functools.lru_cache(maxsize=1024)
def _map_each_source(pattern: Pattern) -> str:
    arrays, scalars = len(pattern.varies), pattern.scalar_count
    piece = [
        f"const long long* row = table + piece * {1 + arrays + scalars};",
        "const unsigned count = row[0];",
        *(f"float* p{n} = (float*)row[{1 + n}];" for n in range(arrays)),
        *(f"const float s{n} = __int_as_float(row[{1 + arrays + n}]);" for n in range(scalars)),
        *_block(
            "for (unsigned i0 = threadIdx.x; i0 < count; i0 += blockDim.x)", _assignments(pattern)
        ),
    ]
    loop = _block("for (unsigned piece = blockIdx.x; piece < pieces; piece += gridDim.x)", piece)
    return _kernel("map_each", ["const long long* table", "unsigned pieces"], loop)


@functools.lru_cache(maxsize=1024)
def _reduce_source(pattern: Pattern) -> str:
    statements, results = pattern.spell(_DIALECT)
    lanes = _lanes(pattern)
    term = [
        *_unravel("term", pattern.summed),
        *statements,
        *(f"total{n} += {result};" for n, result in enumerate(results)),
    ]
    stores = [
        f"store_sum(total{n}, &{pattern.element(array)}, accumulate, parts, "
        f"({n} * outputs + output) * splits + split);"
        for n, array in enumerate(pattern.outputs)
    ]
    unit = [
        "const unsigned output = unit % outputs, split = unit / outputs;",
        *_unravel("output", pattern.kept),
        *(f"float total{n} = 0;" for n in range(len(results))),
        *_block(
            f"for (unsigned term = split * {lanes} + lane; term < terms; term += splits * {lanes})",
            term,
        ),
        *(f"total{n} = warp_sum(total{n});" for n in range(len(results)) if lanes > 1),
        *_block("if (lane == 0)", stores),
    ]
    body = [
        f"const unsigned lane = threadIdx.x % {lanes};",
        *_block(f"FOR_EACH_GROUP(unit, outputs * splits, {lanes})", unit),
    ]
    sizes = ["unsigned outputs", "unsigned terms", "unsigned splits"]
    return _kernel(
        "reduce", [*_parameters(pattern), *sizes, "float* parts", "int accumulate"], body
    )


def _assignments(pattern: Pattern) -> list[str]:
    statements, results = pattern.spell(_DIALECT)
    stores = zip(pattern.outputs, results, strict=True)
    return [*statements, *(f"{pattern.element(array)} = {result};" for array, result in stores)]


def _parameters(pattern: Pattern) -> list[str]:
    return [
        *(f"float* p{array}" for array in range(len(pattern.varies))),
        *(f"float s{scalar}" for scalar in range(pattern.scalar_count)),
        *(f"unsigned n{axis}" for axis in range(pattern.rank)),
        *(f"int {name}" for name in pattern.stride_names),
    ]


def _unravel(flat: str, axes: Sequence[int]) -> list[str]:
    return unravel(flat, axes, "const int {} = {};", "/")  # Signed, as strides may be negative.


def _kernel(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    header = f'extern "C" __global__ void {name}({", ".join(parameters)})'
    return with_prelude("\n".join(_block(header, body)) + "\n")


def _block(header: str, body: Sequence[str]) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in body), "}"]
