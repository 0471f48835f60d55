"""The register-tiled matrix product behind the convolutions and GEMM.

The left matrix is never built: its element (i, k) is a[rows[i] + columns[k]], so two tables of
offsets express any stride, dilation and number of axes. The right matrix is a *panel*: a few
whole vectors wide, with its rows packed one after another.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from numba import int64, types
from numba.core import cgutils

from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I64,
    INTS,
    LANES,
    LLVM_VECTOR,
    REGISTERS,
    Floats,
    Ints,
    at,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
    entries_from,
    primitive,
    subroutine,
)

# Tile heights for panels of 1, 2, ... vectors. The sums, a panel row and one broadcast value
# must fit the vector registers, and the row pointers the general ones.
_HEIGHTS = (8, 8, 8, 6) if REGISTERS == 32 else (8, 6, 4)
_WIDEST = len(_HEIGHTS)
PANEL_FLOATS = _WIDEST * LANES
# So much of a panel stays in the L1 cache while all rows pass over it.
_RESIDENT_FLOATS = 4096


def _tiles(vectors: int) -> Callable[..., None]:
    height = _HEIGHTS[vectors - 1]

    @primitive(
        types.void(FLOATS, INTS, int64, INTS, int64, FLOATS, int64, FLOATS, INTS, int64, int64)
    )
    def tiles(
        builder: Any,
        a: Any,
        rows: Any,
        row_count: Any,
        columns: Any,
        depth: Any,
        panel: Any,
        width: Any,
        out: Any,
        out_rows: Any,
        out_step: Any,
        adds: Any,
    ) -> None:
        def entry(pointer: Any, index: Any) -> Any:
            return builder.load(builder.gep(pointer, [index]))

        cells = list(product(range(height), range(vectors)))
        sums = {cell: cgutils.alloca_once(builder, LLVM_VECTOR) for cell in cells}
        last = builder.sub(row_count, I64(1))
        with cgutils.for_range_slice(builder, I64(0), row_count, I64(height)) as (first, _):
            numbers = [builder.add(first, I64(i)) for i in range(height)]
            exists = [builder.icmp_signed("<=", number, last) for number in numbers]
            # A tile that overhangs the matrix repeats the last row, and does not store it.
            clamped = [builder.select(e, n, last) for e, n in zip(exists, numbers, strict=True)]
            starts = [builder.gep(a, [entry(rows, number)]) for number in clamped]
            for total in sums.values():
                builder.store(LLVM_VECTOR(None), total)
            with cgutils.for_range(builder, depth) as loop:
                column = entry(columns, loop.index)
                panel_row = builder.gep(panel, [builder.mul(loop.index, I64(vectors * LANES))])
                right = [emit_load(builder, panel_row, I64(v * LANES)) for v in range(vectors)]
                for i, start in enumerate(starts):
                    left = emit_splat(builder, entry(start, column))
                    for v in range(vectors):
                        terms = left, right[v], builder.load(sums[i, v])
                        total = emit_call(builder, f"llvm.fmuladd.v{LANES}f32", LLVM_VECTOR, *terms)
                        builder.store(total, sums[i, v])
            for i, number in enumerate(numbers):
                with builder.if_then(exists[i], likely=True):
                    target = builder.gep(out, [builder.mul(entry(out_rows, number), out_step)])
                    _emit_row(builder, target, [sums[i, v] for v in range(vectors)], width, adds)

    return tiles


def _emit_row(builder: Any, target: Any, sums: list[Any], width: Any, adds: Any) -> None:
    def put(vector: int, count: Any = None) -> None:
        offset = I64(vector * LANES)
        with builder.if_then(builder.icmp_signed("!=", adds, I64(0))):
            before = emit_load(builder, target, offset, count)
            builder.store(builder.fadd(before, builder.load(sums[vector])), sums[vector])
        emit_store(builder, target, offset, builder.load(sums[vector]), count)

    last = len(sums) - 1
    for vector in range(last):
        put(vector)
    rest = builder.sub(width, I64(last * LANES))
    with builder.if_else(builder.icmp_signed("==", rest, I64(LANES)), likely=True) as (whole, part):
        with whole:
            put(last)
        with part:
            put(last, rest)


_one_wide, multiply_two_wide, _three_wide, _widest = map(_tiles, (1, 2, 3, _WIDEST))


@subroutine
def multiply(
    a: Floats,
    rows: Ints,
    row_count: int,
    columns: Ints,
    depth: int,
    panel: Floats,
    width: int,
    out: Floats,
    out_rows: Ints,
    out_step: int,
    adds: int,
) -> None:
    """out[out_rows[i] * out_step + j] = or += the sum of a[rows[i] + columns[k]] * panel[k, j].

    j runs up to `width`, and the panel's rows are padded to whole vectors.
    """
    vectors = (width + LANES - 1) // LANES
    passes = max(1, (depth * vectors * LANES + _RESIDENT_FLOATS - 1) // _RESIDENT_FLOATS)
    for number in range(passes):
        first = number * depth // passes
        count = (number + 1) * depth // passes - first
        left = a, rows, row_count, entries_from(columns, first), count
        rest = at(panel, first * vectors * LANES), width, out, out_rows, out_step, adds + number
        if vectors == 1:
            _one_wide(*left, *rest)
        elif vectors == 2:
            multiply_two_wide(*left, *rest)
        elif vectors == 3:
            _three_wide(*left, *rest)
        else:
            _widest(*left, *rest)


def panel_starts(columns: int) -> list[int]:
    """Cut a matrix into panels of nearly equal width. The last entry is its padded width."""
    vectors = -(-columns // LANES)
    panels = -(-vectors // _WIDEST)
    return [number * vectors // panels * LANES for number in range(panels + 1)]
