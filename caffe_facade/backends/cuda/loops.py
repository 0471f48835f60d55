"""Generates and launches the plain kernels of `map`, `map_each` and `reduce`, for any strides."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from caffe_facade.backends.cuda.compiler import C_TYPES, with_helpers
from caffe_facade.backends.cuda.program import BLOCK_THREADS, WARP_THREADS, ProgramBuilder
from caffe_facade.ops.array import DType, Layout
from caffe_facade.ops.formula import formula_name, identity
from caffe_facade.ops.loops import Loop, Pattern, ceil_div, plan_loop, unravel
from caffe_facade.ops.protocol import FLOAT_BYTES, Access, Array, Resolver, Stage

DIALECT = {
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
_ALIGNMENT = 64  # In floats, as the driver's own allocations are.
_BUSY_THREADS = 132 * 2048  # All that an H100 runs at once.
_MIN_TERMS = 32  # For each thread, when a sum is split to keep more threads busy.


def launch(program: ProgramBuilder, resolve: Resolver, stage: Stage) -> None:
    stage = in_memory_order(stage)
    loop = plan_loop(resolve, stage.formula, stage.inputs, stage.outputs)
    if stage.sums:
        launch_reduce(program, loop, stage.accumulate)
    else:
        launch_map(program, loop)


def in_memory_order(stage: Stage, by_channel: bool = False) -> Stage:
    """With channels as the last axis, if it is to go `by_channel`, or they are last in memory."""
    walked = stage.arrays if stage.sums else stage.outputs
    if by_channel or any(a.layout is Layout.CHANNELS_LAST and len(a.shape) == 3 for a in walked):
        return stage.broadcast().viewed(lambda array: array.transpose(0, 2, 1))
    return stage


def address_of(array: Array) -> int:
    """For the back end's own arrays, which have an address in place of a storage."""
    return int(array.storage + array.offset * array.dtype.size)


def plain_copies(program: ProgramBuilder, arrays: Sequence[Array]) -> list[Array]:
    """Room for one op's operands as float32 in Caffe's order, apart from its workspace."""
    starts = np.cumsum([0, *(ceil_div(a.size, _ALIGNMENT) * _ALIGNMENT for a in arrays)]).tolist()
    room = program.workspace(starts[-1], is_for_copies=True)
    return [Array(room, a.shape, a.access, at) for a, at in zip(arrays, starts, strict=False)]


def launch_map(program: ProgramBuilder, loop: Loop) -> None:
    assert not loop.pattern.summed
    count = loop.count(loop.pattern.kept)
    source, label = _map_source(loop.pattern), formula_name(loop.pattern.formula)
    program.launch(source, "map", count, *loop.arguments, count, label=label)


def launch_map_each(program: ProgramBuilder, loops: Sequence[Loop], in_packs: bool = False) -> None:
    """One launch for all loops of a pattern, over a table of pieces: (count, arrays, scalars).

    With `in_packs`, a thread loads four floats at a time, so rows must be aligned for that.
    """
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
        source, label = _map_each_source(pattern, in_packs), formula_name(pattern.formula)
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
    _launch_sums(program, plan_loop(address_of, identity, sources, targets), accumulate)


def _split_sum_target(loop: Loop, array: int) -> Array:
    """An output as the second launch sees it, with its address for a storage."""
    kept = loop.pattern.kept
    shape, strides = [loop.extents[a] for a in kept], [loop.strides[array][a] for a in kept]
    dtype = loop.pattern.dtypes[array]
    return Array(loop.addresses[array], (*shape, 1), Access.WRITE, steps=(*strides, 0), dtype=dtype)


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
    loop = block("FOR_EACH(flat, count)", body)
    return _kernel("map", [*_parameters(pattern), "unsigned count"], loop)


