"""The layers of forks that reorder, resize or filter images."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, ShapeError
from caffe_facade.proto.caffe_pb2 import NetState
from caffe_facade.tools.summary import summarize
from tests.layers.cases import Bottom, Case, apart, forward, normal, positive
from tests.support import assert_close, inputs, layer, make_net, write

IMAGES = 2, 3, 4, 5
WINDOW = "kernel_size: 3 pad: 1 stride: 2"
MASK = Bottom(
    IMAGES,
    lambda random, shape: np.reshape([random.permutation(80)[:20] for _ in range(6)], shape),
    differentiable=False,
)
CASES = [
    Case("Permute", [IMAGES], "permute_param { order: [0, 2, 3, 1] }"),
    Case("ShuffleChannel", [(2, 6, 2, 3)], "shuffle_channel_param { group: 2 }"),
    Case("Reorg", [(2, 8, 4, 6)], "reorg_param { stride: 2 }"),
    Case("Reorg", [(2, 8, 3, 2)], "reorg_param { stride: 2 reverse: true }", name="reverse"),
    Case("Upsample", [IMAGES], "upsample_param { scale: 3 }"),
    Case("Upsample", [IMAGES, MASK], name="mask"),
    Case("Interp", [IMAGES], "interp_param { height: 7 width: 19 }"),
    Case("Interp", [(1, 2, 9, 8)], "interp_param { shrink_factor: 3 pad_beg: -1 }", name="shrink"),
    Case("ConvolutionDepthwise", [IMAGES], f"convolution_param {{ {WINDOW} }}"),
    Case(
        "DepthwiseConvolution", [IMAGES], f"convolution_param {{ {WINDOW} num_output: 3 group: 3 }}"
    ),
    Case(
        "Pooling",
        [Bottom(IMAGES, apart)],
        "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }",
        name="ceil-mode",
    ),
]


@pytest.mark.parametrize(
    ("given", "order"), [([0, 2, 3, 1], [0, 2, 3, 1]), ([2], [2, 0, 1, 3]), ([], [0, 1, 2, 3])]
)
def test_permute_transposes(device, random, given, order):
    x = normal(random, IMAGES)
    assert_close(forward("Permute", f"permute_param {{ order: {given} }}", x=x), x.transpose(order))


def test_shuffle_channel_interleaves_the_groups(device, random):
    x = normal(random, (2, 6, 2, 3))
    y = forward("ShuffleChannel", "shuffle_channel_param { group: 2 }", x=x)
    assert_close(y, x[:, [0, 3, 1, 4, 2, 5]])


def depth_to_space(x, s):
    images, channels, height, width = x.shape
    y = np.empty((images, channels // s**2, height * s, width * s), x.dtype)
    for block, part in enumerate(np.split(x, s * s, axis=1)):
        y[:, :, block // s :: s, block % s :: s] = part
    return y


@pytest.mark.parametrize("s", [2, 3])
def test_reorg_has_darknets_order(device, random, s):
    x = normal(random, (2, 2 * s * s, 2 * s, 3 * s))
    y = forward("Reorg", f"reorg_param {{ stride: {s} reverse: true }}", x=x)
    assert_close(y, depth_to_space(x, s))
    # Forward, it undoes that move of memory, and then gives the result the opposite shape.
    y = forward("Reorg", f"reorg_param {{ stride: {s} }}", x=x)
    assert y.shape == (2, 2 * s**4, 2, 3)
    assert_close(depth_to_space(y.reshape(x.shape), s).ravel(), x.ravel())


@pytest.mark.parametrize(("options", "scale"), [("", 1), ("upsample_param { scale: 4 }", 4)])
def test_upsample_with_one_bottom_repeats_pixels(device, random, options, scale):
    x = normal(random, IMAGES).astype(np.float32)
    expected = x.repeat(scale, 2).repeat(scale, 3)
    np.testing.assert_array_equal(forward("Upsample", options, x=x), expected)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("", (8, 10)),
        ("scale: 2 pad_out_h: true", (7, 10)),
        ("scale_h: 3 scale_w: 2 pad_out_w: true", (12, 9)),
        ("scale: 2 upsample_h: 3 upsample_w: 4", (3, 4)),
    ],
)
def test_unpooling_places_values_and_the_last_wins(device, random, options, size):
    x, mask = normal(random, IMAGES), random.integers(np.prod(size), size=IMAGES)
    expected = np.zeros((2, 3, *size))
    for index in np.ndindex(IMAGES):
        expected[index[:2]].flat[mask[index]] = x[index]
    assert_close(forward("Upsample", f"upsample_param {{ {options} }}", x=x, mask=mask), expected)


def test_unpooling_undoes_a_pooling_of_any_size(device, random):
    pool = layer("Pooling", "x", "p mask", "pooling_param { kernel_size: 2 stride: 2 }")
    net = make_net(inputs(x=(1, 2, 2, 2)) + pool + layer("Upsample", "p mask"))
    net.blobs["x"].reshape(1, 2, 4, 6)
    x = positive(random, (1, 2, 4, 6)).astype(np.float32)
    maxima = x.reshape(1, 2, 2, 2, 3, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    assert_close(net.forward(x=x)["y"], x * (x == maxima))


@pytest.mark.parametrize("place", [-1, 8, 1e30, np.nan])
def test_a_mask_out_of_range_is_an_error(device, place):
    with pytest.raises(DataError, match="a plane of the top has 8 pixels"):
        forward("Upsample", x=[[[[1, 2]]]], mask=[[[[0, place]]]])


@pytest.mark.parametrize(
    ("options", "crop", "size"),
    [
        ("height: 20 width: 37", np.s_[:], (20, 37)),
        ("height: 1 width: 3", np.s_[:], (1, 3)),
        ("zoom_factor: 4", np.s_[:], (25, 33)),
        ("shrink_factor: 2", np.s_[:], (4, 5)),
        ("shrink_factor: 4 zoom_factor: 3", np.s_[:], (4, 7)),
        ("zoom_factor: 1 height: 2 width: 2", np.s_[:], (7, 9)),
        ("zoom_factor: 2 pad_beg: -1 pad_end: -2", np.s_[1:-2], (7, 11)),
        ("height: 3 width: 3 pad_end: -6", np.s_[:-6], (3, 3)),
    ],
)
def test_interp_is_bilinear_with_aligned_corners(device, random, options, crop, size):
    x = normal(random, (2, 2, 7, 9))
    seen = x[:, :, crop, crop]
    axes = (np.linspace(0, n - 1, m) for n, m in zip(seen.shape, (2, 2, *size), strict=True))
    expected = ndimage.map_coordinates(seen, np.meshgrid(*axes, indexing="ij"), order=1)
    assert_close(forward("Interp", f"interp_param {{ {options} }}", x=x), expected)


DEPTHWISE = [("ConvolutionDepthwise", ""), ("DepthwiseConvolution", "num_output: 3 group: 3")]


@pytest.mark.parametrize(("kind", "options"), DEPTHWISE)
def test_depthwise_types_filter_each_channel(device, random, kind, options):
    text = inputs(x=IMAGES) + layer(kind, options=f"convolution_param {{ {WINDOW} {options} }}")
    net = make_net(text + layer("Scale", "y", "y") + layer("ReLU", "y", "y"), caffe.TEST)
    for array in net.params_data:
        array[...] = normal(random, array.shape)
    (weights, bias, scale), x = net.params_data, normal(random, IMAGES)
    y = np.empty(IMAGES)
    for n, c in itertools.product(range(2), range(3)):
        y[n, c] = (ndimage.correlate(x[n, c], weights[c, 0], mode="constant") + bias[c]) * scale[c]
    assert_close(net.forward(x=x)["y"], y[:, :, ::2, ::2].clip(0))


@pytest.mark.parametrize(("kind", "options"), DEPTHWISE)
def test_a_summary_counts_depthwise_flops(kind, options):
    text = inputs(x=IMAGES) + layer(kind, options=f"convolution_param {{ {WINDOW} {options} }}")
    assert f" {2 * 36 * 9} " in summarize(write(text), NetState(), {})


@pytest.mark.parametrize(("mode", "expected"), [("true", [2, 4, 5]), ("false", [2, 4])])
def test_ceil_mode_says_how_a_poolings_size_is_rounded(device, mode, expected):
    window = "kernel_h: 1 kernel_w: 2 stride: 2"
    y = forward("Pooling", f"pooling_param {{ {window} ceil_mode: {mode} }}", x=[[[range(1, 6)]]])
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("Permute", "permute_param { order: [1, 1] }", ShapeError, "at most once"),
        ("Permute", "permute_param { order: 4 }", ShapeError, "must name axes"),
        ("ShuffleChannel", "shuffle_channel_param { group: 2 }", ShapeError, "must divide"),
        ("Reorg", "", DefinitionError, "stride"),
        ("Reorg", "reorg_param { stride: 2 }", ShapeError, "must divide"),
        ("Upsample", "upsample_param { scale: 0 }", DefinitionError, "at least 1"),
        ("Upsample", "upsample_param { upsample_h: 2 }", DefinitionError, "needs a mask"),
        ("Interp", "interp_param { height: 2 }", DefinitionError, "both height and width"),
        ("Interp", "interp_param { zoom_factor: 2 pad_end: 1 }", DefinitionError, "negative"),
        ("Interp", "interp_param { zoom_factor: 2 pad_end: -4 }", ShapeError, "leave nothing"),
        ("Interp", "interp_param { zoom_factor: 2000000000 }", ShapeError, "too large"),
        (
            "Pooling",
            "pooling_param { kernel_size: 2 ceil_mode: true round_mode: FLOOR }",
            DefinitionError,
            "contradict",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused(kind, options, error, message):
    with pytest.raises(error, match=message):
        forward(kind, options, x=np.zeros(IMAGES))
