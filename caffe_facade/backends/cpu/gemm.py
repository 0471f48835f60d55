"""Cuts matrix products into panels and tasks, and packs and transposes their factors."""

from typing import Any, NamedTuple

import numpy as np

from caffe_facade.backends.cpu import loops
from caffe_facade.backends.cpu.kernels import gemm as kernels
from caffe_facade.backends.cpu.kernels import packing, tiles
from caffe_facade.backends.cpu.kernels.epilogue import ADD, STORE, Finish
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import PANEL, WIDEST
from caffe_facade.backends.cpu.memory import odd_lines
from caffe_facade.backends.cpu.program import ProgramBuilder, address_of, array_at
from caffe_facade.ops.loops import ceil_div, even_share
from caffe_facade.ops.protocol import Array

_PACKED_FLOATS = 65536  # The packed block's share of the L2 cache.
_DEPTH_BLOCK = 256
_WANTED_TASKS = 16
_MIN_ROWS = 384  # Fewer would not pay for packing the right factor again.
_MIN_PART_DEPTH = 768  # Less would not pay for a private copy of the result.
_SMALL_RESULT = 2**16
_STREAMED_FLOATS = 65536
_FEW_ROWS = 4
THIN = 32  # With fewer rows, reading the right factor takes longer than the arithmetic.
_TRANSPOSED_FLOATS = 8192  # By one task.


