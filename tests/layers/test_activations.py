import numpy as np
import pytest
from scipy import special

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError
from tests.layers.cases import Bottom, Case, apart, both_ways, forward, gradients, positive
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


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("Sigmoid", "", special.expit),
        ("TanH", "", np.tanh),
        ("BNLL", "", lambda x: np.logaddexp(0, x)),
        ("AbsVal", "", np.abs),
        ("ELU", "elu_param { alpha: 2 }", lambda x: x.clip(0) + 2 * np.expm1(x.clip(None, 0))),
        ("Swish", "swish_param { beta: 2 }", lambda x: x * special.expit(2 * x)),
        ("Clip", "clip_param { min: -1 max: 6 }", lambda x: x.clip(-1, 6)),
        ("Threshold", "threshold_param { threshold: 0.5 }", lambda x: x > 0.5),
        ("Power", "power_param { scale: 2 shift: 1 }", lambda x: 2 * x + 1),
        ("Power", "power_param { power: 2 shift: 1 }", lambda x: (x + 1) ** 2),
        ("Power", "power_param { power: 3 scale: 0.5 }", lambda x: (x / 2) ** 3),
        ("Power", "power_param { power: 0 }", np.ones_like),
        ("Power", "power_param { power: 3 scale: 0 shift: 2 }", lambda x: np.full_like(x, 8)),
        ("Exp", "exp_param { scale: 0.01 }", lambda x: np.exp(x / 100)),
        ("Exp", "exp_param { base: 2 scale: 0.1 shift: 1 }", lambda x: 2 ** (x / 10 + 1)),
        ("Log", "log_param { shift: 501 }", lambda x: np.log(x + 501)),
        ("Log", "log_param { base: 2 scale: -1 shift: 501 }", lambda x: np.log2(501 - x)),
    ],
)
def test_activations_follow_their_definitions_out_to_extremes(device, kind, options, expected):
    x = np.array([-500, -20, -1.5, -0.25, 0, 0.5, 3, 20, 500])
    np.testing.assert_allclose(forward(kind, options, x=x), expected(x), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("kind", "options", "slopes"),
    [
        ("AbsVal", "", [-1, 0, 1]),
        ("ELU", "elu_param { alpha: 0.5 }", [0, 0.5, 1]),
        ("BNLL", "", [0, 0.5, 1]),
        ("Swish", "", [0, 0.5, 1]),
        ("Clip", "clip_param { min: 0 max: 500 }", [0, 1, 1]),
        ("Power", "power_param { power: 3 }", [750000, 0, 750000]),
    ],
)
def test_slopes_at_zero_and_at_extremes(device, kind, options, slopes):
    assert_close(gradients(kind, options, 1, x=[-500, 0, 500])[0], slopes)


@pytest.mark.parametrize(
    ("kind", "top", "options", "message"),
    [
        ("Exp", "y", "exp_param { base: 0 }", "base is 0, but must be positive"),
        ("Log", "y", "log_param { base: 1 }", "no logarithm"),
        ("Clip", "y", "clip_param { min: 0 }", "both min and max"),
        ("AbsVal", "x", "", "cannot work in place"),
    ],
)
def test_impossible_options_are_refused(kind, top, options, message):
    with pytest.raises(DefinitionError, match=message):
        forward(kind, options, top, x=[1])


def test_threshold_refuses_to_pass_a_gradient_back():
    with pytest.raises(DefinitionError, match=r"'threshold'.* no gradient"):
        gradients("Threshold", "propagate_down: true loss_weight: 1", 1, x=[1])


def test_a_deployed_dropout_ignores_its_ratio():
    dropout = layer("Dropout", options="dropout_param { dropout_ratio: 1 }")
    net = make_net(inputs(x=(2,)) + dropout, caffe.TEST)
    assert net.forward(x=np.array([3, 4]))["y"].tolist() == [3, 4]
