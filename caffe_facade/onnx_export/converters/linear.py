"""Convolutions and the inner product."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import Site, converts


@converts("InnerProduct", any_size=True)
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
    weights, bias = site.arrays[0], [site.param(1)] if site.arrays[1:] else []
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
    if not (is_transposed or _has_free_size(site, x)):  # The kernel may overhang the input.
        sizes = zip(ends, geometry.in_size, x.shape[-len(ends) :], strict=True)
        ends = [pad + lengthened - size for pad, lengthened, size in sizes]
    return {
        "kernel_shape": geometry.kernel,
        "strides": geometry.stride,
        "dilations": geometry.dilation,
        "pads": [*geometry.pad, *ends],
    }


def _has_free_size(site: Site, x: Value) -> bool:
    return any(axis >= len(x.shape) - len(site.layer.geometry.kernel) for axis in x.varying)


def _lengthened(site: Site, images: Value) -> Value:
    """Caffe adds zeros to an input that the kernel overhangs by less than a stride."""
    geometry = site.layer.geometry
    least = np.subtract(geometry.reach, np.multiply(2, geometry.pad))
    most_added = np.minimum(np.subtract(geometry.stride, 1), least - 1).clip(0)
    if not most_added.any():  # As for most layers, whose padding covers the kernel.
        return images
    lacking = images.builder.op("Sub", least, images.measure(2, 2 + least.size))
    added = lacking.op("Max", 0).op("Min", most_added)
    return images.op("Pad", images.builder.op("Concat", [0] * (4 + least.size), added, axis=0))


def _on_images(site: Site, x: Value, apply: Callable[[Value], Value]) -> Value:
    """ONNX needs one axis before the channels and at least one after. Caffe takes any number."""
    rank = len(site.layer.geometry.kernel)
    axis, is_free = len(x.shape) - rank - 1, _has_free_size(site, x)
    is_plain = axis == 1 and rank > 0
    images = x if is_plain else x.reshape(-1, x.shape[axis], *(x.sizes(axis + 1) or [1]))
    y = apply(
        _lengthened(site, images) if is_free and site.spec.type != "Deconvolution" else images
    )
    if is_plain:
        return y
    return y.reshape(
        *x.sizes(0, axis), *([y.measure(1, 2 + rank)] if is_free else site.top_shape[axis:])
    )


@converts(
    "Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution", any_size=True
)
def convolution(site: Site, *xs: Value) -> list[Value]:
    geometry, is_transposed = site.layer.geometry, site.spec.type == "Deconvolution"
    attributes = _window_attributes(site, xs[0], is_transposed) | {"group": geometry.groups}
    shape = geometry.out_channels, geometry.group_inputs, *attributes["kernel_shape"]
    params = [site.param(0, shape), *map(site.param, range(1, len(site.arrays)))]
    kind = "ConvTranspose" if is_transposed else "Conv"
    return [_on_images(site, x, lambda images: images.op(kind, *params, **attributes)) for x in xs]


@converts("Im2col", any_size=True)
def im2col(site: Site, x: Value) -> Value:
    """A convolution in which each filter picks one tap."""
    attributes = _window_attributes(site, x, is_transposed=False)
    kernel, channels = attributes["kernel_shape"], x.shape[site.spec.convolution_param.axis]
    picks = np.tile(np.eye(prod(kernel)), (channels, 1)).reshape(-1, 1, *kernel)
    return _on_images(
        site, x, lambda images: images.op("Conv", picks, group=channels, **attributes)
    )
