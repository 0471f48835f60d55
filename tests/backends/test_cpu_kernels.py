"""Each of the CPU's channels-last kernels against float64, over random shapes.

`test_cpu.py` runs this file again for every other vector unit. `KERNEL_SEEDS=100` asks for a longer
search.
"""

import os
from contextlib import nullcontext

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cpu import gemm
from caffe_facade.backends.cpu.convolutions import direct, separable, winograd
from tests import reference
from tests.backends.bf16 import bf16_products, rounded
from tests.backends.fences import fenced_workspaces  # noqa: F401
from tests.backends.test_convolution import check
from tests.engine.support import kinds, ops_of
from tests.support import assert_close, inputs, layer, make_net

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_SEEDS", "4"))))
CHANNELS = 3, 16, 19, 64, 83  # Few, whole vectors of any width, and more with a ragged end.


pytestmark = pytest.mark.usefixtures("fenced_workspaces")


@pytest.fixture
def random(seed, monkeypatch):
    if seed % 2:  # Small shapes are then cut up as large ones are.
        for module, limits in (
            (direct, {"_COPIED_FLOATS": 2**11, "_BLOCK_FLOATS": 2**9, "_MIN_PRODUCTS": 1}),
            (gemm, {"_DEPTH_BLOCK": 21, "_PACKED_FLOATS": 2**11, "_MIN_PART_DEPTH": 16}),
            (winograd, {"_CHUNK_FLOATS": 2**13, "_GRAD_FLOATS": 2**14, "_MAX_PACKED_FLOATS": 0}),
        ):
            for name, value in limits.items():
                monkeypatch.setattr(module, name, value)
    return np.random.default_rng(seed)


def channels_of(random):
    return int(random.choice(CHANNELS))


def window_of(random, rank, taps=5, strides=3):
    kernel, stride, dilation = (random.integers(1, top + 1, rank) for top in (taps, strides, 2))
    pad = random.integers(0, 4, rank)
    size = np.maximum(1, dilation * (kernel - 1) + 1 - 2 * pad) + random.integers(
        0, 30 // rank, rank
    )
    return size.tolist(), [values.tolist() for values in (kernel, stride, pad, dilation)]


@seeds
def test_direct_convolution(random, monkeypatch):
    monkeypatch.setattr(winograd, "_MIN_GAIN", np.inf)
    (size, window), groups = (
        window_of(random, random.choice([1, 2, 2, 3]), 3),
        random.choice([1, 2]),
    )
    channels, outputs = (int(groups) * channels_of(random) for _ in range(2))
    check(random, (int(random.integers(1, 4)), channels, *size), outputs, *window, groups)


@seeds
def test_pointwise_convolution(random):
    shape = int(random.integers(1, 4)), channels_of(random), *random.integers(1, 20, 2).tolist()
    check(
        random,
        shape,
        channels_of(random),
        [1, 1],
        random.integers(1, 3, 2).tolist(),
        [0, 0],
        [1, 1],
    )


@seeds
def test_winograd_convolution(random, monkeypatch):
    monkeypatch.setattr(winograd, "_MIN_GAIN", 0)
    kernel, groups = (
        np.array([(3, 3), (3, 3), (5, 5), (1, 7)])[random.integers(4)],
        random.choice([1, 2]),
    )
    pad = random.integers(0, kernel)
    size = np.maximum(1, kernel - 2 * pad) + random.integers(0, 20, 2)
    channels, outputs = (int(groups) * channels_of(random) for _ in range(2))
    shape = int(random.integers(1, 4)), channels, *size.tolist()
    check(random, shape, outputs, kernel.tolist(), [1, 1], pad.tolist(), [1, 1], groups)


@seeds
def test_depthwise_convolution(random):
    (size, window), channels = window_of(random, 2), channels_of(random)
    check(random, (int(random.integers(1, 3)), channels, *size), channels, *window, channels)


def after_a_convolution(shape, layers, phase=caffe.TRAIN):
    """The convolution copies x to a, and so the layers find a channels last."""
    copy = f"convolution_param {{ num_output: {shape[1]} kernel_size: 1 bias_term: false }}"
    text = inputs(x=shape) + layer("Convolution", "x", "a", copy, "copy") + layers
    net = make_net("force_backward: true " + text, phase)
    net.params["copy"][0].data[:, :, 0, 0] = np.eye(shape[1])
    return net


