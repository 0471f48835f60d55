import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ShapeError
from tests import reference
from tests.layers.cases import Bottom, Case, apart, forward, positive
from tests.support import assert_close, inputs, layer, make_net

STOCHASTIC = "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }"


def pyramid(height, method="MAX"):
    return f"spp_param {{ pyramid_height: {height} pool: {method} }}"


def large(random, shape):
    """Values beside which a small step hardly changes anyone's chance."""
    return random.uniform(10, 20, shape)


CASES = [
    Case("Pooling", [Bottom((1, 2, 4, 5), large)], STOCHASTIC, name="sampled"),
    Case("Pooling", [Bottom((2, 2, 5, 6), positive)], STOCHASTIC, phase=caffe.TEST, name="mean"),
    Case("SPP", [Bottom((2, 2, 7, 10), apart)], pyramid(3), name="max"),
    Case("SPP", [(2, 2, 7, 10)], pyramid(3, "AVE"), name="average"),
    Case("SPP", [(2, 3, 4, 5)], pyramid(1, "AVE"), name="one-level"),
]


def test_stochastic_pooling_weighs_each_element_by_itself_in_testing(device, random):
    x = random.uniform(0, 1, (2, 3, 4, 4))
    x[0, 0] = 0
    expected = np.zeros((2, 3, 2, 2))
    for row, column in np.ndindex(2, 2):
        window = x[..., 2 * row : 2 * row + 3, 2 * column : 2 * column + 3]
        expected[..., row, column] = (window**2).sum((2, 3)) / (window.sum((2, 3)) + 1e-30)
    assert_close(forward("Pooling", STOCHASTIC, phase=caffe.TEST, x=x), expected)


def test_stochastic_pooling_picks_in_proportion_and_passes_the_gradient_there(device):
    options = "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }"
    x = np.tile([[1, 0], [3, 6]], (4, 5, 20, 25))
    net = make_net("force_backward: true " + inputs(x=x.shape) + layer("Pooling", options=options))
    y = net.forward(x=x)["y"].copy()
    assert set(y.ravel()) == {1, 3, 6}
    np.testing.assert_allclose([(y == v).mean() for v in (1, 3, 6)], [0.1, 0.3, 0.6], atol=0.03)
    dx = net.backward(y=np.ones(y.shape))["x"]
    np.testing.assert_array_equal(dx, x == y.repeat(2, 2).repeat(2, 3))


@pytest.mark.parametrize(
    ("kind", "options"), [("Pooling", STOCHASTIC), ("SPP", pyramid(2, "STOCHASTIC"))]
)
def test_stochastic_pooling_draws_afresh_until_it_is_seeded_again(device, random, kind, options):
    x = random.uniform(1, 2, (2, 4, 9, 9))
    net = make_net(inputs(x=x.shape) + layer(kind, options=options))
    first, second = (net.forward(x=x)["y"].copy() for _ in range(2))
    assert (first != second).any()
    caffe.set_random_seed(0)
    np.testing.assert_array_equal(net.forward(x=x)["y"], first)


def test_a_sampled_window_beyond_the_image_gives_zero(device):
    options = "pooling_param { pool: STOCHASTIC kernel_size: 1 stride: 3 }"
    y = forward("Pooling", options, x=np.full((1, 1, 2, 2), 5))
    np.testing.assert_array_equal(y.ravel(), [5, 0, 0, 0])


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_spp_gives_as_many_outputs_for_any_size_of_image(device, random, method):
    net = make_net(inputs(x=(2, 3, 8, 8)) + layer("SPP", options=pyramid(3, method)))
    x = random.standard_normal((2, 3, 13, 7))
    net.blobs["x"].reshape(*x.shape)
    levels = [(1, (13, 7), (0, 0)), (2, (7, 4), (1, 1)), (4, (4, 2), (2, 1))]
    parts = [
        reference.pooling(x, np.zeros((2, 3, bins, bins)), method, kernel, kernel, pad)[0]
        for bins, kernel, pad in levels
    ]
    assert_close(net.forward(x=x)["y"], np.hstack([part.reshape(2, -1) for part in parts]))


def test_a_pyramid_of_one_level_keeps_four_axes(device, random):
    x = random.standard_normal((2, 3, 4, 5))
    assert_close(forward("SPP", pyramid(1), x=x), x.max((2, 3), keepdims=True))


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("SPP", pyramid(0), DefinitionError, "pyramid_height is 0"),
        ("SPP", pyramid(4), ShapeError, "8 x 8 bins"),
        ("Pooling", STOCHASTIC.replace("stride", "pad"), DefinitionError, "takes none"),
    ],
)
def test_windows_that_make_no_sense_are_refused(kind, options, error, message):
    with pytest.raises(error, match=message):
        make_net(inputs(x=(1, 1, 4, 4)) + layer(kind, options=options))
