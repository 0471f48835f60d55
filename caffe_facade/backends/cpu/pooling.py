"""Cuts a pooling into the tasks of its kernels."""

from dataclasses import astuple

import numpy as np

from caffe_facade.backends.cpu.kernels import max_pooling, pooling
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.ops.geometry import Pooling
from caffe_facade.ops.loops import ceil_div

_POOLED_PIXELS = 1024  # Of LANES planes at a time.
_BAND_FLOATS = 4096  # Of one plane, to stay in the L1 cache.
_TASK_PIXELS = 16384
_MAX_TAPS = 64  # Larger windows lie mostly in the border, or have few outputs.


def launch_max(program: ProgramBuilder, shape: Pooling, x: int, y: int, argmax: int) -> None:
    """An `argmax` of 0 stands for none."""
    taps = shape.kernel_height * shape.kernel_width
    if shape.stride_width > 2 or 2 * shape.out_width < LANES or taps > _MAX_TAPS:
        _launch_in_lanes(program, shape, x, y, argmax, argmax != 0, True)
        return
    pitch = LANES * ceil_div(
        shape.out_width + (shape.kernel_width - 1) // shape.stride_width, LANES
    )
    line = pitch * shape.stride_width
    band = min(shape.out_height, ceil_div(_BAND_FLOATS, line * shape.stride_height))
    bands = ceil_div(shape.out_height, band)
    share = ceil_div(_TASK_PIXELS, shape.height * shape.width) if bands == 1 else 1
    sizes = astuple(shape)
    layout = max_pooling.Layout._make((*sizes[:6], taps, *sizes[7:], pitch, band, share))
    rows, columns = np.indices((shape.kernel_height, shape.kernel_width))
    steps, halves = np.divmod(columns, shape.stride_width)
    offsets, pixels = rows * line + halves * pitch + steps, rows * shape.width + columns
    program.launch(
        max_pooling.max_pool.address,
        ceil_div(shape.planes, share) * bands,
        *(*layout, x, y, argmax, argmax != 0, program.table(offsets), program.table(pixels)),
        scratch=((band - 1) * shape.stride_height + shape.kernel_height) * line + LANES,
    )


def launch_average(program: ProgramBuilder, shape: Pooling, x: int, y: int) -> None:
    _launch_in_lanes(program, shape, x, y, 0, False, False)


def _launch_in_lanes(program: ProgramBuilder, shape: Pooling, *arguments: int) -> None:
    band = min(shape.out_height, ceil_div(_POOLED_PIXELS, shape.width * shape.stride_height))
    rows = min(shape.height, (band - 1) * shape.stride_height + shape.kernel_height)
    program.launch(
        pooling.pool.address,
        ceil_div(shape.planes, LANES) * ceil_div(shape.out_height, band),
        *(*arguments, program.table(astuple(shape)), band),
        scratch=(rows * shape.width + 2 * band * shape.out_width) * LANES,
    )


def launch_average_grad(program: ProgramBuilder, shape: Pooling, dy: int, dx: int) -> None:
    band = min(shape.height, ceil_div(_POOLED_PIXELS, shape.width))
    out_rows = min(shape.out_height, ceil_div(band + shape.kernel_height, shape.stride_height))
    program.launch(
        pooling.average_pool_grad.address,
        ceil_div(shape.planes, LANES) * ceil_div(shape.height, band),
        *(dy, dx, program.table(astuple(shape)), band),
        scratch=(band * shape.width + out_rows * shape.out_width) * LANES,
    )


def launch_over_planes(program: ProgramBuilder, kernel: int, shape: Pooling, *arrays: int) -> None:
    share = ceil_div(_TASK_PIXELS, shape.height * shape.width)
    tasks = ceil_div(shape.planes, share)
    program.launch(kernel, tasks, *arrays, program.table(astuple(shape)), share)
