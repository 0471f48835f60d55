"""Layers that divide by a local or a stored measure of size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.deploy.options import gives_statistics
from caffe_facade.layer_types.forks.normalize import WindowsNormalize
from caffe_facade.layer_types.normalization.batch_norm import ScaledBatchNorm
from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.ops.protocol import HostArray


def standardized(x: Value, eps: float) -> Value:
    """Each channel, by the batch's own statistics."""
    axes = [axis for axis in range(len(x.shape)) if axis != 1]
    centred = _centred(x, axes)
    return centred / (_mean_square(centred, axes) + eps).op("Sqrt")


def normalized_and_scaled(x: Value, eps: float, *vectors: NDArray[Any]) -> Value:
    """`vectors` are scales and shifts, then means and variances unless the batch's own serve."""
    if vectors[2:]:
        return x.op("BatchNormalization", *(vector.ravel() for vector in vectors), epsilon=eps)
    return scaled(standardized(x, eps), len(x.shape), *vectors)


def scaled(x: Value, rank: int, scales: HostArray, shifts: HostArray) -> Value:
    shape = -1, *[1] * (rank - 2)
    return x * scales.reshape(shape) + shifts.reshape(shape)


def gain_and_shift(x: Value, gain: NDArray[np.float64], shift: NDArray[np.float64]) -> Value:
    """For each channel, as one operator. Some engines take no smaller epsilon."""
    eps = 1e-5
    return normalized_and_scaled(
        x, eps, gain, shift, np.zeros_like(gain), np.full_like(gain, 1 - eps)
    )


def _centred(x: Value, axes: Sequence[int]) -> Value:
    return x - x.op("ReduceMean", axes=axes)


def _mean_square(x: Value, axes: Sequence[int]) -> Value:
    return (x * x).op("ReduceMean", axes=axes)


@converts("BatchNorm", any_size=True)
def batch_norm(site: Site, x: Value) -> Value:
    if isinstance(site.layer, ScaledBatchNorm):
        mean, variance, _, *affine = site.arrays
        statistics = [] if site.layer.training else [mean, variance]
        return normalized_and_scaled(x, site.layer.eps, *affine, *statistics)
    eps = site.spec.batch_norm_param.eps
    if not site.layer.use_global_stats:
        return standardized(x, eps)
    mean, variance, (weight,) = site.arrays
    share = 1 / weight if weight else 0
    neutral = np.ones_like(mean), np.zeros_like(mean)
    return normalized_and_scaled(x, eps, *neutral, mean * share, variance * share)


@converts("MVN", any_size=True)
def mvn(site: Site, x: Value) -> Value:
    options, rank = site.spec.mvn_param, len(x.shape)
    axes = list(range(1 if options.across_channels else 2, 4))
    y = _centred(x.op("Unsqueeze", list(range(rank, 4))) if rank < 4 else x, axes)
    if options.normalize_variance:
        y /= _mean_square(y, axes).op("Sqrt") + options.eps
    # In place, it keeps the bottom's number of axes.
    return y if len(site.top_shape) == 4 else y.op("Squeeze", list(range(rank, 4)))


@converts("LRN", any_size=True)
def lrn(site: Site, x: Value) -> Value:
    options = site.spec.lrn_param
    size, alpha, beta = options.local_size, options.alpha, options.beta
    if options.norm_region == options.WITHIN_CHANNEL:
        return x * (_window_mean(x * x, [size, size]) * alpha + 1.0).op("Pow", -beta)
    if alpha > 0 and beta > 0:  # ONNX Runtime takes no others.
        return x.op("LRN", size=size, alpha=alpha, beta=beta, bias=options.k)
    means = _window_mean((x * x).op("Unsqueeze", [1]), [size, 1, 1]).op("Squeeze", [1])
    return x * (means * alpha + options.k).op("Pow", -beta)


def _window_mean(x: Value, kernel: list[int]) -> Value:
    pads = [size // 2 for size in kernel] * 2
    return x.op("AveragePool", kernel_shape=kernel, pads=pads, count_include_pad=1)


@converts("BN", unless=gives_statistics, any_size=True)
def bn(site: Site, x: Value) -> Value:
    layer, vectors = site.layer, site.arrays
    if not layer.use_global_stats:
        return normalized_and_scaled(x, layer.eps, *vectors[:2])
    if layer.has_statistics:
        return normalized_and_scaled(x, layer.eps, *vectors)
    return scaled(x, len(x.shape), *vectors)


def _windows_normalize(site: Site, x: Value) -> list[Value]:
    if site.layer.is_l1:
        norm = x.op("ReduceL1", axes=[1]) + site.layer.eps
    else:
        norm = (x.op("ReduceSumSquare", axes=[1]) + site.layer.eps).op("Sqrt")
    return [
        y.op("Unsqueeze", added) if (added := list(range(len(x.shape), len(top.shape)))) else y
        for y, top in zip((x / norm, norm), site.node.tops, strict=False)
    ]


@converts("Normalize", any_size=True)
def normalize(site: Site, x: Value) -> Value | list[Value]:
    if isinstance(site.layer, WindowsNormalize):
        return _windows_normalize(site, x)
    options, rank = site.spec.norm_param, len(x.shape)
    squares = x.op("ReduceSumSquare", axes=list(range(1, rank if options.across_spatial else 2)))
    return x / (squares + options.eps).op("Sqrt") * site.param(0, (-1, *[1] * (rank - 2)))
