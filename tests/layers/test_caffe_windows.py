"""The Normalize, Flip and Insanity of caffe-windows."""

import numpy as np
import pytest
from scipy import stats

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ShapeError, WeightsError
from tests.layers.cases import Bottom, Case, apart, both_ways, forward, gradients
from tests.support import assert_all_close, assert_close, inputs, layer, make_net

IMAGES = Bottom((2, 3, 2, 4), apart)
L1 = 'normalize_param { normalize_type: "L1" bp_norm: true }'
CASES = [
    *both_ways("Normalize", [IMAGES], "normalize_param {}", name="windows"),
    Case("Normalize", [IMAGES], L1, tops=2, name="L1"),
    Case("Flip", [IMAGES]),
    *both_ways("Insanity", [IMAGES]),
    Case("Insanity", [IMAGES], phase=caffe.TEST, name="test"),
]
BARE = inputs(x=[2, 3]) + layer("Normalize")


def test_normalize_divides_by_either_norm_and_gives_four_axes(device, random):
    x = random.normal(size=(2, 3)) / 100
    l2 = np.sqrt(np.square(x).sum(1, keepdims=True) + 1e-6)
    for options, norm in ("", l2), (L1, np.abs(x).sum(1, keepdims=True) + 1e-6):
        expected = [array[:, :, None, None] for array in (x / norm, norm)]
        assert_all_close(forward("Normalize", options, "y norm", x=x), expected)


def test_fix_gradient_leaves_out_the_division_by_the_norm(random):
    x, dy = random.normal(size=(2, 2, 3, 1, 1))
    y = x / np.linalg.norm(x, axis=1, keepdims=True)
    (dx,) = gradients("Normalize", "normalize_param { fix_gradient: true }", dy, x=x)
    assert_close(dx, dy - y * (y * dy).sum(1, keepdims=True))


@pytest.mark.parametrize(
    "witness",
    [
        layer("Insanity", "y", "z"),
        layer("Normalize", "y", "z", "normalize_param {}", "other"),
        layer("InnerProduct", "y", "z", "inner_product_param { num_output: 1 normalize: true }"),
    ],
)
def test_other_layers_of_the_fork_decide_a_bare_normalize(witness, capfd):
    assert "normalize" not in make_net(BARE + witness).params
    assert "in the fork 'windows'" in capfd.readouterr().err
    assert (
        "normalize"
        in make_net(BARE + witness.replace("normalize_param", "norm_param"), fork="ssd").params
    )


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
@pytest.mark.parametrize(("fork", "other"), [("windows", "ssd"), ("ssd", "windows")])
def test_the_weights_decide_a_bare_normalize_or_say_what_to_state(save, fork, other, capfd):
    text = BARE + layer("Bias", "y", "z") + layer("Insanity", "z", "z") * (fork == "ssd")
    getattr(make_net(text, fork=fork), save)("weights")
    assert ("normalize" in make_net(text, weights="weights").params) == (fork == "ssd")
    assert "is taken for SSD's" not in capfd.readouterr().err
    with pytest.raises(WeightsError, match=f"-fork {fork}"):
        make_net(text, fork=other).copy_from("weights")


@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
def test_with_no_evidence_normalize_is_ssds_and_training_says_so(phase, capfd):
    assert "normalize" in make_net(BARE, phase).params
    assert ("-fork windows" in capfd.readouterr().err) == (phase == caffe.TRAIN)


@pytest.mark.parametrize(
    ("options", "axes"),
    [("", 3), ("flip_height: true", (2, 3)), ("flip_width: false", ())],
)
def test_flip_mirrors_a_convolutions_output(device, random, options, axes):
    """Convolutions keep the channels last, and their neighbours are fused with them."""
    copy = "convolution_param { num_output: 3 kernel_size: 1 }"
    text = inputs(x=IMAGES.shape) + layer("Convolution", "x", "a", copy) + layer("ReLU", "a", "b")
    text += layer("Flip", "b", "c", f"flip_param {{ {options} }}") + layer("Eltwise", "b c", "y")
    net, x = make_net(text, caffe.TEST), random.normal(size=IMAGES.shape)
    net.params_data[0][:, :, 0, 0] = np.eye(3)
    net.reuse_memory()
    assert_close(net.forward(x=x)["y"], x.clip(0) + np.flip(x.clip(0), axes))


def test_insanity_draws_its_divisors_in_training_and_uses_the_mean_slope_in_testing(device):
    x, options = np.tile([-1, 2], (500, 1)), "insanity_param { lb: 3 ub: 8 }"
    negative, positive = forward("Insanity", options, x=x).T
    assert stats.kstest(-1 / negative, stats.uniform(3, 5).cdf).pvalue > 1e-3
    assert set(positive) == {2}
    slope = stats.uniform(3, 5).expect(lambda divisor: 1 / divisor)
    assert_close(forward("Insanity", options, phase=caffe.TEST, x=x[:1]), [[-slope, 2]])


@pytest.mark.parametrize(
    ("case", "fork", "error", "words"),
    [
        (CASES[0], "ssd", DefinitionError, "belongs to the Normalize of caffe-windows"),
        (Case("Normalize", [IMAGES], "norm_param {}"), "windows", DefinitionError, "SSD's"),
        (Case("Normalize", [IMAGES], L1.replace("L1", "L3")), None, DefinitionError, "'L3'"),
        (Case("Normalize", [(3,)], L1), None, ShapeError, "2 to 4 axes"),
        (Case("Flip", [(2, 3)]), None, ShapeError, "height, width"),
        (Case("Insanity", [IMAGES], "insanity_param { lb: 0 }"), None, DefinitionError, "0 < lb"),
    ],
    ids=str,
)
def test_a_bad_definition_is_refused(case, fork, error, words):
    with pytest.raises(error, match=words):
        make_net(case.text, fork=fork)
