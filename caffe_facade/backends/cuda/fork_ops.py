"""The ops that only the layers of forks need, on a GPU."""

from abc import ABC, abstractmethod

from caffe_facade.backends.cuda.program import Argument, ProgramBuilder
from caffe_facade.ops.geometry import Regions, Taps
from caffe_facade.ops.protocol import Array, FaultSite


class ForkOps(ABC):
    _program: ProgramBuilder

    @abstractmethod
    def _launch(self, file: str, name: str, threads: int, *arguments: Array | Argument) -> None: ...

    def resample(self, taps: Taps, x: Array, *, out: Array) -> None:
        tables, sizes = map(self._program.table, taps.tables()), (taps.in_size, *out.shape[1:])
        self._launch("resampling", "resample", out.size, x, out, *tables, out.size, *sizes)

    def unpool(self, x: Array, mask: Array, *, out: Array) -> None:
        self._launch("resampling", "clear_claims", out.size, out, out.size)
        self._launch("resampling", "claim_places", x.size, mask, out, *x.shape, out.shape[1])
        self._launch("resampling", "fill_places", out.size, x, out, out.size)

    def unpool_grad(self, dy: Array, mask: Array, *, out: Array) -> None:
        self._launch("resampling", "unpool_grad", out.size, dy, mask, out, *out.shape, dy.shape[1])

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
        options = scale, rounds_first, fault.status, float(fault.code)
        self._launch("roi_pooling", "cut", shape.rois, shape, rois, out, *options)

    def roi_max_pool(
        self, shape: Regions, x: Array, bins: Array, *, out: Array, argmax: Array | None
    ) -> None:
        self._launch("roi_pooling", "maxima", out.size, shape, x, bins, out, argmax or 0)

    def roi_max_pool_grad(
        self, shape: Regions, dy: Array, bins: Array, argmax: Array, *, out: Array
    ) -> None:
        self._launch("roi_pooling", "maxima_grad", out.size, shape, dy, bins, argmax, out)

    def roi_average_pool(self, shape: Regions, x: Array, bins: Array, *, out: Array) -> None:
        self._launch("roi_pooling", "means", out.size, shape, x, bins, out)

    def roi_average_pool_grad(self, shape: Regions, dy: Array, bins: Array, *, out: Array) -> None:
        self._launch("roi_pooling", "means_grad", out.size, shape, dy, bins, out)
