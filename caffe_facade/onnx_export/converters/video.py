"""The layers of the forks for video and optical flow."""

import itertools
import math

import numpy as np

from caffe_facade.onnx_export.builder import FLOAT, Value
from caffe_facade.onnx_export.converters.linear import convolution
from caffe_facade.onnx_export.registry import Site, converts, refuses
from caffe_facade.ops.geometry import Taps
from caffe_facade.ops.protocol import HostArray

refuses("VideoData", "it reads files. Put an Input layer in its place.")
converts("NdConvolution", any_size=True)(convolution)


@converts("Correlation")
def correlation(site: Site, a: Value, b: Value) -> Value:
    """A product for each shift, and then the mean over each patch."""
    options = site.spec.correlation_param
    most, step, kernel = options.max_displacement, options.stride_2, options.kernel_size
    size = [n + 2 * (options.pad - most) for n in a.shape[2:]]
    a, b = (x.op("Pad", [0, 0, options.pad, options.pad] * 2) for x in (a, b))

    def shifted(x: Value, shift: tuple[int, ...]) -> Value:
        starts = np.add(most, shift)
        return x.op("Slice", starts, starts + size, [2, 3])

    shifts, centre = range(-(most // step) * step, most + 1, step), shifted(a, (0, 0))
    products = (centre * shifted(b, shift) for shift in itertools.product(shifts, repeat=2))
    y = site.builder.op("Concat", *(p.op("ReduceMean", axes=[1]) for p in products), axis=1)
    if kernel == options.stride_1 == 1:
        return y
    return y.op("AveragePool", kernel_shape=[kernel] * 2, strides=[options.stride_1] * 2)


def _pixel_places(x: Value) -> HostArray:
    """Columns and rows, as (2, height, width)."""
    return np.indices(x.shape[2:], np.float32)[::-1].copy()


@converts("Grid")
def grid(site: Site, x: Value) -> Value:
    return site.builder.op("Expand", _pixel_places(x), site.builder.vector([x.size(0), 1, 1, 1]))


@converts("Warp")
def warp(site: Site, x: Value, points: Value) -> Value:
    sides = np.array(x.shape[:1:-1], np.float32).reshape(2, 1, 1)
    if not site.layer.takes_positions:
        points += _pixel_places(x)
    # GridSample has -1 and 1 at the image's outer edges, and fades to 0 as LiteFlowNet does.
    y = x.op("GridSample", ((points * 2.0 + 1.0) / sides - 1.0).transpose(0, 2, 3, 1))
    if site.layer.takes_positions:
        return y
    inside = points.op("GreaterOrEqual", 0.0).op("And", points.op("LessOrEqual", sides - 1))
    return y * inside.cast(FLOAT).op("ReduceMin", axes=[1])


@converts("ChannelNorm", any_size=True)
def channel_norm(site: Site, x: Value) -> Value:
    return x.op("ReduceL2", axes=[1])


@converts("NegSquare", any_size=True)
def neg_square(site: Site, x: Value) -> Value:
    return (x * x).op("Neg")


@converts("ExpMax", any_size=True)
def exp_max(site: Site, x: Value) -> Value:
    return (x - x.op("ReduceMax", axes=[1])).op("Exp")


def _matrix(taps: Taps) -> HostArray:
    matrix = np.zeros((taps.out_size, taps.in_size), np.float32)
    matrix[taps.targets, taps.sources] = taps.weights
    return matrix


@converts("Resample")
def resample(site: Site, x: Value, *_: Value) -> Value:
    """ONNX's Resize has neither the fork's offsets nor, in this opset, its smoothing."""
    rows = x.op("MatMul", _matrix(site.layer.across.transposed()))
    return site.builder.op("MatMul", _matrix(site.layer.down), rows)


@converts("Downsample")
def downsample(site: Site, x: Value, *_: Value) -> Value:
    is_unknown = x.op("IsNaN")
    sums = resample(site, is_unknown.op("Where", 0.0, x))
    known = resample(site, is_unknown.op("Not").cast(FLOAT))
    return known.op("Less", 2 / 3).op("Where", math.nan, sums / known)
