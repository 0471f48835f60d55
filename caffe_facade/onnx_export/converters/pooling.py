"""Pooling. Caffe's rounding is spelled out as padding, since runtimes disagree on `ceil_mode`."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.deploy.options import pooling_method
from caffe_facade.onnx_export.builder import DOUBLE, FLOAT, INT64, Size, Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.ops.geometry import Pooling
from caffe_facade.proto.caffe_pb2 import TRAIN, LayerParameter

_LOWEST = float(np.finfo(np.float32).min)


class _Axis(NamedTuple):
    size: int
    windows: int
    kernel: int
    stride: int
    pad: int

    @property
    def starts(self) -> NDArray[Any]:
        return np.arange(self.windows) * self.stride - self.pad

    @property
    def empty(self) -> int:
        """How many windows begin past the image, which a stride above the kernel can cause."""
        return int((self.starts >= self.size).sum())

    @property
    def end_pad(self) -> int:
        return max(self.pad, int(self.starts[-1 - self.empty]) + self.kernel - self.size)

    @property
    def spans(self) -> list[int]:
        """Caffe's divisors, which count its padding but not the overhang beyond that."""
        return [min(self.kernel, self.size + self.pad - start) for start in self.starts]


class _Windows(ABC):
    """Pools over the last two of four axes."""

    _is_global: bool

    def __init__(self, w: Pooling) -> None:
        rows = _Axis(w.height, w.out_height, w.kernel_height, w.stride_height, w.pad_height)
        columns = _Axis(w.width, w.out_width, w.kernel_width, w.stride_width, w.pad_width)
        self._axes = rows, columns

    @abstractmethod
    def _end_pads(self) -> list[int]: ...

    @abstractmethod
    def _area(self, x: Value) -> Size: ...

    @abstractmethod
    def _add_empty(self, x: Value, y: Value, fill: float) -> Value:
        """Add the windows that begin past the image, which ONNX does not allow."""

    @abstractmethod
    def _has_empty(self) -> bool: ...

    @abstractmethod
    def _correct_divisors(self, x: Value, y: Value) -> Value:
        """From means over whole kernels to Caffe's, which leave out the overhang."""

    @property
    def _attributes(self) -> dict[str, list[int]]:
        return {
            "kernel_shape": [axis.kernel for axis in self._axes],
            "strides": [axis.stride for axis in self._axes],
            "pads": [axis.pad for axis in self._axes] + self._end_pads(),
        }

    def pool(self, method: str, x: Value) -> Value:
        return _by_method(method, x, self._maximum, self._average)

    def maximum_and_mask(self, x: Value) -> list[Value]:
        y, places = x.builder.ops("MaxPool", [x], 2, **self._attributes)
        # ONNX counts places through the whole batch, and Caffe within a plane.
        mask = places.op("Mod", self._area(x)).cast(FLOAT)
        return [self._add_empty(x, y, _LOWEST), self._add_empty(x, mask, -1.0)]

    def _maximum(self, x: Value) -> Value:
        if self._is_global:
            return x.op("GlobalMaxPool")
        return self._add_empty(x, x.op("MaxPool", **self._attributes), _LOWEST)

    def _average(self, x: Value) -> Value:
        if self._is_global:
            return x.op("GlobalAveragePool")
        if not (any(axis.pad for axis in self._axes) or self._has_empty()):
            return x.op("AveragePool", **self._attributes)
        y = x.op("AveragePool", count_include_pad=1, **self._attributes)
        return self._correct_divisors(x, self._add_empty(x, y, 0.0))


class _FixedWindows(_Windows):
    """For the size that the net has now."""

    def __init__(self, w: Pooling) -> None:
        super().__init__(w)
        self._is_global = all((a.kernel, a.pad) == (a.size, 0) for a in self._axes)

    def _end_pads(self) -> list[int]:
        return [axis.end_pad for axis in self._axes]

    def _area(self, x: Value) -> Size:
        return self._axes[0].size * self._axes[1].size

    def _has_empty(self) -> bool:
        return any(axis.empty for axis in self._axes)

    def _add_empty(self, x: Value, y: Value, fill: float) -> Value:
        ends = [axis.empty for axis in self._axes]
        return y.op("Pad", [0] * 6 + ends, fill) if any(ends) else y

    def _correct_divisors(self, x: Value, y: Value) -> Value:
        rows, columns = self._axes
        shares = np.outer(rows.spans, columns.spans) / (rows.kernel * columns.kernel)
        return y if (shares == 1).all() else y / shares


