import pytest

from tests.layers.cases import Bottom, Case, apart, forward
from tests.support import assert_close, inputs, layer, make_net


def convolution(options):
    return f"convolution_param {{ num_output: 4 {options} }}"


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