class Panels(NamedTuple):
    """The fields of `tiles.Columns`."""

    columns: int
    whole: int
    blocks: int

    @classmethod
    def of(cls, columns: int, block_columns: int) -> "Panels":
        whole, rest = divmod(columns, PANEL)
        if whole and 0 < rest <= WIDEST - PANEL:  # A tile of one vector is too narrow to be fast.
            whole -= 1
        count = whole + (columns > whole * PANEL)
        return cls(columns, whole, ceil_div(count, max(1, block_columns // PANEL))).with_blocks()

    def with_blocks(self, least: int = 1) -> "Panels":
        return self._replace(blocks=max(1, min(max(least, self.blocks), self.total)))

    @property
    def tail(self) -> int:
        return self.columns - self.whole * PANEL

    @property
    def total(self) -> int:
        return self.whole + (self.tail > 0)

    @property
    def padded(self) -> int:
        return ceil_div(self.columns, LANES) * LANES

    @property
    def widest_block(self) -> int:
        return min(self.padded, (ceil_div(self.total, self.blocks) - 1) * PANEL + WIDEST)

    def multiplier(self, finish: Finish, **options: Any) -> tuple[int, int]:
        """The fields of `tiles.Multiplier`. A kernel that no panel needs is not made."""
        whole, tail = (
            width and tiles.multiply.address(tile=tiles.Tile(width, finish, **options))
            for width in (self.whole and PANEL, self.tail)
        )
        return whole, tail


def packer(is_transposed: bool, is_bf16: bool = False) -> tuple[int, int]:
    """The fields of `packing.Packer`."""
    kernel = packing.pack.address(is_transposed=is_transposed, is_bf16=is_bf16)
    return kernel, packing.transpose.address(adds=False)


def launch_gemm(
    program: ProgramBuilder,
    a: Array,
    b: Array,
    out: Array,
    adds: bool,
    *,
    direct: bool = False,
    is_bf16: bool = False,
) -> None:
    """out (m, n) = or += a (m, k) times b (k, n). The factors may be transposed views."""
    (m, k), n = a.shape, b.shape[1]
    if not m * n * k:
        if not adds:
            loops.launch_clear(program, out)
    elif _is_transposed(b) and not _is_transposed(a) and m < min(n, THIN) and not direct:
        # The large factor is then the one that is read where it lies, in long runs. Memory limits
        # such a product, so rounding those floats to bf16 would gain nothing.
        with program.workspace(m * n) as (start,):
            turned = array_at(start, n, m)
            _launch_product(program, b.transpose(1, 0), a.transpose(1, 0), turned, False, False)
            loops.launch_copy(program, turned.transpose(1, 0), out, adds)
    else:
        _launch_product(program, a, b, out, adds, is_bf16, may_split=not direct)


def _is_transposed(matrix: Array) -> bool:
    return matrix.strides[1] != 1


def _rows(matrix: Array) -> tuple[int, int]:
    """The fields of `packing.Rows`, for the matrix as it is stored."""
    return address_of(matrix), matrix.strides[_is_transposed(matrix)]


def _launch_product(
    program: ProgramBuilder,
    a: Array,
    b: Array,
    out: Array,
    adds: bool,
    is_bf16: bool,
    may_split: bool = False,
) -> None:
    (m, k), n, transposes = a.shape, b.shape[1], (_is_transposed(a), _is_transposed(b))
    panels, row_block, depth_block, parts = _cut(m, n, k, transposes[0] or is_bf16, may_split)
    pitch = odd_lines(depth_block + 2 * LANES) * (transposes[0] or is_bf16)
    streams = transposes == (True, False)
    offsets = np.arange(kernels.STRIP) * (pitch or a.strides[0]) * (1 + is_bf16)
    with program.workspace(parts * m * n * (parts > 1)) as (partial,):
        finishes = ADD if adds and parts == 1 else STORE, ADD
        program.launch(
            kernels.product.address(transposes=transposes, is_bf16=is_bf16),
            parts * ceil_div(m, row_block) * panels.blocks,
            (m, row_block, panels, k, depth_block, parts, streams, pitch),
            (program.table(offsets), program.counting(1)),
            (_rows(a), _rows(b), (partial, n) if parts > 1 else _rows(out)),
            packer(transposes[1], is_bf16),
            panels.multiplier(finishes[0], is_bf16=is_bf16),
            panels.multiplier(finishes[k > depth_block], is_bf16=is_bf16),
            scratch=kernels.STRIP * pitch + (depth_block + 1) * panels.widest_block,
        )
        if parts > 1:
            loops.launch_sum(program, array_at(partial, parts, m, n), out, adds)


def _cut(m: int, n: int, k: int, is_copied: bool, may_split: bool) -> tuple[Panels, int, int, int]:
    """The panels, the rows and the depth of a block, and the parts. The shape alone decides."""
    if may_split and k >= 4 * _MIN_PART_DEPTH and m * n <= _SMALL_RESULT:
        # A task reads whole rows of both factors, which it can fetch ahead, and each only once.
        parts = 4 * min(_WANTED_TASKS // 4, k // (4 * _MIN_PART_DEPTH))
        return Panels.of(n, n + PANEL), m, min(_DEPTH_BLOCK, _STREAMED_FLOATS // (m + n)), parts
    # A narrow block can be deep, and the left factor's rows are then read in long runs.
    deepest = _DEPTH_BLOCK if is_copied else max(_DEPTH_BLOCK, _PACKED_FLOATS // max(n, LANES))
    depth_block = even_share(k, deepest)
    panels = Panels.of(n, _PACKED_FLOATS // max(depth_block, 64))
    # An even number of equal tasks keeps an even number of threads busy to the end.
    if panels.blocks > 1 or m < 2 * _MIN_ROWS:
        panels = panels.with_blocks(panels.blocks + panels.blocks % 2)
    wanted = ceil_div(_WANTED_TASKS, panels.blocks)
    row_blocks = max(1, min(wanted, m // _MIN_ROWS))
    parts = min(ceil_div(wanted, row_blocks), k // _MIN_PART_DEPTH) if may_split else 1
    return panels, 2 * ceil_div(m, 2 * row_blocks), depth_block, max(1, parts)


def launch_pack(
    program: ProgramBuilder, matrices: Array, panels: Panels, out: int, is_bf16: bool = False
) -> None:
    """Each of a stack of right factors, (count, depth, columns), in turn."""
    (count, depth, _), first = matrices.shape, matrices[0]
    is_transposed, words = _is_transposed(first), ceil_div(depth, 1 + is_bf16)
    program.launch(
        packing.pack_matrices.address(is_transposed=is_transposed),
        count * panels.blocks,
        (packer(is_transposed, is_bf16), _rows(first), matrices.strides[0], depth, panels),
        (out, words, words * panels.padded),
        scratch=(depth + 1) * panels.widest_block * is_bf16,
    )


def launch_transpose(
    program: ProgramBuilder, source: int, sizes: tuple[int, ...], out: int
) -> None:
    """Each of a stack of dense matrices: `sizes` are their count, rows and columns."""
    count, rows, columns = sizes
    kernel, shorter = packing.transpose.address(adds=False), min(rows, columns)
    if shorter <= _FEW_ROWS:  # Most of each square block would be empty.
        kernel = packing.interleave.address(few=shorter, undoes=columns < rows)
    sides = (min(shorter, 64), _TRANSPOSED_FLOATS // min(shorter, 64))[
        :: -1 if columns < rows else 1
    ]
    height, width = (
        LANES * even_share(ceil_div(size, LANES), ceil_div(most, LANES))
        for size, most in zip((rows, columns), sides, strict=True)
    )
    tasks = count * ceil_div(rows, height) * ceil_div(columns, width)
    arguments = kernel, source, rows, columns, out, height, width
    program.launch(packing.transpose_matrices.address(), tasks, arguments)
