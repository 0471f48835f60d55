"""Winograd convolution on channels-last images, generated for the matrices of one size of tile.

Transformed, a tile has some *points*, each of which is a plain matrix product over channels. Each
transform goes down a tile's columns into scratch, and then across its rows.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.compiler import Generated
from caffe_facade.backends.cpu.kernels.emitter import (
    Int,
    Pointer,
    Real,
    Table,
    least,
    loop,
    select,
    when,
)
from caffe_facade.backends.cpu.kernels.epilogue import Finish, matrix_words
from caffe_facade.backends.cpu.kernels.packing import Rows, each_panel
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.tiles import (
    LINE,
    PANEL,
    Ahead,
    Columns,
    Left,
    Multiplier,
    Target,
)

Matrix = tuple[tuple[float, ...], ...]
Matrices = tuple[Matrix, Matrix]  # For going down, and across.
SPREAD_CHANNELS = 80  # At a time: the L1 cache holds a tile of them, in an odd number of lines.
FILTER_INPUTS = 16  # Those whose filters are transposed at a time.
GRAD_ROWS = 3 * LANES  # Input channels at a time in a weight gradient.


class Grid(NamedTuple):
    """An image's size, and its tiles along each axis."""

    height: Int
    width: Int
    rows: Int
    columns: Int

    def corner(self, tile: Int, steps: Sequence[int]) -> tuple[Int, Int, Int]:
        """The image, row and column at which a tile begins."""
        rest, column = divmod(tile, self.columns)
        image, row = divmod(rest, self.rows)
        return image, row * steps[0], column * steps[1]


class Source(NamedTuple):
    """Some channels of a batch, with a row for each pixel."""

    pixels: Rows
    channels: Int
    grid: Grid
    top_pad: Int
    left_pad: Int
    zeros: Pointer  # They stand for any pixel of the padding.


class Tiles(NamedTuple):
    """Tiles `first` to `stop`, transformed. A task takes a `share` of them."""

    start: Pointer
    first: Int
    stop: Int
    share: Int
    point_step: Int
    tile_step: Int
    places: Table  # Of each vector of channels.

    def of(self, number: Int) -> tuple[Int, Int]:
        first = self.first + number * self.share
        return first, least(self.stop, first + self.share)


class Input(NamedTuple):
    """Either an earlier launch has transformed the tiles, or each thread does those it needs."""

    tiles: Tiles
    source: Source
    spreader: Int
    own_floats: Int  # Of a thread's copy. It is 0 if there is none.

    def transformed(self, number: Int, scratch: Pointer) -> tuple[Pointer, Pointer]:
        """Where that share's first tile is, and the rest of the scratch."""
        (first, _), memo, own = self.tiles.of(number), scratch.as_table(), scratch + LINE
        is_own, rest = self.own_floats > 0, own + self.own_floats
        with when(is_own & ~memo[0].equals(number)):
            self.spreader.call(0, rest, self.source, self.tiles._replace(start=own, first=first))
            memo[0] = number
        shared = self.tiles.start + (first - self.tiles.first) * self.tiles.tile_step
        return select(is_own, own, shared), rest


