"""Forks' activations, gates and normalisations."""

from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.converters.normalization import normalized_and_scaled, scaled
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.proto.caffe_pb2 import LayerParameter


@converts("ReLU6")
def relu6(site: Site, x: Value) -> Value:
    if slope := site.layer.slope:
        return x.op("LeakyRelu", alpha=slope).op("Min", 6.0)
    return x.op("Clip", 0.0, 6.0)


@converts("Axpy")
def axpy(site: Site, a: Value, x: Value, y: Value) -> Value:
    if len(a.shape) != len(x.shape):
        a = a.reshape(0, 0, *[1] * (len(x.shape) - 2))
    return a * x + y


def _gives_statistics(spec: LayerParameter) -> str | None:
    return "its tops for the statistics are for training. Remove them." if spec.top[1:] else None


@converts("BN", unless=_gives_statistics)
def bn(site: Site, x: Value) -> Value:
    layer, vectors = site.layer, site.arrays
    if not layer.use_global_stats:
        return normalized_and_scaled(x, layer.eps, *vectors[:2])
    if layer.has_statistics:
        return normalized_and_scaled(x, layer.eps, *vectors)
    return scaled(x, len(x.shape), *vectors)


@converts("Normalize")
def normalize(site: Site, x: Value) -> Value:
    options, rank = site.spec.norm_param, len(x.shape)
    squares = x.op("ReduceSumSquare", axes=list(range(1, rank if options.across_spatial else 2)))
    return x / (squares + options.eps).op("Sqrt") * site.param(0, (-1, *[1] * (rank - 2)))
