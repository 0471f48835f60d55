"""Convolutions and the inner product."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import Site, converts


@converts("InnerProduct")
def inner_product(site: Site, x: Value, *given: Value) -> Value:
    """caffe-windows may give the weights and the bias as bottoms."""
    options, rank = site.spec.inner_product_param, len(x.shape)
    axis = options.axis % rank
    rows = x.merge(axis, rank)
    if given:
        y = rows.op("MatMul", given[0].op("Flatten").transpose(1, 0))
        if not options.bias_term:
            return y
        return y + (given[1].reshape(-1) if given[1:] else site.param(0))
    weights, bias = site.arrays[0], [site.param(1)] if options.bias_term else []
    if options.normalize:
        weights = weights / np.sqrt(np.square(weights).sum(1, keepdims=True) + site.layer.row_eps)
    if axis == 1:
        matrix = weights if options.normalize else site.param(0)
        return rows.op("Gemm", matrix, *bias, transB=int(not options.transpose))
    y = rows.op("MatMul", site.param(0) if options.transpose else weights.T)
    return y + bias[0] if bias else y


def _window_attributes(site: Site, x: Value, is_transposed: bool) -> dict[str, Any]:
    geometry = site.layer.geometry
    if not geometry.kernel:
        return {"kernel_shape": [1]}
    ends = list(geometry.pad)
    if not is_transposed:  # Caffe may lengthen an input that the kernel overhangs.
        sizes = zip(ends, geometry.in_size, x.shape[-len(ends) :], strict=True)
        ends = [pad + lengthened - size for pad, lengthened, size in sizes]
    return {
        "kernel_shape": geometry.kernel,
        "strides": geometry.stride,
        "dilations": geometry.dilation,
        "pads": [*geometry.pad, *ends],
    }


def _on_images(site: Site, x: Value, apply: Callable[[Value], Value]) -> Value:
    """ONNX needs one axis before the channels and at least one after. Caffe takes any number."""
    axis = len(x.shape) - len(site.layer.geometry.kernel) - 1
    if axis == 1 and len(x.shape) > 2:
        return apply(x)
    images = x.reshape(-1, x.shape[axis], *(x.shape[axis + 1 :] or [1]))
    return apply(images).reshape(*x.sizes(0, axis), *site.top_shape[axis:])


@converts("Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution")
def convolution(site: Site, *xs: Value) -> list[Value]:
    geometry, is_transposed = site.layer.geometry, site.spec.type == "Deconvolution"
    attributes = _window_attributes(site, xs[0], is_transposed) | {"group": geometry.groups}
    shape = geometry.out_channels, geometry.group_inputs, *attributes["kernel_shape"]
    params = [site.param(0, shape), *map(site.param, range(1, len(site.arrays)))]
    kind = "ConvTranspose" if is_transposed else "Conv"
    return [_on_images(site, x, lambda images: images.op(kind, *params, **attributes)) for x in xs]


@converts("Im2col")
def im2col(site: Site, x: Value) -> Value:
    """A convolution in which each filter picks one tap."""
    attributes = _window_attributes(site, x, is_transposed=False)
    kernel, channels = attributes["kernel_shape"], x.shape[site.spec.convolution_param.axis]
    picks = np.tile(np.eye(prod(kernel)), (channels, 1)).reshape(-1, 1, *kernel)
    return _on_images(
        site, x, lambda images: images.op("Conv", picks, group=channels, **attributes)
    )
