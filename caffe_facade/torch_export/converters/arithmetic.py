"""Layers that combine elements: across bottoms, along axes, or with a small array."""

import functools

from caffe_facade.torch_export.module import Weight
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call, times, total, unless, with_new_axes


@converts("Eltwise")
def eltwise(site: Site, *xs: str) -> str:
    options = site.spec.eltwise_param
    if options.operation == options.MAX:
        return functools.reduce(lambda a, b: call("torch.maximum", a, b), xs)
    if options.operation == options.PROD:
        return " * ".join(xs)
    terms = list(map(times, xs, options.coeff or [1] * len(xs)))
    if site.layer.loses_first:
        site.afterwards.append(f"# Caffe's sum in place loses its first term, {xs[0]}.")
    return total(*terms[site.layer.loses_first :])


@converts("Reduction")
def reduction(site: Site, x: str) -> str:
    options = site.spec.reduction_param
    before = {options.ASUM: ".abs()", options.SUMSQ: ".square()"}.get(options.operation, "")
    method = "mean" if options.operation == options.MEAN else "sum"
    axes = tuple(range(len(site.shape))[options.axis :])
    return times(call(f"{x}{before}.{method}", dim=axes if axes[1:] else axes[0]), options.coeff)


def _spread(site: Site, second: str, axis: int) -> str:
    """The second bottom, shaped to broadcast over the first one's axes from `axis` on."""
    rank, own = len(site.shape), len(site.node.bottoms[1].shape)
    return with_new_axes(second, own and rank - axis % rank - own)


def broadcasting(kind: str, weight: Weight, axis: int, rank: int, bias: bool = True) -> str:
    """The constructor of a Scale or a Bias."""
    shape = weight.values.shape
    size = shape[0] if len(shape) == 1 else shape
    return call(kind, size, axis=unless(axis % rank, 1) if shape else None, bias=unless(bias, True))


def add_bias(site: Site, x: str, axis: int, rank: int) -> str:
    """With the layer's only parameter."""
    weight = site.weight(0)
    return site.apply(broadcasting("Bias", weight, axis, rank), x, bias=weight)


@converts("Bias")
def bias(site: Site, x: str, second: str = "") -> str:
    axis = site.spec.bias_param.axis
    if second:
        return f"{x} + {_spread(site, second, axis)}"
    return add_bias(site, x, axis, len(site.shape))


@converts("Scale")
def scale(site: Site, x: str, second: str = "") -> str:
    options, rank = site.spec.scale_param, len(site.shape)
    if second:
        y = f"{x} * {_spread(site, second, options.axis)}"
        return add_bias(site, y, options.axis, rank) if options.bias_term else y
    constructor = broadcasting("Scale", site.weight(0), options.axis, rank, options.bias_term)
    return site.apply(constructor, x, **site.weights("weight", "bias"))


@converts("Axpy")
def axpy(site: Site, a: str, x: str, y: str) -> str:
    own, rank = (len(bottom.shape) for bottom in site.node.bottoms[:2])
    if own != rank:
        a = with_new_axes(f"{a}.flatten(1)" if own > 2 else a, rank - 2)
    return f"{a} * {x} + {y}"