class _FreeWindows(_Windows):
    """For any size, and still with constant padding.

    To round up is to round down after a further `stride - 1` pixels of padding at the end. With no
    more than `kernel - 1` there, no window begins past the image, and Caffe drops such a one too.
    Only where it has no padding does it keep it.
    """

    def __init__(self, w: Pooling, site: Site) -> None:
        super().__init__(w)
        self._is_global = site.spec.pooling_param.global_pooling
        self._rounds_up = not site.layer.rounds_down
        # In a clip, each axis is judged by its own padding.
        is_padded = len(site.top_shape) == 4 and any(axis.pad for axis in self._axes)
        self._keeps_empty = [
            self._rounds_up and a.stride > a.kernel and not (is_padded or a.pad) for a in self._axes
        ]

    def _end_pads(self) -> list[int]:
        return [min(a.pad + (a.stride - 1) * self._rounds_up, a.kernel - 1) for a in self._axes]

    def _area(self, x: Value) -> Size:
        return x.measure(2, 3) * x.measure(3, 4)

    def _has_empty(self) -> bool:
        return any(self._keeps_empty)

    def maximum_and_mask(self, x: Value) -> list[Value]:
        if not self._is_global:
            return super().maximum_and_mask(x)
        places = x.reshape(0, 0, 1, -1).op("ArgMax", axis=3)
        return [self._maximum(x), places.cast(FLOAT)]

    def _add_empty(self, x: Value, y: Value, fill: float) -> Value:
        if not self._has_empty():
            return y
        ends: list[Size] = [0, 0]
        for i, axis in enumerate(self._axes):
            if self._keeps_empty[i]:
                windows = (
                    x.measure(2 + i, 3 + i) + (2 * axis.stride - axis.kernel - 1)
                ) // axis.stride
                ends[i] = windows - y.measure(2 + i, 3 + i)
        return y.op("Pad", y.builder.vector([*[0] * 6, *ends]), fill)

    def _correct_divisors(self, x: Value, y: Value) -> Value:
        if not self._has_empty() and self._end_pads() == [axis.pad for axis in self._axes]:
            return y
        shares = []
        for i, axis in enumerate(self._axes, 2):
            starts = y.builder.count_to(y.measure(i, i + 1)) * float(axis.stride)
            spans = (x.measure(i, i + 1) + 2 * axis.pad).cast(FLOAT) - starts
            shares.append((spans / float(axis.kernel)).op("Min", 1.0))
        return y / (shares[0].reshape(-1, 1) * shares[1])


_Reduce = Callable[[Value], Value]


def _by_method(method: str, x: Value, maximum: _Reduce, average: _Reduce) -> Value:
    if method == "MAX":
        return maximum(x)
    mean = average(x)
    if method == "AVE":
        return mean
    # In testing, STOCHASTIC gives sum(x²) / sum(x).
    return mean.op("Greater", 0.0).op("Where", average(x * x) / mean, 0.0)


def _samples(spec: LayerParameter) -> str | None:
    is_random = pooling_method(spec) == "STOCHASTIC" and spec.phase == TRAIN
    return "it pools at random, as its phase is TRAIN." if is_random else None


@converts("NdPooling", "Pooling", unless=_samples, any_size=True)
def pooling(site: Site, x: Value) -> Value | list[Value]:
    is_free = any(axis >= 2 for axis in x.varying)

    def over(w: Pooling) -> _Windows:
        return _FreeWindows(w, site) if is_free else _FixedWindows(w)

    windows, method = over(site.layer.windows), pooling_method(site.spec)
    if len(site.spec.top) == 2:
        return windows.maximum_and_mask(x)
    if len(x.shape) == 4:
        return windows.pool(method, x)
    if is_free and site.spec.pooling_param.global_pooling:
        return windows.pool(method, x)
    y = windows.pool(method, x.merge(1, 3))
    size = [y.measure(2, 4)] if is_free else site.top_shape[3:]
    clips = y.reshape(0, *x.sizes(1, 3), -1)
    if along_frames := site.layer.frame_windows:
        clips = over(along_frames).pool(method, clips)
    return clips.reshape(0, 0, 0, *size)


