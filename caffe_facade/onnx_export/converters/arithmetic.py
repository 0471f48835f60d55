"""Layers that combine elements: across bottoms, along axes, or with a small array."""

import functools
import operator

from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.ops.geometry import Shape


@converts("Eltwise", any_size=True)
def eltwise(site: Site, *xs: Value) -> Value:
    options = site.spec.eltwise_param
    if options.operation == options.MAX:
        return site.builder.op("Max", *xs)
    if options.operation == options.PROD:
        return functools.reduce(Value.__mul__, xs)
    terms = [x * weight for x, weight in zip(xs, options.coeff or [1.0] * len(xs), strict=True)]
    total: Value = functools.reduce(operator.add, terms[site.layer.loses_first :])
    return total


@converts("Reduction", any_size=True)
def reduction(site: Site, x: Value) -> Value:
    options = site.spec.reduction_param
    axes = list(range(len(x.shape))[options.axis :])
    if options.operation == options.SUM:
        return x.op("ReduceSum", axes, keepdims=0) * options.coeff
    kinds = {options.MEAN: "ReduceMean", options.ASUM: "ReduceL1", options.SUMSQ: "ReduceSumSquare"}
    return x.op(kinds[options.operation], axes=axes, keepdims=0) * options.coeff


def _aligned(small: Shape, x: Value, axis: int) -> Shape:
    """The shape under which ONNX broadcasts an array over the axes of x from `axis` on."""
    rank = len(x.shape)
    return small and small + (1,) * (rank - axis % rank - len(small))


def _operands(site: Site, x: Value, given: tuple[Value, ...], axis: int) -> list[Value]:
    """The second bottom, if there is one, and the parameters."""
    operands = []
    for bottom in given:
        added = list(range(len(bottom.shape), len(_aligned(bottom.shape, x, axis))))
        operands.append(bottom.op("Unsqueeze", added) if added else bottom)
    shapes = (_aligned(array.shape, x, axis) for array in site.arrays)
    return operands + [site.param(index, shape) for index, shape in enumerate(shapes)]


@converts("Bias", any_size=True)
def bias(site: Site, x: Value, *given: Value) -> Value:
    return x + _operands(site, x, given, site.spec.bias_param.axis)[0]


@converts("Scale", any_size=True)
def scale(site: Site, x: Value, *given: Value) -> Value:
    factor, *shift = _operands(site, x, given, site.spec.scale_param.axis)
    return x * factor + shift[0] if shift else x * factor


@converts("PReLU", any_size=True)
def prelu(site: Site, x: Value) -> Value:
    return x.op("PRelu", *_operands(site, x, (), 1))


@converts("Axpy", any_size=True)
def axpy(site: Site, a: Value, x: Value, y: Value) -> Value:
    if len(a.shape) != len(x.shape):
        a = a.reshape(0, 0, *[1] * (len(x.shape) - 2))
    return a * x + y
