"""Cuts the products of `kernels.product` into tasks."""

from typing import NamedTuple

import numpy as np

from caffe_facade.backends.cpu.kernels import gemm as kernels
from caffe_facade.backends.cpu.kernels.epilogue import NO_EPILOGUE, EpilogueWords
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import PANEL_FLOATS, panel_starts
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.ops.loops import ceil_div

_PACKED_FLOATS = 49152  # The packed block's share of the L2 cache.
_DEPTH_BLOCK = 256
_WANTED_TASKS = 16
_MIN_ROWS = 192  # Fewer would not pay for packing the right factor again.
_MIN_PART_DEPTH = 1024  # Less would not pay for a private copy of the result.
_THIN = 32


class Factor(NamedTuple):
    """The fields of `kernels.Matrix`, in floats."""

    address: int
    across: int
    along: int
    segment_step: int = 0
    item_step: int = 0


class Product:
    """For each item, out (rows, columns) = a (rows, depth) times b (columns, depth) transposed.

    The depth may lie in several segments of one length.
    """

    def __init__(
        self, rows: int, columns: int, depth: int, items: int = 1, segments: int = 1
    ) -> None:
        self._rows, self._columns, self._items = rows, columns, items
        self._segment, self._depth = depth, depth * segments
        self._panels = panels = _panels(columns)
        # A narrow block can be deep, and the left factor's rows are then read in long runs.
        deepest = max(_DEPTH_BLOCK, _PACKED_FLOATS // panels[-1] // LANES * LANES)
        self._depth_block = min(self._depth, deepest)
        self._blocks = min(
            len(panels) - 1, ceil_div(panels[-1] * max(self._depth_block, 64), _PACKED_FLOATS)
        )
        wanted = ceil_div(_WANTED_TASKS, items * self._blocks)
        row_blocks = max(1, min(wanted, rows // _MIN_ROWS))
        self._row_block = kernels.ROW_STEP * ceil_div(rows, row_blocks * kernels.ROW_STEP)
        parts = min(ceil_div(wanted, row_blocks), self._depth // _MIN_PART_DEPTH)
        self._parts = max(1, parts) if segments > 1 else 1

    @property
    def workspace(self) -> int:
        """How many floats `launch` needs for its `spare`."""
        return self._parts * self._rows * self._columns if self._parts > 1 else 0

    def launch(
        self,
        program: ProgramBuilder,
        a: Factor,
        b: Factor,
        out: int,
        adds: bool = False,
        epilogue_words: EpilogueWords = NO_EPILOGUE,
        spare: int = 0,
    ) -> None:
        panels, is_split = self._panels, self._parts > 1
        block_panels = ceil_div(len(panels) - 1, self._blocks)
        layout = (
            *(self._rows, self._columns, self._depth, self._segment, self._parts, self._row_block),
            *(
                self._depth_block + -self._depth_block % LANES,
                self._blocks,
                len(panels) - 1,
                program.table(panels),
            ),
            program.table(np.arange(self._row_block) * a.across),
            program.table(np.arange(kernels.ROW_STEP)),
        )
        program.launch(
            kernels.product.address,
            self._items * self._parts * self._blocks * ceil_div(self._rows, self._row_block),
            *(*layout, *a, *b, spare if is_split else out, adds and not is_split, *epilogue_words),
            scratch=(self._depth_block + LANES) * (2 + block_panels * int(np.diff(panels).max())),
        )
        if is_split:
            launch_sum(program, spare, self._parts, self._rows * self._columns, out, adds)


def _panels(columns: int) -> list[int]:
    """Tall tiles read the packed block least often, but one vector is too narrow to be fast."""
    if PANEL_FLOATS > 3 * LANES:
        return panel_starts(columns)
    vectors = ceil_div(columns, LANES)
    return [*range(0, max(1, vectors - 1) * LANES, 2 * LANES), vectors * LANES]


def launch_gemm(
    program: ProgramBuilder,
    addresses: tuple[int, int, int],
    transposes: tuple[bool, bool],
    sizes: tuple[int, int, int],
    adds: bool,
    direct: bool,
) -> None:
    """out (m, n) = or += a (m, k) times b (k, n), where a and b may be stored transposed."""
    (a, b, out), (a_is_turned, b_is_turned), (m, n, k) = addresses, transposes, sizes
    if not m * n * k:
        launch_sum(program, out, 0, m * n, out, adds)
        return
    left = Factor(a, 1, m) if a_is_turned else Factor(a, k, 1)
    right = Factor(b, k, 1) if b_is_turned else Factor(b, 1, n)
    if b_is_turned and m < min(n, _THIN) and not direct:
        # The large factor is then the one that is read where it lies, in long runs.
        turned, result = program.workspaces(m * n, m * n)
        Product(n, m, k).launch(program, right, left, turned)
        launch_turn(program, turned, n, m, result if adds else out)
        if adds:
            launch_sum(program, result, 1, m * n, out, adds)
        return
    if a_is_turned and k > _THIN:
        left = Factor(program.workspace(m * k), k, 1)
        launch_turn(program, a, k, m, left.address)
    Product(m, n, k).launch(program, left, right, out, adds)


def launch_sum(
    program: ProgramBuilder, parts: int, count: int, size: int, out: int, adds: bool
) -> None:
    tasks = ceil_div(size, kernels.SUMMED_FLOATS)
    program.launch(kernels.sum_parts.address, tasks, parts, count, size, out, adds)


def launch_turn(program: ProgramBuilder, source: int, rows: int, columns: int, out: int) -> None:
    tasks = ceil_div(rows, kernels.TURNED_SIDE) * ceil_div(columns, kernels.TURNED_SIDE)
    program.launch(kernels.turn.address, tasks, source, rows, columns, out)
