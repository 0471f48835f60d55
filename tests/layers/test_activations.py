import numpy as np
import pytest

import caffe_facade as caffe
from tests.layers.cases import Bottom, Case, apart, both_ways, forward, positive
from tests.support import assert_close, inputs, layer, make_net

CASES = [
    Case("ReLU", [Bottom((2, 3, 4), apart)]),
    Case("ReLU", [Bottom((2, 3, 4), apart)], "relu_param { negative_slope: 0.3 }", in_place=True),
    Case("Dropout", [(4, 6)], "dropout_param { dropout_ratio: 0.3 }"),
    Case("Dropout", [(4, 6)], in_place=True),
    Case("Dropout", [(4, 6)], phase=caffe.TEST, name="test-phase"),
    *both_ways("ELU", [Bottom((2, 3, 4), apart)], "elu_param { alpha: 0.6 }"),
    *both_ways("Sigmoid", [(3, 4)]),
    *both_ways("TanH", [(3, 4)]),
    *both_ways("Swish", [(3, 4)], "swish_param { beta: 1.5 }"),
    *both_ways("BNLL", [(3, 4)]),
    Case("AbsVal", [Bottom((3, 4), apart)]),
    *both_ways("Clip", [Bottom((3, 4), apart)], "clip_param { min: -0.2 max: 0.3 }"),
    *both_ways("Exp", [(3, 4)], "exp_param { base: 2 scale: 0.7 shift: -1 }"),
    *both_ways("Log", [Bottom((3, 4), positive)], "log_param { base: 10 scale: 2 shift: 1 }"),
    *(
        Case(
            "Power",
            [Bottom((3, 4), positive)],
            f"power_param {{ power: {power} scale: 0.7 shift: 0.4 }}",
            in_place=power > 0,
            name=str(power),
        )
        for power in (-1.5, 0, 1, 2, 3)
    ),
]
WITHOUT_GRADIENT = ["Threshold"]


@pytest.mark.parametrize("top", ["y", "x"], ids=["separate", "in-place"])
@pytest.mark.parametrize(
    ("slope", "y", "dx"), [(0, [0, 0, 5], [0, 0, 8]), (0.25, [-1, 0, 5], [2, 2, 8])]
)
def test_relu_takes_the_negative_slope_at_zero(device, top, slope, y, dx):
    relu = layer("ReLU", "x", top, f"relu_param {{ negative_slope: {slope} }}")
    net = make_net("force_backward: true " + inputs(x=(3,)) + relu)
    np.testing.assert_array_equal(net.forward(x=[-4, 0, 5])[top], y)
    np.testing.assert_array_equal(net.backward(**{top: [8, 8, 8]})["x"], dx)


def test_dropout_keeps_the_stated_share_and_draws_anew_each_pass(device):
    net = make_net(
        inputs(x=(40000,)) + layer("Dropout", options="dropout_param { dropout_ratio: 0.2 }")
    )
    first, second = (net.forward(x=np.ones(40000))["y"].copy() for _ in range(2))
    assert_close(np.unique(first), [0, 1.25])
    assert abs(np.mean(first > 0) - 0.8) < 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def test_dropout_is_the_identity_in_the_test_phase(device, random):
    x = random.standard_normal(50).astype(np.float32)
    np.testing.assert_array_equal(forward("Dropout", phase=caffe.TEST, x=x), x)


def test_a_seed_repeats_dropout_and_is_the_same_on_every_back_end(device):
    def mask(seed):
        caffe.set_random_seed(seed)
        return forward("Dropout", x=np.ones(201)).tolist()

    first, other = mask(5), mask(6)
    caffe.set_mode_cpu()
    assert mask(5) == first != other
