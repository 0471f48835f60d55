"""As `cases`, for the layers of video and flow nets."""

import numpy as np

from tests.onnx_export.cases import Case, N, block, case, with_ties
from tests.support import layer


def shapes(**dims):
    return " ".join(f"{stem}_shape {{ dim: {values} }}" for stem, values in dims.items())


@case("NdConvolution")
def nd_convolution(d, kind):
    windows = shapes(kernel=d.ints(3, 1, 3), stride=d.ints(3, 1, 2), pad=d.ints(3, 0, 1))
    return Case({"x": [N, 2, *d.ints(3, 3, 5)]}, f"convolution_param {{ num_output: 2 {windows} }}")


@case("NdPooling")
def nd_pooling(d, kind):
    kernel, stride, method = d.ints(3, 1, 3), d.ints(3, 1, 3), d.pick("MAX", "AVE")
    pad, shape = [d.int(0, size - 1) for size in kernel], {"x": [N, 2, *d.ints(3, 3, 6)]}
    if d.bool():
        options = block("pooling", pool=method, kernel_size=kernel, stride=stride, pad=pad)
        return Case(shape, text=layer("Pooling", options=options), repeats=3)
    windows = shapes(kernel=kernel, stride=stride, pad=pad)
    return Case(shape, f"pooling_param {{ pool: {method} {windows} }}", repeats=3)


@case("Correlation")
def correlation(d, kind):
    most, shape = d.int(1, 2), [N, 2, *d.ints(2, 5, 7)]
    options = {"kernel_size": d.pick(1, 3), "max_displacement": most, "pad": most + d.int(-1, 1)}
    options = block("correlation", stride_1=d.int(1, 2), stride_2=d.int(1, 2), **options)
    return Case({"a": shape, "b": shape}, options)


@case("Warp", "Grid")
def warp(d, kind):
    shape = [N, 3, *d.ints(2, 2, 6)]
    text = layer("Eltwise", "flow", "points", block("eltwise", coeff=0.75))
    if kind == "Grid":
        text = layer("Grid", "flow", "grid") + layer("Eltwise", "flow grid", "points")
    text += layer("Warp", "x points")
    return Case({"x": shape, "flow": [N, 2, *shape[2:]]}, text=text, values={"flow": with_ties})


@case("ChannelNorm", "NegSquare", "ExpMax")
def small(d, kind):
    return Case({"x": [N, 3, *d.ints(2, 2, 5)]})


@case("Resample")
def resample(d, kind):
    options = {"type": d.pick("NEAREST", "LINEAR", "CUBIC"), "antialias": d.bool()}
    options = block("resample", height=d.int(2, 9), width=d.int(2, 9), **options)
    return Case({"x": d.images(4)}, options)


@case("Downsample")
def downsample(d, kind):
    def with_a_gap(random, shape, batch):
        values = random.normal(size=shape)
        values[..., 1, 1] = np.nan
        return values

    options = block("downsample", top_height=d.int(2, 4), top_width=d.int(2, 4))
    return Case({"x": d.images(5)}, options, values={"x": with_a_gap})
