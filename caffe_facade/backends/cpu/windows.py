"""Works out the taps of each window for `kernels.windows`, and cuts a walk over them into tasks."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.kernels.windows import Span
from caffe_facade.backends.cpu.program import ProgramBuilder, Words
from caffe_facade.ops.loops import ceil_div, even_share

_TASK_FLOATS, _MIN_TASK_FLOATS = 16384, 4096
_MIN_TASKS = 8


class Series(NamedTuple):
    """For each result, numbers that are evenly spaced."""

    firsts: NDArray[np.int64]
    step: int

    def times(self, factor: int) -> "Series":
        return Series(self.firsts * factor, self.step * factor)


class Taps(NamedTuple):
    """Along one axis, those of each result that lie inside the source."""

    source_size: int
    counts: NDArray[np.int64]
    sources: Series
    numbers: Series  # In the kernel.


class Sliding(NamedTuple):
    """How windows slide along one axis."""

    size: int
    out_size: int
    kernel: int
    stride: int
    pad: int
    dilation: int = 1

    def taps(self, is_backward: bool) -> Taps:
        """Backward, each input is a result, and gathers from the outputs whose windows hold it."""
        size, out_size, kernel, stride, pad, dilation = self
        if not is_backward:
            corners = np.arange(out_size) * stride - pad
            firsts = np.maximum(0, -(corners // dilation))
            counts = np.minimum(kernel, -((corners - size) // dilation)) - firsts
            return Taps(
                size, counts, Series(corners + firsts * dilation, dilation), Series(firsts, 1)
            )
        # The outputs for which place - output * stride is a multiple of the dilation.
        places, common = np.arange(size) + pad, gcd(stride, dilation)
        step, lowest = (
            dilation // common,
            np.maximum(0, -(((kernel - 1) * dilation - places) // stride)),
        )
        firsts = lowest + (places // common * pow(stride // common, -1, step) - lowest) % step
        counts = (np.minimum(out_size - 1, places // stride) - firsts) // step + 1
        numbers = Series((places - firsts * stride) // dilation, -stride // common)
        return Taps(out_size, counts * (places % common == 0), Series(firsts, step), numbers)


def span_of(channels: int, most: int = 4) -> Span:
    """The fewest loads, if going through a window's taps costs as much as two vectors."""
    if channels <= most * LANES:
        return Span(channels, is_ragged=False)
    vectors = min(range(1, most + 1), key=lambda n: ceil_div(channels, n * LANES) * (n + 2))
    return Span(vectors * LANES, channels % (vectors * LANES) > 0)


class Walk:
    def __init__(
        self,
        images: int,
        channels: int,
        axes: Sequence[Taps],
        tags: Sequence[Series],
        least_floats: int = 0,
    ) -> None:
        """A task makes `share` rows of results, and at least so many floats."""
        self._images, self._channels, self._axes, self._tags = images, channels, axes, tags
        self._rows, row_floats = images * len(axes[0].counts), len(axes[1].counts) * channels
        most = min(_TASK_FLOATS // row_floats, self._rows // _MIN_TASKS)
        least = max(least_floats, _MIN_TASK_FLOATS) // row_floats
        self.share = even_share(self._rows, max(1, most, least))

    @property
    def tasks(self) -> int:
        return ceil_div(self._rows, self.share)

    def fields(self, program: ProgramBuilder) -> Words:
        """Those of `kernels.windows.Walk`."""
        (rows, columns), axes = self._axes, []
        steps = columns.source_size * self._channels, self._channels
        for taps, step, tag in zip(self._axes, steps, self._tags, strict=True):
            offsets = taps.sources.times(step)
            table = program.table(np.stack([taps.counts, offsets.firsts, tag.firsts], 1))
            axes.append((len(taps.counts), table, offsets.step, tag.step))
        return self._images, self._channels, rows.source_size * steps[0], self.share, axes
