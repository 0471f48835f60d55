"""Matrix transposition in registers, which moves channels into and out of vector lanes."""

from typing import Any

from llvmlite import ir
from numba import int64, types

from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I32,
    I64,
    LANES,
    Floats,
    at,
    emit_load,
    emit_store,
    primitive,
    subroutine,
)


def emit_transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Each round exchanges one bit of the row number with that bit of the lane number."""
    lanes = ir.VectorType(I32, LANES)
    for bit in (1 << shift for shift in range(LANES.bit_length() - 1)):
        low = lanes([LANES + lane - bit if lane & bit else lane for lane in range(LANES)])
        high = lanes([LANES + lane if lane & bit else lane + bit for lane in range(LANES)])
        rows = [
            builder.shuffle_vector(rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    return rows


@primitive(types.void(FLOATS, int64, FLOATS, int64))
def _whole_block(builder: Any, source: Any, source_step: Any, out: Any, out_step: Any) -> None:
    rows = [emit_load(builder, source, builder.mul(source_step, I64(i))) for i in range(LANES)]
    for i, column in enumerate(emit_transposed(builder, rows)):
        emit_store(builder, out, builder.mul(out_step, I64(i)), column)


@primitive(types.void(FLOATS, int64, int64, int64, FLOATS, int64, int64))
def _edge_block(
    builder: Any,
    source: Any,
    source_step: Any,
    rows: Any,
    columns: Any,
    out: Any,
    out_step: Any,
    out_width: Any,
) -> None:
    loaded = []
    for i in map(I64, range(LANES)):
        exists = builder.icmp_signed("<", i, rows)
        # Even a fully masked load is slow if its address is unmapped, so it rereads row 0.
        offset = builder.select(exists, builder.mul(source_step, i), I64(0))
        loaded.append(emit_load(builder, source, offset, builder.select(exists, columns, I64(0))))
    for number, column in enumerate(emit_transposed(builder, loaded)):
        with builder.if_then(builder.icmp_signed("<", I64(number), columns)):
            emit_store(builder, out, builder.mul(out_step, I64(number)), column, out_width)


@subroutine
def transpose(
    source: Floats,
    source_step: int,
    rows: int,
    columns: int,
    out: Floats,
    out_step: int,
    out_width: int,
) -> None:
    """out[c * out_step + r] = source[r * source_step + c], with zeros from `rows` to `out_width`.

    `out_width` may exceed `rows` only up to the next whole vector.
    """
    # Masked stores are slow, so where it can, the last block overlaps the one before it instead.
    last_row = rows - LANES if rows >= LANES and out_width == rows else rows
    last_column = columns - LANES if columns >= LANES else 0
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            r, c = min(row, last_row), min(column, last_column)
            block, target = at(source, r * source_step + c), at(out, c * out_step + r)
            if r + LANES <= rows and c + LANES <= columns:
                _whole_block(block, source_step, target, out_step)
            else:
                height, width = min(LANES, rows - r), min(LANES, columns - c)
                written = min(LANES, out_width - r)
                _edge_block(block, source_step, height, width, target, out_step, written)
