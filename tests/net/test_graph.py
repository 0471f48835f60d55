from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe_facade as caffe
from tests.support import assert_close, inputs, layer, lenet_solver, make_net, weights_of


def dense(name, bottom, options="", outputs=3):
    filler = 'weight_filler { type: "gaussian" } bias_term: false'
    options += f" inner_product_param {{ num_output: {outputs} {filler} }}"
    return layer("InnerProduct", bottom, name, options, name)


@pytest.fixture
def x(random):
    return random.standard_normal((2, 3))


@pytest.mark.parametrize(
    ("phase", "state", "expected"),
    [
        (caffe.TRAIN, {}, ["plain", "train"]),
        (caffe.TEST, {"level": 2}, ["high", "plain"]),
        (caffe.TEST, {"stages": ["a", "b"]}, ["staged"]),
        (caffe.TEST, {"stages": ["b"], "level": 4}, ["plain"]),
    ],
)
def test_rules_choose_the_layers(phase, state, expected):
    rules = {
        "train": "include { phase: TRAIN }",
        "high": "include { min_level: 2 max_level: 3 }",
        "staged": 'include { stage: "a" stage: "b" }',
        "plain": 'exclude { stage: "a" }',
    }
    text = inputs(x=(1,)) + "".join(layer("ReLU", "x", n, rule, n) for n, rule in rules.items())
    assert make_net(text, phase, **state).outputs == expected


def test_gradients_of_a_blob_with_two_uses_add_up(device, x):
    net = make_net(
        inputs(x=(2, 3))
        + dense("a", "x")
        + dense("b", "a", "loss_weight: 2")
        + dense("c", "a", "loss_weight: -1")
    )
    assert list(net.blobs) == ["x", "a", "a_a_0_split_0", "a_a_0_split_1", "b", "c"]
    net.forward(x=x)
    net.backward()
    b, c = net.params["b"][0].data, net.params["c"][0].data
    da = np.ones((2, 3)) @ (2 * b - c)
    assert_close(net.blobs["a"].diff, da)
    assert_close(net.params["a"][0].diff, da.T @ x)


def test_a_loss_weight_on_a_used_blob_moves_to_its_split(device, x):
    net = make_net(
        inputs(x=(2, 3)) + dense("a", "x", "loss_weight: 3") + dense("b", "a", "loss_weight: 1")
    )
    assert net.blob_loss_weights == {"x": 0, "a": 0, "a_a_0_split_0": 3, "a_a_0_split_1": 0, "b": 1}
    net.forward(x=x)
    net.backward()
    assert_close(net.blobs["a"].diff, 3 + np.ones((2, 3)) @ net.params["b"][0].data)


def test_shared_parameters_are_one_array_with_one_gradient(device, x):
    shared = 'param { name: "w" }'
    net = make_net(
        inputs(x=(2, 3)) + dense("a", "x", shared) + dense("b", "a", shared + " loss_weight: 1")
    )
    w = net.params["a"][0].data.copy()
    assert_close(net.forward(x=x)["b"], x @ w.T @ w.T)
    net.backward()
    ones = np.ones((2, 3))
    assert_close(net.params["b"][0].diff, ones.T @ (x @ w.T) + (ones @ w).T @ x)
    assert np.shares_memory(net.params["a"][0].diff, net.params["b"][0].diff)


@pytest.mark.parametrize(
    ("first", "second", "forced", "learning"),
    [
        ("param { lr_mult: 0 }", "", False, [False, True]),
        ("", "param { lr_mult: 0 }", False, [True, False]),
        ("", "propagate_down: false", False, [False, True]),
        ("param { lr_mult: 0 }", "propagate_down: false", True, [True, True]),
    ],
)
def test_only_wanted_gradients_are_computed(x, first, second, forced, learning):
    layers = dense("a", "x", first) + dense("b", "a", second + " loss_weight: 1")
    net = make_net(f"force_backward: {forced} " + inputs(x=(2, 3)) + layers)
    net.forward(x=x)
    net.backward()
    assert [diff.any() for diff in net.params_diff] == learning
    assert net.blobs["x"].diff.any() == forced


def test_a_loss_needs_no_top(device):
    net = make_net(inputs(x=(1, 4), label=(1,)) + layer("SoftmaxWithLoss", "x label", ""))
    assert net.forward() == {}
    assert_close(net.blobs["(automatic)"].data, np.log(4))


def test_forward_follows_a_changed_batch_size(device, random):
    net = make_net(inputs(x=(2, 3)) + dense("a", "x") + layer("ReLU", "a", "a"))
    for batch in (2, 7, 0, 1, 7):
        x = random.standard_normal((batch, 3))
        net.blobs["x"].reshape(batch, 3)
        assert_close(net.forward(x=x)["a"], np.maximum(x @ net.params["a"][0].data.T, 0))


def test_a_partial_pass_starts_from_what_is_in_the_blobs(device, x):
    net = make_net(inputs(x=(2, 3)) + dense("a", "x") + dense("b", "a") + dense("c", "b"))
    net.blobs["a"].data[...] = x
    outputs = net.forward(start="b", end="b")
    assert list(outputs) == ["b"] and not net.blobs["c"].data.any()
    assert_close(outputs["b"], x @ net.params["b"][0].data.T)


def test_old_input_fields_become_an_input_layer():
    net = make_net('input: "x" input_dim: [1, 2, 3, 4] ' + layer("ReLU"))
    assert (net.inputs, net.blobs["y"].shape) == (["x"], (1, 2, 3, 4))


def test_two_nets_train_at_once_in_two_threads(device):
    def train(solver):
        solver.step(40)
        return weights_of(solver.net)

    options = ["random_seed: 1", "random_seed: 2"]
    expected = [train(lenet_solver(option)) for option in options]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, [lenet_solver(option) for option in options]))
    np.testing.assert_equal(results, expected)
