"""One block of a matrix product, by BLAS."""

from typing import Any

from numba import float32, int64, types
from numba.core import cgutils

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    Floats,
    at,
    emit_call_address,
    primitive,
)

_PLAIN, _TRANSPOSED = ord("N"), ord("T")
_SIZES = types.UniTuple(int64, 5)
_MATRIX = types.Tuple((FLOATS, int64))


@primitive(types.void(int64, _SIZES, float32, _MATRIX, _MATRIX, float32, _MATRIX))
def _sgemm(
    builder: Any, address: Any, sizes: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any
) -> None:
    # Fortran takes everything by reference. On a little-endian machine an int64 in memory
    # also reads as the same int32 or char, whichever this BLAS was built for.
    def reference(value: Any) -> Any:
        return cgutils.alloca_once_value(builder, value)

    def matrix(pair: Any) -> list[Any]:
        pointer, step = cgutils.unpack_tuple(builder, pair)
        return [pointer, reference(step)]

    arguments = [reference(size) for size in cgutils.unpack_tuple(builder, sizes)]
    arguments += [reference(alpha), *matrix(a), *matrix(b), reference(beta), *matrix(c)]
    emit_call_address(builder, address, *arguments)


@Kernel
def gemm_block(
    task: int,
    scratch: Floats,
    sgemm: int,
    a: Floats,
    b: Floats,
    out: Floats,
    transpose_a: int,
    transpose_b: int,
    beta: float,
    m: int,
    n: int,
    k: int,
    block_rows: int,
    block_columns: int,
) -> None:
    down, across = divmod(task, (n + block_columns - 1) // block_columns)
    row, column = down * block_rows, across * block_columns
    left = (at(a, row), m) if transpose_a else (at(a, row * k), max(1, k))
    right = (at(b, column * k), max(1, k)) if transpose_b else (at(b, column), n)
    # BLAS is column-major, so it is asked for the transposed product: b' a'.
    sizes = (
        _TRANSPOSED if transpose_b else _PLAIN,
        _TRANSPOSED if transpose_a else _PLAIN,
        min(block_columns, n - column),
        min(block_rows, m - row),
        k,
    )
    _sgemm(sgemm, sizes, 1.0, right, left, beta, (at(out, row * n + column), n))
