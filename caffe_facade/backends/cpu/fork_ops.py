"""The ops that only the layers of forks need, on the CPU."""

from caffe_facade.backends.cpu.kernels import regions, resampling
from caffe_facade.backends.cpu.kernels.primitives import LANES
from caffe_facade.backends.cpu.program import ProgramBuilder
from caffe_facade.backends.geometry import Regions
from caffe_facade.backends.loops import ceil_div
from caffe_facade.backends.protocol import Array, FaultSite, Resolver
from caffe_facade.backends.taps import Taps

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

    def cut_regions(
        self,
        shape: Regions,
        rois: Array,
        scale: float,
        rounds_first: bool,
        fault: FaultSite,
        *,
        out: Array,
    ) -> None:
        self._run(regions.cut.address, 1, *shape, rois, out, scale, rounds_first, *fault)

    def region_maxima(
        self, shape: Regions, x: Array, bins: Array, *, out: Array, places: Array | None
    ) -> None:
        self._run(
            regions.maxima.address,
            shape.images * ceil_div(shape.channels, LANES),
            *(*shape, x, bins, out, places or 0, places is not None),
            scratch=(shape.height * shape.width + 2 * shape.rows * shape.columns) * LANES,
        )

    def region_maxima_grad(
        self, shape: Regions, dy: Array, bins: Array, places: Array, *, out: Array
    ) -> None:
        planes = shape.images * shape.channels
        self._run(regions.maxima_grad.address, planes, *shape, dy, bins, places, out)

    def region_means(self, shape: Regions, x: Array, bins: Array, *, out: Array) -> None:
        self._run(regions.means.address, shape.channels // shape.columns, *shape, x, bins, out)

    def region_means_grad(self, shape: Regions, dy: Array, bins: Array, *, out: Array) -> None:
        self._run(regions.means_grad.address, shape.images * shape.channels, *shape, dy, bins, out)

    def _run(self, kernel: int, tasks: int, *arguments: Array | float, scratch: int = 0) -> None:
        words = (self._resolve(a) if isinstance(a, Array) else a for a in arguments)
        self._program.launch(kernel, tasks, *words, scratch=scratch)
