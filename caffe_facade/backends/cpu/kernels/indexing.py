"""Moves rows by their indices, and finds the indices of the greatest values."""

import math

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import Floats, at, clear, subroutine


@subroutine
def _row(index: float, rows: int) -> int:
    """An index truncated towards zero, or -1 if it is out of range or NaN."""
    return int(index) if -1 < index < rows and rows > 0 else -1


@Kernel
def check_indices(
    task: int, scratch: Floats, indices: Floats, count: int, rows: int, status: Floats, code: int
) -> None:
    """One task, so that the fault reported is the first in the batch."""
    faults = 0
    for i in range(count):
        faults += not -1 < indices[i] < rows
    for i in range(count if faults or not rows else 0):
        if _row(indices[i], rows) < 0 and status[0] == 0:
            status[0], status[1], status[2] = code, indices[i], rows


@Kernel
def gather(
    task: int,
    scratch: Floats,
    table: Floats,
    indices: Floats,
    out: Floats,
    rows: int,
    width: int,
    count: int,
    share: int,
) -> None:
    for i in range(task * share, min(count, (task + 1) * share)):
        row, target = _row(indices[i], rows), at(out, i * width)
        if row < 0:
            clear(target, width)
        else:
            for column in range(width):
                target[column] = table[row * width + column]


@Kernel
def scatter_add(
    task: int,
    scratch: Floats,
    terms: Floats,
    indices: Floats,
    table: Floats,
    rows: int,
    width: int,
    count: int,
    tasks: int,
) -> None:
    """Each row of the table belongs to one task, which adds its terms in their order."""
    for i in range(count):
        row = _row(indices[i], rows)
        if row >= 0 and row % tasks == task:
            for column in range(width):
                table[row * width + column] += terms[i * width + column]


@Kernel
def top_k(
    task: int,
    scratch: Floats,
    x: Floats,
    out: Floats,
    argmax: Floats,
    positions: int,
    share: int,
    length: int,
    inner: int,
    k: int,
) -> None:
    """Each round finds the greatest (value, place) below that of the round before."""
    for position in range(task * share, min(positions, (task + 1) * share)):
        outer, offset = divmod(position, inner)
        values = at(x, outer * length * inner + offset)
        limit, limit_place = math.inf, length
        for rank in range(k):
            best, place = -math.inf, 0
            for i in range(length):
                value = math.inf if math.isnan(values[i * inner]) else values[i * inner]
                if value >= best and (value < limit or (value == limit and i < limit_place)):
                    best, place = value, i
            slot = (outer * k + rank) * inner + offset
            out[slot], argmax[slot] = values[place * inner], place
            limit, limit_place = best, place