@Generated
def spread(
    task: Int,
    scratch: Pointer,
    x: Source,
    out: Tiles,
    *,
    matrices: Matrices,
    steps: tuple[int, int],
    is_ragged: bool,
) -> None:
    """Tiles lie `steps` apart in the image. Lanes without a channel get zeros."""
    (down, across), (height, width) = matrices, (len(matrix[0]) for matrix in matrices)
    halfway = Rows(scratch, Int.of(width * SPREAD_CHANNELS))
    for tile in loop(*out.of(task)):
        image, top, left = x.grid.corner(tile, steps)
        top, left = top - x.top_pad, left - x.left_pad
        result = out.start + (tile - out.first) * out.tile_step
        for first in loop(0, x.channels, SPREAD_CHANNELS):
            count = least(x.channels - first, SPREAD_CHANNELS)
            for j in loop(0, width):
                column = [_pixel(x, image, top + i, left + j) + first for i in range(height)]
                for c in loop(0, count, LANES):
                    for pixel in column:  # For the next tile.
                        (pixel + c + x.pixels.step * steps[1]).prefetch(cache=2)
                    values = [
                        (pixel + c).load(count - c if is_ragged else None) for pixel in column
                    ]
                    for i, value in enumerate(_times(down, values)):
                        halfway.at(i, j * SPREAD_CHANNELS + c).store(value)
            for row in loop(0, len(down)):
                for c in loop(0, count, LANES):
                    values = [halfway.at(row, c + j * SPREAD_CHANNELS).load() for j in range(width)]
                    points = Rows(result + out.places[(first + c) // LANES], out.point_step)
                    for k, value in enumerate(_times(across, values)):
                        points.at(row * len(across) + k, 0).store(value)


def _pixel(x: Source, image: Int, row: Int, column: Int) -> Pointer:
    is_inside = (row >= 0) & (row < x.grid.height) & (column >= 0) & (column < x.grid.width)
    pixel = x.pixels.at((image * x.grid.height + row) * x.grid.width + column, 0)
    return select(is_inside, pixel, x.zeros)


@Generated
def gather(
    _: Int,
    scratch: Pointer,
    sums: Rows,
    first: Int,
    stop: Int,
    channel: Int,
    channels: Int,
    grid: Grid,
    words: Table,
    *,
    matrices: Matrices,
    finish: Finish,
    is_ragged: bool,
) -> None:
    """From sums to outputs. A tile's row of `sums` is (points, channels padded to vectors)."""
    (down, across), padded = matrices, channels.parts_of(LANES) * LANES
    halfway = Rows(scratch, padded * len(across[0]))
    origin = finish.origin(words).moved(0, channel)
    for tile in loop(first, stop):
        image, top, left = grid.corner(tile, (len(down), len(across)))
        points = Rows(sums.at(tile - first, 0), halfway.step)
        for j in loop(0, halfway.step, LANES):
            for i, value in enumerate(_times(down, _column(points, j, len(down[0])))):
                halfway.at(i, j).store(value)
        for row in loop(0, least(grid.height - top, len(down))):
            pixel = (image * grid.height + top + row) * grid.width + left
            for c in loop(0, channels, LANES):
                values = _column(Rows(halfway.at(row, 0), padded), c, len(across[0]))
                corner = origin.moved(pixel, c)
                store = corner.storer(channels - c if is_ragged else None)
                for k, value in enumerate(_times(across, values)):
                    corner.moved(k + 2 * len(across), 0).prefetch()
                    with when(left + k < grid.width):
                        store(k, value)


def _column(matrix: Rows, column: Int, rows: int) -> list[Real]:
    return [matrix.at(row, column).load() for row in range(rows)]


class Filters(NamedTuple):
    """One group's weights, and the kernels that transform and transpose them."""

    start: Pointer
    inputs: Int
    outputs: Columns
    points: Int
    transformer: Int
    transposer: Int

    def point_step(self, panels: Int, tail: Int) -> Int:
        """In a block: an odd number of lines, so that points do not compete for cache sets."""
        floats = (panels * PANEL + tail.parts_of(LANES) * LANES) * self.inputs
        return (floats.parts_of(2 * LINE) * 2 + 1) * LINE


@Generated
def transform_filters(
    block: Int,
    scratch: Pointer,
    f: Filters,
    out: Pointer,
    block_step: Int,
    *,
    matrices: Matrices,
    is_transposed: bool,
) -> None:
    """A block becomes (points, panels). If transposed, the weights' first axis is the inputs."""
    (down, across), (height, width) = matrices, (len(matrix[0]) for matrix in matrices)
    taps, (first, panels, tail) = height * width, f.outputs.block(block)
    weights = Rows(f.start, (f.outputs.width if is_transposed else f.inputs) * taps)
    for column, count, padded in each_panel(panels, tail):
        points = Rows(out + block * block_step + column * f.inputs, f.point_step(panels, tail))
        staged = Rows(scratch, padded)
        for start in loop(0, f.inputs, FILTER_INPUTS):
            inputs = least(f.inputs - start, FILTER_INPUTS)
            if is_transposed:
                for i in loop(0, inputs):
                    source = Rows(weights.at(start + i, (first + column) * taps), Int.of(taps))
                    target = staged.corner(i * taps, 0)
                    f.transposer.call(0, scratch, source, count, taps, target, padded)
            else:
                source = weights.corner(first + column, start * taps)
                f.transposer.call(0, scratch, source, count, inputs * taps, staged, padded)
            for i in loop(0, inputs):
                if is_transposed:
                    following = weights.at(start + FILTER_INPUTS + i, (first + column) * taps)
                else:
                    following = weights.at(first + column + i, (start + FILTER_INPUTS) * taps)
                for line in range(0, max(PANEL, FILTER_INPUTS) * taps, LINE):
                    (following + line).prefetch(cache=2)
                for c in loop(0, padded, LANES):
                    values = _column(staged.corner(i * taps, 0), c, taps)
                    for point, value in enumerate(_both_ways(down, across, values)):
                        points.at(point, (start + i) * padded + c).store(value)


@Generated
def forward(
    task: Int,
    scratch: Pointer,
    x: Input,
    offsets: Table,
    f: Filters,
    packed: Pointer,
    block_step: Int,
    multiply: Multiplier,
    counting: Table,
    sum_step: Int,
    gatherer: Int,
    grid: Grid,
    channel: Int,
    words: Table,
    *,
    is_packed: bool,
) -> None:
    """A block of outputs for a share of the tiles, each of which has `sum_step` floats of sums."""
    number, block = divmod(task, f.outputs.blocks)
    (first, stop), (column, panels, tail) = x.tiles.of(number), f.outputs.block(block)
    start, scratch = x.transformed(number, scratch)
    sums, spare = Rows(scratch, sum_step), scratch + x.tiles.share * sum_step
    filters = Rows(packed + block * block_step if is_packed else spare, f.point_step(panels, tail))
    if not is_packed:
        f.transformer.call(block, spare + block_step, f, spare, 0)
    count, padded = stop - first, tail.parts_of(LANES) * LANES
    width, tiles = panels * PANEL + padded, Rows(start, x.tiles.point_step)
    for point in loop(0, f.points):
        left = Left(tiles.at(point, 0), offsets, count, counting, Int.of(1), f.inputs, Int.of(1))
        out = Target(matrix_words(sums.start, sums.step), Int.of(0), point * width)
        ahead = (
            Ahead(x.at(point + 1, 0), n * f.inputs) for x, n in [(tiles, count), (filters, width)]
        )
        multiply(left, filters.at(point, 0), panels, padded, out, *ahead)
    channels = channel + column, panels * PANEL + tail
    gatherer.call(0, spare, sums, first, stop, channels, grid, words)


@Generated
def weight_grad(
    task: Int,
    scratch: Pointer,
    x: Input,
    dy: Source,
    spreader: Int,
    lanes: Table,
    f: Filters,
    multiply: Multiplier,
    counting: Table,
    grad_step: Int,
    sum_step: Int,
    *,
    matrices: Matrices,
) -> None:
    """A panel of outputs. Each share of the tiles has a whole gradient, from `f.start` on.

    x is in blocks of GRAD_ROWS channels, and `lanes` are the places of plain vectors.
    """
    (down, across), (number, block) = matrices, divmod(task, f.outputs.blocks)
    (first, stop), (column, panels, tail) = x.tiles.of(number), f.outputs.block(block)
    transformed, scratch = x.transformed(number, scratch)
    taps, outputs, padded = (
        len(down) * len(across),
        panels * PANEL + tail,
        tail.parts_of(LANES) * LANES,
    )
    width, count = panels * PANEL + padded, stop - first
    grads = Rows(scratch, grad_step)
    sums = Rows(grads.at(f.points, 0), sum_step)
    staged = Rows(sums.at(GRAD_ROWS, 0), width)
    some = dy._replace(pixels=dy.pixels.corner(0, column), channels=outputs)
    spreader.call(0, sums.start, some, Tiles(scratch, first, stop, count, grad_step, width, lanes))
    result = Rows(f.start, f.inputs * taps).corner(number * f.outputs.width + column, 0)
    for start in loop(0, f.inputs, GRAD_ROWS):
        rows = least(f.inputs - start, GRAD_ROWS)
        tiles = Rows(transformed + x.tiles.places[start // LANES], x.tiles.point_step)
        for point in loop(0, f.points):
            left = Left(
                tiles.at(point, 0), counting, rows, counting, Int.of(1), count, x.tiles.tile_step
            )
            out = Target(matrix_words(sums.start, sums.step), Int.of(0), point * width)
            ahead = Ahead(tiles.at(point + 1, 0), count * GRAD_ROWS)
            multiply(left, grads.at(point, 0), panels, padded, out, ahead)
        for i in loop(0, rows):
            for line in range(0, GRAD_ROWS * taps, LINE):
                result.at(i, start * taps + line).prefetch()
            for c in loop(0, width, LANES):
                values = _column(Rows(sums.at(i, 0), width), c, len(down[0]) * len(across[0]))
                for tap, value in enumerate(_both_ways(down, across, values)):
                    staged.at(i * taps + tap, c).store(value)
        target = result.corner(0, start * taps)
        f.transposer.call(0, scratch, staged, rows * taps, outputs, target, rows * taps)


def _both_ways(down: Matrix, across: Matrix, values: Sequence[Real]) -> list[Real]:
    """Both the values and the results are a matrix, row by row."""
    width = len(across[0])
    columns = [_times(down, values[j::width]) for j in range(width)]
    return [value for row in zip(*columns, strict=True) for value in _times(across, row)]


def _times(rows: Matrix, values: Sequence[Real]) -> list[Real]:
    """A matrix times a column. The points come in pairs ±p, which share their work."""
    matrix, x = np.array(rows), list(values)
    for j, k in _alike_but_for_signs(matrix.T):
        x[j], x[k] = x[j] + x[k], x[j] - x[k]
        first, second = matrix[:, j].copy(), matrix[:, k].copy()
        matrix[:, j], matrix[:, k] = (first + second) / 2, (first - second) / 2
    y: dict[int, Real] = {}
    for i, k in _alike_but_for_signs(matrix):
        even, odd = (_combination((matrix[i] + sign * matrix[k]) / 2, x) for sign in (1, -1))
        y[i], y[k] = even + odd, even - odd
    return [y[i] if i in y else _combination(row, x) for i, row in enumerate(matrix)]


def _alike_but_for_signs(rows: NDArray[np.float64]) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for i, k in combinations(range(len(rows)), 2):
        is_free = not any(i in pair or k in pair for pair in pairs)
        if is_free and np.count_nonzero(rows[i]) > 1 and np.array_equal(abs(rows[i]), abs(rows[k])):
            pairs.append((i, k))
    return pairs


def _combination(weights: NDArray[np.float64], values: Sequence[Real]) -> Real:
    terms = [(weight, x) for weight, x in zip(weights.tolist(), values, strict=True) if weight]
    total = None
    for weight, x in sorted(terms, key=lambda term: term[0] != 1):
        if total is None:
            total = x if weight == 1 else x * weight
        elif abs(weight) == 1:
            total = total + x if weight > 0 else total - x
        else:
            total = x.fma(weight, total)
    return Real.of(0) if total is None else total
