import numpy as np
import pytest

from caffe_facade.errors import ShapeError
from tests.layers.cases import Bottom, Case, apart, both_ways, forward
from tests.support import assert_close, inputs, layer, make_net

CASES = [
    *both_ways("Bias", [(2, 3, 4)]),
    Case("Bias", [(2, 3, 4), (2, 3)], "bias_param { axis: 0 }", name="bottom"),
    *both_ways("Scale", [(2, 3, 4)], "scale_param { bias_term: true }"),
    Case("Scale", [(2, 3)], "scale_param { axis: 0 num_axes: -1 }", name="whole"),
    *both_ways("Scale", [(2, 3, 4), (3,)], "scale_param { bias_term: true }", name="bottom"),
    Case("Scale", [(2, 3), ()], name="scalar-bottom"),
    *both_ways("PReLU", [Bottom((2, 3, 4), apart)]),
    Case("PReLU", [Bottom((4, 3), apart)], "prelu_param { channel_shared: true }", name="shared"),
]


@pytest.mark.parametrize(
    ("option", "shape", "spread"),
    [
        ("", (3,), (3, 1)),
        ("axis: 0 num_axes: 2", (2, 3), (2, 3, 1)),
        ("axis: -2 num_axes: -1", (3, 4), (3, 4)),
        ("num_axes: 0", (), ()),
    ],
)
def test_scale_and_bias_span_the_chosen_axes(device, random, option, shape, spread):
    net = make_net(
        inputs(x=(2, 3, 4))
        + layer("Scale", "x", "y", f"scale_param {{ {option} bias_term: true }}")
        + layer("Bias", "y", "y", f"bias_param {{ {option} }}")
    )
    x = random.standard_normal((2, 3, 4))
    assert_close(net.forward(x=x)["y"], x)  # They start as the identity.
    values = random.standard_normal((3, *shape))
    for blob, value in zip([*net.params["scale"], *net.params["bias"]], values, strict=True):
        assert blob.shape == shape
        blob.data[...] = value
    scale, shift, bias = values.reshape(3, *spread)
    assert_close(net.forward(x=x)["y"], x * scale + shift + bias)


@pytest.mark.parametrize(("kind", "combine"), [("Scale", np.multiply), ("Bias", np.add)])
def test_a_second_bottom_takes_the_place_of_the_parameter(device, random, kind, combine):
    x, other = random.standard_normal((2, 3, 4)), random.standard_normal((2, 3))
    y = forward(kind, f"{kind.lower()}_param {{ axis: 0 }}", x=x, other=other)
    assert_close(y, combine(x, other[..., None]))


@pytest.mark.parametrize(("frozen", "scale_diff", "bias_diff"), [(0, 0, 2), (1, 7, 0)])
def test_a_frozen_parameter_gets_no_gradient(device, frozen, scale_diff, bias_diff):
    rates = " ".join(f"param {{ lr_mult: {int(index != frozen)} }}" for index in range(2))
    options = f"{rates} scale_param {{ bias_term: true filler {{ value: 2 }} }} loss_weight: 1"
    net = make_net(inputs(x=(2, 1)) + layer("Scale", "x", "x", options))
    net.forward(x=[[3], [4]])
    net.backward()
    assert [blob.diff.item() for blob in net.params["scale"]] == [scale_diff, bias_diff]


def test_prelu_starts_at_a_quarter_and_has_a_slope_for_each_channel(device):
    net, x = make_net(inputs(x=(1, 2, 2)) + layer("PReLU")), [[[-4, 4], [-8, 8]]]
    assert net.forward(x=x)["y"].tolist() == [[[-1, 4], [-2, 8]]]
    net.params["prelu"][0].data[...] = [-1, 0.5]
    assert net.forward(x=x)["y"].tolist() == [[[4, 4], [-4, 8]]]


@pytest.mark.parametrize("kind", ["Scale", "Bias", "PReLU"])
def test_a_bottom_with_other_channels_is_refused(kind):
    net = make_net(inputs(x=(2, 3)) + layer(kind))
    net.blobs["x"].reshape(2, 4)
    with pytest.raises(ShapeError, match=r"shape \(3,\) from axis 1 on.* has \(4,\)"):
        net.forward()


def test_more_axes_than_the_bottom_has_are_refused():
    with pytest.raises(ShapeError, match="does not have 2 axes from axis 1"):
        forward("Scale", "scale_param { num_axes: 2 }", x=np.ones((2, 3)))