@functools.lru_cache(maxsize=1024)
def _map_each_source(pattern: Pattern, in_packs: bool) -> str:
    arrays, scalars = len(pattern.varies), pattern.scalar_count
    piece = [
        f"const long long* row = table + piece * {1 + arrays + scalars};",
        "const unsigned count = row[0];",
        *(f"float* p{n} = (float*)row[{1 + n}];" for n in range(arrays)),
        *(f"const float s{n} = __int_as_float(row[{1 + arrays + n}]);" for n in range(scalars)),
        f"const unsigned packed = {'count & ~3u' if in_packs else 0};",
        *(_packed_assignments(pattern) if in_packs else ()),
        *block(
            "for (unsigned i0 = packed + threadIdx.x; i0 < count; i0 += blockDim.x)",
            _assignments(pattern),
        ),
    ]
    loop = block("for (unsigned piece = blockIdx.x; piece < pieces; piece += gridDim.x)", piece)
    return _kernel(
        "map_each", ["const long long* table", "unsigned pieces"], loop, *["packs"] * in_packs
    )


def _packed_assignments(pattern: Pattern) -> list[str]:
    rows = [n for n, (varies,) in enumerate(pattern.varies) if varies]
    read = [n for n in dict.fromkeys(pattern.inputs) if n is not None]
    elements = {n: f"a{n}.at[k]" if n in rows else f"c{n}" for n in read}
    statements, results = pattern.spell(DIALECT, elements)
    stores = [f"a{n}.at[k] = {result};" for n, result in zip(pattern.outputs, results, strict=True)]
    body = [
        *(f"Pack<float, 4> a{n};" for n in rows),
        *(f"a{n}.load(p{n} + i0);" for n in read if n in rows),
        *block("FOR_LANES(k, 4)", statements + stores),
        *(f"a{n}.store(p{n} + i0);" for n in pattern.outputs),
    ]
    return [
        *(f"const float c{n} = *p{n};" for n in read if n not in rows),
        *block("for (unsigned i0 = 4 * threadIdx.x; i0 < packed; i0 += 4 * blockDim.x)", body),
    ]


@functools.lru_cache(maxsize=1024)
def _reduce_source(pattern: Pattern) -> str:
    statements, results = _spell(pattern)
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
        *block(
            f"for (unsigned term = split * {lanes} + lane; term < terms; term += splits * {lanes})",
            term,
        ),
        *(f"total{n} = warp_sum(total{n});" for n in range(len(results)) if lanes > 1),
        *block("if (lane == 0)", stores),
    ]
    body = [
        f"const unsigned lane = threadIdx.x % {lanes};",
        *block(f"FOR_EACH_GROUP(unit, outputs * splits, {lanes})", unit),
    ]
    sizes = ["unsigned outputs", "unsigned terms", "unsigned splits"]
    return _kernel(
        "reduce", [*_parameters(pattern), *sizes, "float* parts", "int accumulate"], body
    )


def _spell(pattern: Pattern) -> tuple[list[str], list[str]]:
    narrow = [n for n, dtype in enumerate(pattern.dtypes) if dtype is not DType.FLOAT32]
    return pattern.spell(DIALECT, {n: f"float({pattern.element(n)})" for n in narrow})


def _assignments(pattern: Pattern) -> list[str]:
    statements, results = _spell(pattern)
    stores = zip(pattern.outputs, results, strict=True)
    return [*statements, *(f"{pattern.element(array)} = {result};" for array, result in stores)]


def _parameters(pattern: Pattern) -> list[str]:
    return [
        *(f"{C_TYPES[dtype]}* p{array}" for array, dtype in enumerate(pattern.dtypes)),
        *(f"float s{scalar}" for scalar in range(pattern.scalar_count)),
        *(f"unsigned n{axis}" for axis in range(pattern.rank)),
        *(f"int {name}" for name in pattern.stride_names),
    ]


def _unravel(flat: str, axes: Sequence[int]) -> list[str]:
    return unravel(flat, axes, "const int {} = {};", "/")  # Signed, as strides may be negative.


def _kernel(name: str, parameters: Sequence[str], body: Sequence[str], *helpers: str) -> str:
    header = f'extern "C" __global__ void {name}({", ".join(parameters)})'
    return with_helpers("\n".join(block(header, body)) + "\n", *helpers)


def block(header: str, body: Sequence[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"  {line}" for line in body), "}"]
