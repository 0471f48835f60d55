import numpy as np
import pytest

from caffe_facade.errors import DefinitionError, ShapeError
from tests import reference
from tests.layers.cases import Bottom, Case, apart, forward
from tests.support import assert_close, inputs, layer, make_net


def convolution(options):
    return f"convolution_param {{ num_output: 4 {options} }}"


OVERHANGING = "kernel_size: [5, 2] stride: 3 pad: 1"
CASES = [
    Case("InnerProduct", [(2, 3, 4)], "inner_product_param { num_output: 5 }"),
    Case(
        "InnerProduct",
        [(2, 3, 4)],
        "inner_product_param { num_output: 5 axis: -1 transpose: true bias_term: false }",
        name="transposed",
    ),
    Case("Convolution", [(2, 4, 6, 5)], convolution("kernel_size: 3 stride: 2 pad: 1 group: 2")),
    Case("Convolution", [(2, 2, 3, 7)] * 2, convolution("kernel_size: 2 axis: 2"), 2, name="two"),
    Case("Convolution", [(2, 4, 3, 5)], convolution("kernel_size: 3 pad: 1"), in_place=True),
    Case("Convolution", [(2, 2, 2, 7)] * 2, convolution(OVERHANGING), 2, name="overhanging"),
    Case("Deconvolution", [(2, 6, 3, 4)], convolution("kernel_size: 3 stride: 2 pad: 1 group: 2")),
    Case("Deconvolution", [(2, 2, 3, 5)] * 2, convolution("kernel_size: 2 axis: 2"), 2, name="two"),
    Case("Deconvolution", [(2, 4, 3, 5)], convolution("kernel_size: 3 pad: 1"), in_place=True),
    Case("Im2col", [(2, 2, 6, 5)], convolution("kernel_size: 3 stride: 2 pad: 1")),
    Case("Im2col", [(2, 2, 2, 7)], convolution(OVERHANGING), name="overhanging"),
    Case("Im2col", [(2, 4, 3, 5)], convolution("kernel_size: 2 dilation: 2 axis: 0"), name="3d"),
    Case(
        "Pooling",
        [Bottom((2, 2, 5, 6), apart)],
        "pooling_param { kernel_size: 3 stride: 2 }",
        name="max",
    ),
    Case("Pooling", [(2, 2, 5, 6)], "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    Case("Split", [(2, 3)], tops=11),
]


@pytest.mark.parametrize("transpose", [False, True])
def test_inner_product_flattens_from_its_axis(device, random, transpose):
    options = f"inner_product_param {{ num_output: 6 axis: 2 transpose: {transpose} }}"
    net = make_net(inputs(x=(2, 3, 4, 5)) + layer("InnerProduct", options=options))
    x, weights, bias = (random.standard_normal(shape) for shape in [(2, 3, 4, 5), (6, 20), (6,)])
    net.params_data = [weights.T if transpose else weights, bias]
    assert_close(net.forward(x=x)["y"], x.reshape(2, 3, 20) @ weights.T + bias)


def test_global_pooling_covers_the_whole_image(device, random):
    x = random.standard_normal((2, 3, 7, 4))
    y = forward("Pooling", "pooling_param { pool: AVE global_pooling: true }", x=x)
    assert_close(y, x.mean((2, 3), keepdims=True))


@pytest.mark.parametrize(("options", "size"), [("", 16), ("round_mode: FLOOR", 15)])
def test_pooling_rounds_its_size_up_unless_told_otherwise(options, size):
    pool = layer("Pooling", options=f"pooling_param {{ kernel_size: 3 stride: 2 {options} }}")
    assert make_net(inputs(x=(1, 1, 32, 32)) + pool).blobs["y"].shape == (1, 1, size, size)


def test_deconvolution_with_the_bilinear_filler_doubles_a_ramp(device):
    options = "kernel_size: 4 stride: 2 pad: 1 group: 4 weight_filler { type: 'bilinear' }"
    y = forward("Deconvolution", convolution(options), x=np.tile(np.arange(5), (1, 4, 3, 1)))
    assert_close(y[..., 1:-1, 1:-1], np.tile(np.arange(0.25, 4, 0.5), (1, 4, 4, 1)))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "pad", "dilation"),
    [
        ([9], [3], [2], [0], [2]),
        ([6, 7], [3, 2], [1, 3], [2, 1], [2, 1]),
        ([4, 3, 5], [2, 3, 1], [2, 1, 2], [0, 1, 1], [1, 1, 1]),
    ],
)
def test_filters_times_im2col_are_a_convolution(
    device, random, size, kernel, stride, pad, dilation
):
    x, weights = random.standard_normal((2, 3, *size)), random.standard_normal((4, 3, *kernel))
    options = f"kernel_size: {kernel} stride: {stride} pad: {pad} dilation: {dilation}"
    columns = forward("Im2col", f"convolution_param {{ {options} }}", x=x)
    y = np.einsum("ok,nk...->no...", weights.reshape(4, -1), columns)
    assert_close(y, reference.convolution(x, weights, y, stride, pad, dilation, 1)[0])


def test_a_convolution_in_place_gives_what_a_separate_top_would(device, random):
    conv = layer("Convolution", "x", "x", convolution("kernel_size: 3 pad: 1"))
    net = make_net(inputs(x=(2, 4, 5, 6)) + conv)
    x, weights = random.standard_normal((2, 4, 5, 6)), random.standard_normal((4, 4, 3, 3))
    net.params_data = [weights, np.zeros(4)]
    expected = reference.convolution(x, weights, x, [1, 1], [1, 1], [1, 1], 1)[0]
    assert_close(net.forward(x=x)["x"], expected)


@pytest.mark.parametrize(
    ("kind", "top", "options", "error", "message"),
    [
        ("Convolution", "x", convolution("kernel_size: 3"), ShapeError, "in place"),
        ("Pooling", "x", "pooling_param { kernel_size: 1 }", DefinitionError, "in place"),
        ("Deconvolution", "y", convolution("kernel_size: 2 pad: 3"), ShapeError, "no output"),
        ("Im2col", "y", convolution("kernel_size: 6"), ShapeError, "does not fit"),
    ],
)
def test_a_top_that_cannot_be_made_is_refused(kind, top, options, error, message):
    with pytest.raises(error, match=message):
        make_net(inputs(x=(1, 4, 5, 5)) + layer(kind, "x", top, options))


@pytest.mark.parametrize("kind", ["Convolution", "Im2col"])
def test_a_kernel_may_overhang_by_less_than_a_stride(device, kind):
    options = convolution("kernel_size: 3 stride: 2 weight_filler { value: 1 }")
    net = make_net(inputs(x=(1, 1, 3, 5)) + layer(kind, options=options))
    net.forward(x=np.ones((1, 1, 3, 5)))
    net.blobs["x"].reshape(1, 1, 2, 5)
    y = net.forward(x=np.arange(10).reshape(1, 1, 2, 5))["y"][0]
    assert (y[0] if kind == "Convolution" else y.sum(axis=0)).tolist() == [[21, 33]]
    net.blobs["x"].reshape(1, 1, 1, 5)
    with pytest.raises(ShapeError, match="does not fit"):
        net.forward()
