"""A depthwise convolution with the 1x1 one that alone reads it.

The first is limited by memory and the second by arithmetic. Together, the image between them stays
in the cache, and the next band of the input arrives while a band is multiplied.
"""

from math import prod

import numpy as np

from caffe_facade.backends.cpu import threads
from caffe_facade.backends.cpu.convolutions.depthwise import Depthwise
from caffe_facade.backends.cpu.convolutions.direct import Direct
from caffe_facade.backends.cpu.convolutions.output import Output
from caffe_facade.backends.cpu.kernels import depthwise as kernels
from caffe_facade.backends.cpu.kernels.tiles import LINE
from caffe_facade.backends.cpu.program import ProgramBuilder, words_of
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array

_BAND_FLOATS = 2**16
_MIN_BAND_PIXELS = 48  # Fewer would not pay for reading the second one's filters.


def launch_separable(
    program: ProgramBuilder,
    x: int,
    shapes: tuple[Convolution, Convolution],
    weights: tuple[Array, Array],
    outputs: tuple[Output, Output],
    is_bf16: bool,
) -> None:
    """The first output has one array, whose address is ignored."""
    shape, count = shapes[0], threads.thread_count()
    (height, width), channels = shape.out_size, shape.groups
    rows, pixels = shape.images * height, shape.images * height * width
    least = min(rows, ceil_div(_MIN_BAND_PIXELS, width))
    most = max(least, min(rows, _BAND_FLOATS // (width * channels)))
    # The tallest of the bands that leave the busiest thread the fewest rows.
    band = min(
        range(most, max(least, most // 2) - 1, -1), key=lambda n: n * ceil_div(rows, n * count)
    )
    band = max(least, min(band, ceil_div(rows, count)))
    depthwise, pointwise = Depthwise(program, shape), Direct(program, shapes[1], is_bf16)
    between = outputs[0]._replace(finish=outputs[0].finish._replace(is_narrow=is_bf16))
    with (
        depthwise.into_scratch(x, weights[0], between, band) as (kernel, arguments),
        pointwise.packed_filters(weights[1]) as (packed, panels),
    ):
        panels = panels.with_blocks(ceil_div(count, ceil_div(rows, band)))
        program.launch(
            kernels.separable.address(),
            ceil_div(rows, band) * panels.blocks,
            (kernel, program.table(words_of(arguments))),
            (x, prod(shape.in_size) * channels * band // height, shape.in_size[1] * channels),
            (pixels, band * width, pointwise.depth),
            program.table(np.arange(band * width) * channels),
            (panels, packed, pointwise.multiplier(panels, outputs[1].finish)),
            program.table(outputs[1].words),
            scratch=LINE + band * width * channels,
        )
