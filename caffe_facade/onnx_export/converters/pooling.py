"""Pooling. Caffe's rounding is spelled out as padding, since runtimes disagree on `ceil_mode`."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.onnx_export.builder import DOUBLE, FLOAT, INT64, Value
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


class _Windows:
    def __init__(self, w: Pooling) -> None:
        rows = _Axis(w.height, w.out_height, w.kernel_height, w.stride_height, w.pad_height)
        columns = _Axis(w.width, w.out_width, w.kernel_width, w.stride_width, w.pad_width)
        self._axes = axes = rows, columns
        self._is_global = all((a.kernel, a.pad) == (a.size, 0) for a in axes)
        self._attributes = {
            "kernel_shape": [axis.kernel for axis in axes],
            "strides": [axis.stride for axis in axes],
            "pads": [rows.pad, columns.pad, rows.end_pad, columns.end_pad],
        }

    def pool(self, method: str, x: Value) -> Value:
        if method == "MAX":
            return self._maximum(x)
        if method == "AVE":
            return self._average(x)
        mean = self._average(x)  # In testing, STOCHASTIC gives sum(x²) / sum(x).
        return mean.op("Greater", 0.0).op("Where", self._average(x * x) / mean, 0.0)

    def maximum_and_mask(self, x: Value) -> list[Value]:
        y, places = x.builder.ops("MaxPool", [x], 2, **self._attributes)
        # ONNX counts places through the whole batch, and Caffe within a plane.
        mask = places.op("Mod", self._axes[0].size * self._axes[1].size).cast(FLOAT)
        return [self._add_empty(y, _LOWEST), self._add_empty(mask, -1.0)]

    def _maximum(self, x: Value) -> Value:
        if self._is_global:
            return x.op("GlobalMaxPool")
        return self._add_empty(x.op("MaxPool", **self._attributes), _LOWEST)

    def _average(self, x: Value) -> Value:
        rows, columns = self._axes
        if self._is_global:
            return x.op("GlobalAveragePool")
        if not (rows.pad or columns.pad or rows.empty or columns.empty):
            return x.op("AveragePool", **self._attributes)
        y = self._add_empty(x.op("AveragePool", count_include_pad=1, **self._attributes), 0.0)
        shares = np.outer(rows.spans, columns.spans) / (rows.kernel * columns.kernel)
        return y if (shares == 1).all() else y / shares

    def _add_empty(self, y: Value, fill: float) -> Value:
        ends = [axis.empty for axis in self._axes]
        return y.op("Pad", [0] * 6 + ends, fill) if any(ends) else y


def _method(spec: LayerParameter) -> str:
    if spec.type == "SPP":
        return spec.spp_param.PoolMethod.Name(spec.spp_param.pool)
    return spec.pooling_param.PoolMethod.Name(spec.pooling_param.pool)


def _samples(spec: LayerParameter) -> str | None:
    is_random = _method(spec) == "STOCHASTIC" and spec.phase == TRAIN
    return "it pools at random, as its phase is TRAIN." if is_random else None


@converts("NdPooling", "Pooling", unless=_samples)
def pooling(site: Site, x: Value) -> Value | list[Value]:
    windows = _Windows(site.layer.windows)
    if len(site.spec.top) == 2:
        return windows.maximum_and_mask(x)
    method = _method(site.spec)
    if len(x.shape) == 4:
        return windows.pool(method, x)
    _, channels, frames, height, width = x.shape
    y = windows.pool(method, x.reshape(0, channels * frames, height, width))
    if along_frames := site.layer.frame_windows:
        y = _Windows(along_frames).pool(method, y.reshape(0, channels, frames, along_frames.width))
    return y.reshape(0, *site.top_shape[1:])


@converts("SPP", unless=_samples)
def pyramid(site: Site, x: Value) -> Value:
    levels = [_Windows(windows).pool(_method(site.spec), x) for windows in site.layer.windows]
    if len(levels) == 1:
        return levels[0]
    return site.builder.op("Concat", *(level.op("Flatten") for level in levels), axis=1)


@converts("ROIPooling")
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


def _bins(low: Value, high: Value, scale: float, parts: int, size: int) -> list[Value]:
    """Starts and stops, as (regions, parts). The layer's own steps, as a last bit moves an edge."""
    start = _rounded(low) * scale
    step = ((_rounded(high) + 1.0) * scale - start).op("Max", 0.1) / float(parts)
    counts = low.builder.constant(np.arange(parts + 1)).cast(DOUBLE)
    edges = (counts * step.cast(DOUBLE) + start.cast(DOUBLE)).cast(FLOAT)
    ends = edges.slice(1, 0, parts).op("Floor"), edges.slice(1, 1).op("Ceil")
    return [end.op("Clip", 0.0, float(size)).cast(INT64) for end in ends]


@converts("PSROIPooling")
def position_sensitive_pooling(site: Site, x: Value, rois: Value) -> Value:
    """Each bin's sum comes from four corners of a table of running sums, kept in doubles."""
    options, (_, _, height, width) = site.spec.psroi_pooling_param, x.shape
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