def results_of(net, random, x):
    """y, the gradient that it is given, and that of x."""
    y = net.forward(x=x)["y"].copy()
    dy = random.standard_normal(y.shape).astype(np.float32)
    return y, dy, net.backward(y=dy)["x"]


def image_shape(random, least=(1, 1)):
    return (
        int(random.integers(1, 4)),
        channels_of(random),
        *(least + random.integers(0, 18, 2)).tolist(),
    )


@seeds
@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pooling(random, method):
    kernel = random.integers(1, 6, 2)
    stride, pad = random.integers(1, kernel + 1), random.integers(0, kernel)
    pairs = ("kernel", kernel), ("stride", stride), ("pad", pad)
    options = " ".join(f"{name}_h: {pair[0]} {name}_w: {pair[1]}" for name, pair in pairs)
    x = random.integers(-5, 5, image_shape(random, kernel))  # Of ties, the first must win.
    pool = layer("Pooling", "a", "y", f"pooling_param {{ pool: {method} {options} }}")
    y, dy, dx = results_of(after_a_convolution(x.shape, pool), random, x)
    expected_y, _, expected_dx = reference.pooling(x, dy, method, kernel, stride, pad)
    assert_close(y, expected_y)
    assert_close(dx, expected_dx)


@seeds
def test_lrn(random):
    x = random.standard_normal(image_shape(random))
    size, beta = int(random.choice([1, 3, 5, 41])), random.choice([0.75, 0.6])
    lrn = layer("LRN", "a", "y", f"lrn_param {{ local_size: {size} alpha: 2 beta: {beta} k: 1.5 }}")
    y, dy, dx = results_of(after_a_convolution(x.shape, lrn), random, x)
    expected_y, expected_dx = reference.lrn(x, dy, [1], size, 1.5, 2, beta)
    assert_close(y, expected_y)
    assert_close(dx, expected_dx)


@seeds
def test_maps_and_sums_by_channel(random):
    x = random.standard_normal(image_shape(random, np.array([20, 20]))) + 30
    y, dy, dx = results_of(after_a_convolution(x.shape, layer("BatchNorm", "a", "y")), random, x)
    x, axes = x.astype(np.float32).astype(np.float64), (0, 2, 3)
    gain = (x.var(axes, keepdims=True) + 1e-5) ** -0.5
    standard = (x - x.mean(axes, keepdims=True)) * gain
    overlap = (dy * standard).mean(axes, keepdims=True, dtype=np.float64)
    assert_close(y, standard)
    assert_close(dx, (dy - dy.mean(axes, keepdims=True) - standard * overlap) * gain)


METHODS = {"direct": (3, 2, False), "winograd": (3, 1, False), "depthwise": (3, 1, True)}


@seeds
@pytest.mark.parametrize("method", METHODS)
def test_a_convolution_adds_a_residual_applies_prelu_and_writes_into_a_concat(
    random, monkeypatch, method
):
    monkeypatch.setattr(winograd, "_MIN_GAIN", 0)
    (taps, stride, is_depthwise), shape = METHODS[method], image_shape(random, np.array([4, 4]))
    groups = shape[1] if is_depthwise else 1
    window = f"num_output: {shape[1]} kernel_size: {taps} pad: 1 stride: {stride} group: {groups}"
    sampling = f"pooling_param {{ kernel_size: 1 stride: {stride} round_mode: FLOOR }}"
    net = after_a_convolution(
        shape,
        layer("Pooling", "a", "skip", sampling)
        + layer("Convolution", "a", "b", f"convolution_param {{ {window} }}")
        + layer("Eltwise", "b skip", "c")
        + layer("PReLU", "c", "c")
        + layer("Concat", "skip c", "y"),
        caffe.TEST,
    ).reuse_memory()
    weights, bias, slopes = (b.data for b in (*net.params["convolution"], *net.params["prelu"]))
    for array in net.blobs["x"].data, weights, bias, slopes:
        array[...] = random.standard_normal(array.shape)
    x, (fused,) = net.blobs["x"].data, (op for op in ops_of(net.forward) if "_and_map" in op.kind)
    assert {name for name, _ in fused.layers} == {"convolution", "eltwise", "prelu", "concat"}
    skip = x[:, :, ::stride, ::stride]
    c = reference.convolution(x, weights, skip, [stride] * 2, [1, 1], [1, 1], groups)[0]
    c += skip + bias[:, None, None]
    assert_close(
        net.blobs["y"].data, np.hstack([skip, np.where(c > 0, c, c * slopes[:, None, None])])
    )


