"""The register-tiled matrix product behind all three convolution passes.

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

    @primitive(types.void(FLOATS, INTS, int64, INTS, int64, FLOATS, FLOATS, INTS, int64))
    def tiles(
        builder: Any,
        a: Any,
        rows: Any,
        row_count: Any,
        columns: Any,
        depth: Any,
        panel: Any,
        out: Any,
        out_rows: Any,
        out_step: Any,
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
                    for v in range(vectors):
                        before = emit_load(builder, target, I64(v * LANES))
                        after = builder.fadd(before, builder.load(sums[i, v]))
                        emit_store(builder, target, I64(v * LANES), after)

    return tiles


_one_wide, _two_wide, _three_wide, _widest = map(_tiles, (1, 2, 3, _WIDEST))


@subroutine
def multiply_add(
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
) -> None:
    """out[out_rows[i] * out_step + j] += sum of a[rows[i] + columns[k]] * panel[k * width + j]."""
    passes = (depth * width + _RESIDENT_FLOATS - 1) // _RESIDENT_FLOATS
    for number in range(passes):
        first = number * depth // passes
        count = (number + 1) * depth // passes - first
        some, part = entries_from(columns, first), at(panel, first * width)
        if width == LANES:
            _one_wide(a, rows, row_count, some, count, part, out, out_rows, out_step)
        elif width == 2 * LANES:
            _two_wide(a, rows, row_count, some, count, part, out, out_rows, out_step)
        elif width == 3 * LANES:
            _three_wide(a, rows, row_count, some, count, part, out, out_rows, out_step)
        else:
            _widest(a, rows, row_count, some, count, part, out, out_rows, out_step)


def panel_starts(columns: int) -> list[int]:
    """Cut a matrix into panels of nearly equal width. The last entry is its padded width."""
    vectors = -(-columns // LANES)
    panels = -(-vectors // _WIDEST)
    return [number * vectors // panels * LANES for number in range(panels + 1)]
