"""A net that reuses its memory, against the same net with every blob computed in full."""

import numpy as np
import pytest

import caffe_facade as caffe
from tests.engine.support import ops_of
from tests.support import assert_close, inputs, layer, make_net


def convolution(bottom, top, outputs, window="kernel_size: 1"):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
    options = f"convolution_param {{ num_output: {outputs} {window} {fillers} }}"
    return layer("Convolution", bottom, top, options, top)


def end_of_a_stage(shape, inner, left, right, join=None):
    """A residual block, whose result both branches of the next one read."""
    return (
        inputs(x=shape)
        + convolution("x", "skip", 19)
        + convolution("skip", "a", 6, inner)
        + layer("ReLU", "a", "a", name="relu_a")
        + convolution("a", "b", 19)
        + (join or layer("Eltwise", "skip b", "sum"))
        + layer("ReLU", "sum", "sum", name="relu_sum")
        + convolution("sum", "left", 5, f"kernel_size: 1 {left}")
        + convolution("sum", "right", 7, right)
    )


def computed_sizes(text, random, keep=()):
    """The size of each convolution's result, once the outputs have been seen to be right."""
    whole, net = (make_net(text, caffe.TEST) for _ in range(2))
    net.reuse_memory(keep).share_with(whole)
    x = random.standard_normal(whole.blobs["x"].shape)
    ops = ops_of(lambda: net.forward(x=x))
    for name, expected in whole.forward(list(keep), x=x).items():
        assert_close(net.blobs[name].data, expected)
    convolutions = (op for op in ops if op.kind in ("convolve", "convolve_and_map"))
    return {op.layers[0].name: op.arguments[0].out_size for op in convolutions}


@pytest.mark.parametrize("seed", range(8))
def test_a_stride_moves_up_through_a_residual_block(seed):
    random = np.random.default_rng(seed)
    rank = int(random.choice([1, 2, 2, 3]))
    size, stride = random.integers(4, 12, rank), random.integers([2, 1, 1][:rank], 4)
    reach, sampling = int(random.integers(1, 3)), f"stride: {stride.tolist()}"
    inner = f"kernel_size: 3 pad: {reach} dilation: {reach}"
    shape = int(random.integers(1, 3)), 3, *size.tolist()
    text = end_of_a_stage(shape, inner, sampling, f"kernel_size: 1 {sampling}")
    sizes, sampled = computed_sizes(text, random), tuple(-(-size // stride))
    assert sizes == {"skip": tuple(size), **dict.fromkeys(["a", "b", "left", "right"], sampled)}


@pytest.mark.parametrize(
    ("right", "keep"),
    [
        ("kernel_size: 1 stride: 2", ["sum"]),
        ("kernel_size: 1 stride: 3", []),
        ("kernel_size: 1 stride: 2 pad: 1", []),
        ("kernel_size: 3 stride: 2", []),
        ("kernel_size: 1", []),
    ],
)
def test_pixels_that_anything_else_reads_are_computed(random, right, keep):
    text = end_of_a_stage((2, 3, 9, 8), "kernel_size: 3 pad: 1", "stride: 2", right)
    sizes = computed_sizes(text, random, keep)
    assert sizes["a"] == sizes["b"] == (9, 8)


@pytest.mark.parametrize(
    "join",
    [
        layer("Concat", "skip b", "sum"),
        layer("Eltwise", "skip b skip", "sum"),
        layer("PReLU", "b", "sum"),
        layer("TanH", "skip", "other") + layer("Eltwise", "b skip other", "sum"),
        layer("Pooling", "skip", "mean", "pooling_param { global_pooling: true }")
        + layer("Flatten", "mean", "gains")
        + layer("Scale", "b gains", "sum", "scale_param { axis: 0 }"),
    ],
    ids=["concat", "twice", "by channel", "three terms", "by image"],
)
@pytest.mark.parametrize("images", [1, 2])
def test_other_ends_of_a_block_keep_their_results(random, join, images):
    windows = "kernel_size: 3 pad: 1", "stride: 2", "kernel_size: 1 stride: 2"
    text = end_of_a_stage((images, 3, 9, 8), *windows, join)
    assert computed_sizes(text, random)["left"] == (5, 4)