@seeds
@pytest.mark.parametrize("method", METHODS)
def test_an_input_gradient_goes_on_through_the_activation_before_it(random, monkeypatch, method):
    monkeypatch.setattr(winograd, "_MIN_GAIN", 0)
    (taps, stride, is_depthwise), shape = METHODS[method], image_shape(random, np.array([4, 4]))
    groups, x = shape[1] if is_depthwise else 1, random.standard_normal(shape)
    window = f"num_output: {shape[1]} kernel_size: {taps} stride: {stride} group: {groups}"
    options = f'convolution_param {{ {window} weight_filler {{ type: "gaussian" }} }}'
    net = after_a_convolution(
        shape, layer("ReLU", "a", "a") + layer("Convolution", "a", "y", options)
    )
    _, dy, dx = results_of(net, random, x)
    weights = net.params["convolution"][0].data
    expected = reference.convolution(x, weights, dy, [stride] * 2, [0, 0], [1, 1], groups)[1]
    assert_close(dx, expected * (x > 0))
    assert "convolve_input_grad_and_map" in kinds(ops_of(net.backward))


@seeds
@pytest.mark.parametrize("is_bf16", [False, True])
def test_a_depthwise_convolution_joined_with_the_next(random, monkeypatch, is_bf16):
    monkeypatch.setattr(separable, "_BAND_FLOATS", 2**11)
    (size, window), channels, outputs = (
        window_of(random, 2),
        channels_of(random),
        channels_of(random),
    )
    names = "kernel_size", "stride", "pad", "dilation"
    options = " ".join(f"{name}: {values}" for name, values in zip(names, window, strict=True))
    options = f"convolution_param {{ num_output: {channels} group: {channels} {options} }}"
    pointwise = f"convolution_param {{ num_output: {outputs} kernel_size: 1 }}"
    layers = (
        layer("Convolution", "a", "b", options, "depthwise")
        + layer("ReLU" if is_bf16 else "TanH", "b", "b")
        + layer("Convolution", "b", "y", pointwise, "pointwise")
    )
    net = after_a_convolution((3, channels, *size), layers, caffe.TEST)
    like = np.zeros(net.blobs["b"].shape)
    blobs = net.reuse_memory().blobs["x"], *net.params["depthwise"], *net.params["pointwise"]
    for blob in blobs:
        blob.data[...] = random.standard_normal(blob.shape)
    x, filters, bias, matrix, last_bias = (blob.data for blob in blobs)
    if is_bf16:  # These sums are exact, and so cannot round the other way than the reference's.
        for array in x, filters, bias:
            array[...] = np.rint(array * 16) / 16
    with bf16_products() if is_bf16 else nullcontext():
        assert "convolve_separable" in kinds(ops_of(net.forward))
    b = reference.convolution(x, filters, like, *window[1:], channels)[0] + bias[:, None, None]
    matrix, b = (rounded(matrix), rounded(np.maximum(b, 0))) if is_bf16 else (matrix, np.tanh(b))
    y = np.einsum("oc,nchw->nohw", matrix[:, :, 0, 0], b) + last_bias[:, None, None]
    assert_close(net.blobs["y"].data, y)


def inner_product(random, least_rows=1):
    """Its three products' results, and then their factors."""
    rows, depth, columns = random.integers([least_rows, 1, 1], [120, 700, 90]).tolist()
    is_transposed = bool(random.integers(2))
    options = f"num_output: {columns} bias_term: false transpose: {str(is_transposed).lower()}"
    product = layer("InnerProduct", options=f"inner_product_param {{ {options} }}")
    net = make_net("force_backward: true " + inputs(x=(rows, depth)) + product)
    (weights,), x = net.params["innerproduct"], random.standard_normal((rows, depth), np.float32)
    weights.data[...] = random.standard_normal(weights.shape)
    y, dy, dx = results_of(net, random, x)
    w, dw = (array if is_transposed else array.T for array in (weights.data, weights.diff))
    return [(y, x, w), (dx, dy, w.T), (dw, x.T, dy)]


