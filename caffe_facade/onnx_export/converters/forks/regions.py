"""Pooling over regions of interest."""

import itertools

import numpy as np

from caffe_facade.onnx_export.builder import DOUBLE, FLOAT, INT64, Value
from caffe_facade.onnx_export.registry import Site, converts


@converts("ROIPooling")
def roi_pooling(site: Site, x: Value, rois: Value) -> Value:
    options, rows = site.spec.roi_pooling_param, rois.merge(1, len(rois.shape))
    grid = options.pooled_h, options.pooled_w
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