def _bins_of_any_size(method: str, x: Value, bins: int) -> Value:
    """A level of a pyramid, whose windows tile the padded image."""
    sizes = [x.measure(axis, axis + 1) for axis in (2, 3)]
    kernel = [(size + (bins - 1)) // bins for size in sizes]
    added = [side * bins - size for side, size in zip(kernel, sizes, strict=True)]
    pads: list[Size] = [0, 0, *((n + 1) // 2 for n in added), 0, 0, *(n // 2 for n in added)]

    def reducer(kind: str, fill: float) -> _Reduce:
        def reduce(values: Value) -> Value:
            padded = values.op("Pad", x.builder.vector(pads), fill)
            tiles = padded.reshape(0, 0, bins, kernel[0], bins, kernel[1])
            return tiles.op(kind, axes=[3, 5], keepdims=0)

        return reduce

    return _by_method(method, x, reducer("ReduceMax", _LOWEST), reducer("ReduceMean", 0.0))


@converts("SPP", unless=_samples, any_size=True)
def pyramid(site: Site, x: Value) -> Value:
    method, is_free = pooling_method(site.spec), not x.varying.isdisjoint([2, 3])
    levels = [
        _bins_of_any_size(method, x, 2**level) if is_free else _FixedWindows(w).pool(method, x)
        for level, w in enumerate(site.layer.windows)
    ]
    if len(levels) == 1:
        return levels[0]
    return site.builder.op("Concat", *(level.op("Flatten") for level in levels), axis=1)


@converts("ROIPooling", any_size=True)
def roi_pooling(site: Site, x: Value, rois: Value) -> Value:
    options, rows = site.spec.roi_pooling_param, rois.merge(1, len(rois.shape))
    grid = options.pooled_h, options.pooled_w
    if options.pad_ratio:
        low, high = rows.slice(1, 1, 3), rows.slice(1, 3)
        pad = (high - low + 1.0) * options.pad_ratio
        rows = rows.slice(1, 0, 1).op("Concat", low - pad, high + pad, axis=1)
    return x.op("MaxRoiPool", rows, pooled_shape=grid, spatial_scale=options.spatial_scale)


def _rounded(x: Value) -> Value:
    """Halves go away from zero. ONNX's Round sends them to the even neighbour."""
    size = x.op("Abs")
    whole = size.op("Floor")
    return (whole + (size - whole).op("GreaterOrEqual", 0.5).cast(FLOAT)) * x.op("Sign")


def _bins(low: Value, high: Value, scale: float, parts: int, size: Size) -> list[Value]:
    """Starts and stops, as (regions, parts). The layer's own steps, as a last bit moves an edge."""
    start = _rounded(low) * scale
    step = ((_rounded(high) + 1.0) * scale - start).op("Max", 0.1) / float(parts)
    counts = low.builder.constant(np.arange(parts + 1)).cast(DOUBLE)
    edges = (counts * step.cast(DOUBLE) + start.cast(DOUBLE)).cast(FLOAT)
    ends = edges.slice(1, 0, parts).op("Floor"), edges.slice(1, 1).op("Ceil")
    return [end.op("Relu").op("Min", low.builder.reals([size])).cast(INT64) for end in ends]


@converts("PSROIPooling", any_size=True)
def position_sensitive_pooling(site: Site, x: Value, rois: Value) -> Value:
    """Each bin's sum comes from four corners of a table of running sums, kept in doubles."""
    options, (_, _, height, width) = site.spec.psroi_pooling_param, x.sizes()
    parts, outputs, scale = options.group_size, options.output_dim, options.spatial_scale
    planes = x.reshape(0, outputs, parts * parts, height, width).transpose(0, 2, 3, 4, 1)
    sums = planes.op("Pad", [0, 0, 1, 1, 0] + [0] * 5).cast(DOUBLE).op("CumSum", 2).op("CumSum", 3)
    table = sums.reshape(-1, outputs)

    image, left, top, right, bottom = rois.merge(1, len(rois.shape)).split(1, 5)
    rows = [end.op("Unsqueeze", [2]) for end in _bins(top, bottom, scale, parts, height)]
    columns = [end.op("Unsqueeze", [1]) for end in _bins(left, right, scale, parts, width)]
    bins = np.arange(parts * parts).reshape(parts, parts)
    first_row = (image.cast(INT64).op("Unsqueeze", [2]) * bins.size + bins) * (height + 1)
    a, b, c, d = (
        table.op("Gather", (first_row + row) * (width + 1) + column)
        for row, column in itertools.product(rows, columns)
    )
    areas = ((rows[1] - rows[0]) * (columns[1] - columns[0])).cast(FLOAT).op("Max", 1.0)
    return (((d - c) - (b - a)).cast(FLOAT) / areas.op("Unsqueeze", [3])).transpose(0, 3, 1, 2)