@seeds
def test_matrix_products(random):
    for result, a, b in inner_product(random):
        assert_close(result, a.astype(np.float64) @ b)


@seeds
def test_bf16_matrix_products_round_their_factors_and_nothing_else(random):
    with bf16_products():
        products = inner_product(random, least_rows=32)  # Thinner ones stay float32.
    for result, a, b in products:
        assert_close(result, rounded(a) @ rounded(b))


@seeds
@pytest.mark.parametrize("taps", [1, 3])
def test_bf16_convolutions_round_their_factors_and_nothing_else(random, taps):
    channels, outputs = (int(random.choice([64, 82])) for _ in range(2))
    shape, stride = (2, channels, *random.integers(3, 15, 2).tolist()), 1 + taps // 2
    window = f"num_output: {outputs} kernel_size: {taps} stride: {stride} pad: {taps // 2}"
    options = f'convolution_param {{ {window} weight_filler {{ type: "gaussian" }} }}'
    net = make_net(
        "force_backward: true " + inputs(x=shape) + layer("Convolution", options=options)
    )
    x, weights = random.standard_normal(shape, np.float32), net.params["convolution"][0]
    with bf16_products():
        y, dy, dx = results_of(net, random, x)
    factors, geometry = (x, weights.data, dy), ([stride] * 2, [taps // 2] * 2, [1, 1], 1)
    narrow = reference.convolution(*map(rounded, factors), *geometry)
    assert_close(y, narrow[0])
    assert_close(dx, narrow[1] if taps == 1 else reference.convolution(*factors, *geometry)[1])
    assert_close(weights.diff, narrow[2])


@seeds
@pytest.mark.parametrize("taps", [1, 4])
def test_a_bf16_forward_pass_takes_any_shape_and_keeps_a_nan_in_its_windows(
    random, monkeypatch, taps
):
    monkeypatch.setattr(winograd, "_MIN_GAIN", np.inf)
    size, (kernel, stride, pad, dilation) = window_of(random, random.choice([1, 2, 2, 3]), taps)
    pad, groups = pad if taps > 1 else [0] * len(pad), int(random.choice([1, 1, 2]))
    channels, outputs = (groups * channels_of(random) for _ in range(2))
    options = (
        f"num_output: {outputs} group: {groups} kernel_size: {kernel} stride: {stride} pad: {pad} "
        f'dilation: {dilation} weight_filler {{ type: "gaussian" }}'
    )
    x = random.standard_normal((3, channels, *size), np.float32)
    x[0, 0].flat[random.integers(0, np.prod(size), 3)] = np.nan
    convolution = layer("Convolution", options=f"convolution_param {{ {options} }}")
    net = make_net(inputs(x=x.shape) + convolution, caffe.TEST)
    with bf16_products():
        y = net.forward(x=x)["y"]
    factors = rounded(x), rounded(net.params["convolution"][0].data), np.zeros(y.shape)
    expected = reference.convolution(*factors, stride, pad, dilation, groups)[0]
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected))
    assert_close(np.nan_to_num(y), np.nan_to_num(expected))


@seeds
@pytest.mark.parametrize("transpose", ["false", "true"])
def test_a_thin_bf16_product_sees_each_change_of_the_weights_that_it_keeps(random, transpose):
    rows, depth, columns = random.integers([1, 1, 9], [32, 700, 200]).tolist()
    options = f"inner_product_param {{ num_output: {columns} transpose: {transpose} }}"
    net = make_net(inputs(x=(rows, depth)) + layer("InnerProduct", options=options), caffe.TEST)
    weights, x = net.params["innerproduct"][0], random.standard_normal((rows, depth), np.float32)
    for _ in range(2):
        weights.data[...] = w = random.standard_normal(weights.shape, np.float32)
        with bf16_products():
            y = net.forward(x=x)["y"]
        assert_close(y, rounded(x) @ rounded(w if transpose == "true" else w.T))
