"""The ops that only the layers of forks need, on the CPU."""

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.kernels import nms, resampling, roi_pooling
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.program import PackedWeights, ProgramBuilder, Workspace
from caffe_facade.ops.geometry import Detection, Regions, Taps
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import Array, FaultSite, HostArray, Resolver

_TASK_ELEMENTS = 16384


class ForkOps:
    _resolve: Resolver
    _program: ProgramBuilder

    def resample(self, taps: Taps, x: Array, *, out: Array) -> None:
        outer, _, inner = x.shape
        share = ceil_div(_TASK_ELEMENTS, taps.weights.size * inner)
        tables = map(self._program.table, taps.tables())
        sizes = outer, taps.in_size, taps.out_size, inner, share
        self._run(resampling.resample.address, ceil_div(outer, share), x, out, *tables, *sizes)

    def unpool(self, x: Array, mask: Array, *, out: Array) -> None:
        self._unpool(x, mask, out, is_backward=False)

    def unpool_grad(self, dy: Array, mask: Array, *, out: Array) -> None:
        self._unpool(out, mask, dy, is_backward=True)

    def _unpool(self, small: Array, mask: Array, large: Array, is_backward: bool) -> None:
        (planes, count), size = small.shape, large.shape[1]
        share = ceil_div(_TASK_ELEMENTS, size)
        arguments = small, mask, large, planes, count, size, share, is_backward
        self._run(resampling.unpool.address, ceil_div(planes, share), *arguments)

    def roi_bins(
        self,
        shape: Regions,
        rois: Array,
        scale: float,
        rounds_first: bool,
        fault: FaultSite,
        *,
        out: Array,
    ) -> None:
        self._run(roi_pooling.cut.address, 1, *shape, rois, out, scale, rounds_first, *fault)

    def roi_max_pool(
        self, shape: Regions, x: Array, bins: Array, *, out: Array, argmax: Array | None
    ) -> None:
        self._run(
            roi_pooling.maxima.address,
            shape.images * ceil_div(shape.channels, LANES),
            *(*shape, x, bins, out, argmax or 0, argmax is not None),
            scratch=(shape.height * shape.width + 2 * shape.rows * shape.columns) * LANES,
        )

    def roi_max_pool_grad(
        self, shape: Regions, dy: Array, bins: Array, argmax: Array, *, out: Array
    ) -> None:
        planes = shape.images * shape.channels
        self._run(roi_pooling.maxima_grad.address, planes, *shape, dy, bins, argmax, out)

    def roi_average_pool(self, shape: Regions, x: Array, bins: Array, *, out: Array) -> None:
        self._run(roi_pooling.means.address, shape.channels // shape.columns, *shape, x, bins, out)

    def roi_average_pool_grad(self, shape: Regions, dy: Array, bins: Array, *, out: Array) -> None:
        self._run(
            roi_pooling.means_grad.address, shape.images * shape.channels, *shape, dy, bins, out
        )

    def _run(self, kernel: int, tasks: int, *arguments: Array | float, scratch: int = 0) -> None:
        words = (self._resolve(a) if isinstance(a, Array) else a for a in arguments)
        self._program.launch(kernel, tasks, *words, scratch=scratch)


def suppress(
    settings: Detection, locations: HostArray, confidences: HostArray, priors: HostArray
) -> tuple[HostArray, NDArray[np.int64]]:
    """Non-maximum suppression, which runs on the host whatever the net's device.

    Returns scores and corners as (images, classes, 5, max_kept), and how many of each are set.
    """
    counts = np.empty((len(locations), settings.classes), np.int64)
    kept = np.empty((*counts.shape, 5, settings.max_kept), np.float32)
    addresses = (array.ctypes.data for array in (locations, confidences, priors, kept, counts))
    program = ProgramBuilder(Workspace(), Workspace(), PackedWeights())
    kernel = nms.suppress.address
    program.launch(kernel, counts.size, *settings, *addresses, scratch=2 * settings.priors)
    program.finish()()
    return kept, counts
