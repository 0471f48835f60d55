"""The Lstm of forks, and the layers that feed it."""

import pickle

import numpy as np
import pytest
from scipy.special import expit

from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, forward, run_both_passes
from tests.support import assert_all_close, assert_close, inputs, layer, make_net


def lstm(options=""):
    return f"lstm_param {{ num_output: 2 {options} }}"


RESTARTS = Bottom((6,), lambda *_: [0, 0, 1, 1, 0, 7], differentiable=False)
INDICATOR = "continuation_indicator_param { time_step: 3 batch_size: 2 }"
CASES = [
    Case("Lstm", [(3, 2, 4)], lstm()),
    Case("Lstm", [(6, 4), RESTARTS], lstm("batch_size: 2"), name="flat"),
    Case("Transpose", [(2, 3, 4)], "transpose_param { dim: [2, 0, 1] }"),
    Case("Reverse", [(2, 3, 4)]),
]
FORWARD_CASES = [Case("ContinuationIndicator", [], INDICATOR)]
WITHOUT_GRADIENT = {"ContinuationIndicator"}


def unrolled(net, x, cont):
    x_weights, h_weights, bias = (blob.data for blob in net.params["subject"])
    h, c, outputs = np.zeros((x.shape[1], 2)), 0, []
    for step, goes_on in zip(x, cont[:, :, None] != 0, strict=True):
        i, f, o, g = np.split(step @ x_weights.T + (h * goes_on) @ h_weights.T + bias, 4, axis=1)
        c = goes_on * expit(f) * c + expit(i) * np.tanh(g)
        outputs.append(h := expit(o) * np.tanh(c))
    return np.array(outputs)


def test_without_cont_each_pass_is_a_sequence_of_any_length_and_width(device, random):
    net, values = CASES[0].build(random)
    net.forward(x0=values["x0"] * np.nan)
    for shape in (3, 2, 4), (2, 3, 4):
        net.blobs["x0"].reshape(*shape)
        x = random.normal(size=shape)
        assert_close(net.forward(x0=x)["y0"], unrolled(net, x, np.ones(shape[:2])))


def test_with_cont_the_state_carries_over_even_to_a_copy(device, random):
    net, _ = CASES[1].build(random)
    x, cont = (
        random.normal(size=(6, 2, 4)),
        np.array([[0, 0], [1, 1], [1, 0], [7, 1], [0, 1], [1, 1]]),
    )
    expected = unrolled(net, x, cont).reshape(2, 6, 2)
    for half in range(2):
        y = net.forward(x0=x.reshape(2, 6, 4)[half], x1=cont.reshape(2, 6)[half])["y0"]
        assert_close(y, expected[half])
        net = pickle.loads(pickle.dumps(net))


@pytest.mark.parametrize(
    ("bottoms", "options", "top", "inputs"),
    [
        ([(6, 4)], "", (6, 2), 4),
        ([(6, 3, 2, 2)], "", (6, 3, 2), 4),
        ([(6, 3, 4)], "batch_size: 3", (6, 3, 2), 4),
        ([(6, 3, 4), (6, 3)], "", (6, 3, 2), 4),
        ([(6, 3, 1, 1)], "batch_size: 3", (6, 2), 3),
        ([(6, 3, 1, 1), (6, 1, 1, 1)], "", (6, 2), 3),
    ],
)
def test_the_layout_is_told_from_the_bottoms_and_batch_size(bottoms, options, top, inputs):
    net = make_net(Case("Lstm", bottoms, lstm(options)).text)
    assert net.blobs["y0"].data.shape == top
    assert [blob.data.shape for blob in net.params["subject"]] == [(8, inputs), (8, 2), (8,)]


def test_the_threshold_clamps_the_gates_gradients(device, random):
    """With one step of one stream, they are the bias's gradient."""
    x, results = random.normal(size=(1, 4)), []
    for options in "", "clipping_threshold: 0.05":
        net, _ = Case("Lstm", [(1, 4)], lstm(options)).build(np.random.default_rng(1))
        _, (dx,) = run_both_passes(net, ["y0"], [10], x0=x)
        results.append(net.params_diff[2].flatten())
    assert np.abs(results[0]).max() > 0.05
    clamped = results[0].clip(-0.05, 0.05)
    assert_all_close([results[1], dx], [clamped, clamped[None] @ net.params["subject"][0].data])


def test_frozen_blobs_get_no_gradient(random):
    options = f"param {{}} param {{ lr_mult: 0 }} loss_weight: 1 {lstm()}"
    net = make_net(inputs(x=[3, 2, 4]) + layer("Lstm", options=options))
    net.params["lstm"][0].data[...] = random.normal(size=(8, 4))
    net.forward(x=random.normal(size=(3, 2, 4)))
    net.backward()
    assert [diff.any() for diff in net.params_diff] == [True, False, True]


def test_the_layers_that_arrange_sequences(device, random):
    x = random.normal(size=(2, 3, 4))
    assert_close(forward("Transpose", CASES[2].options, x=x), x.transpose(2, 0, 1))
    assert_close(forward("Reverse", x=x), x[::-1])
    assert_close(forward("Reverse", "reverse_param { axis: -1 }", x=x), x[:, :, ::-1])
    assert make_net(FORWARD_CASES[0].text).forward()["y0"].tolist() == [[0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        (Case("Lstm", [(6, 4)]), DefinitionError, "num_output is 0"),
        (Case("Lstm", [(6, 4)], lstm("batch_size: 4")), ShapeError, r"steps \* 4"),
        (Case("Lstm", [(0, 2, 4)], lstm()), ShapeError, "at least one step"),
        (Case("Lstm", [(6, 4), (5,)], lstm()), ShapeError, "each of 6 steps"),
        (Case("Transpose", [(2, 3)], "transpose_param { dim: 1 }"), ShapeError, "each axis"),
        (Case("Reverse", [(2, 3)], "reverse_param { axis: 2 }"), ShapeError, "axis 2"),
        (Case("ContinuationIndicator", []), DefinitionError, "time_step is 0"),
    ],
    ids=str,
)
def test_a_bad_definition_is_refused(case, error, words):
    with pytest.raises(error, match=words):
        make_net(case.text)
