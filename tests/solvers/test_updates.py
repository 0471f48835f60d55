import re

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError
from tests.support import (
    SMALL_LENET,
    assert_all_close,
    assert_close,
    inputs,
    layer,
    lenet_solver,
    weights_of,
    write,
)

RATES, DECAYS = [1, 2, 1, 1, 1, 1], [1, 0, 1, 1, 1, 1]  # SMALL_LENET's multipliers.


@pytest.mark.parametrize(
    ("options", "batches", "clip", "pull"),
    [
        ("", 1, np.inf, lambda w: w),
        ("iter_size: 3 clip_gradients: 0.5", 3, 0.5, lambda w: w),
        ('regularization_type: "L1" clip_gradients: 1000', 1, 1000, np.sign),
    ],
)
def test_sgd_follows_its_formula(device, options, batches, clip, pull):
    solver = lenet_solver(f"weight_decay: 0.1 {options}")
    twin = caffe.Net("net.prototxt", caffe.TRAIN)
    weights = weights_of(solver.net)
    history = [0] * len(weights)
    for _ in range(3):
        twin.params_data = weights
        twin.clear_param_diffs()
        losses = []
        for _ in range(batches):
            losses.append(float(twin.forward()["loss"]))
            twin.backward()
        scale = min(1, clip / np.sqrt(sum(np.sum(g**2) for g in twin.params_diff))) / batches
        for i, grad in enumerate(twin.params_diff):
            decayed = grad * scale + 0.1 * DECAYS[i] * pull(weights[i])
            history[i] = 0.9 * history[i] + 0.05 * RATES[i] * decayed
            weights[i] = weights[i] - history[i]
        solver.step(1)
        assert_all_close(solver.net.params_data, weights)
        assert_all_close(solver.net.params_diff, history)
        assert_close(solver.train_loss, np.mean(losses))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "options", "peer", "settings"),
    [
        ("Nesterov", "momentum: 0.9", "SGD", {"momentum": 0.9, "nesterov": True}),
        ("AdaGrad", "momentum: 0 delta: 0.01", "Adagrad", {"eps": 0.01}),
        ("RMSProp", "momentum: 0 delta: 0.1 rms_decay: 0.8", "RMSprop", {"eps": 0.1, "alpha": 0.8}),
        ("AdaDelta", "momentum: 0.9 delta: 0.001", "Adadelta", {"rho": 0.9, "eps": 0.001}),
        (
            "Adam",
            "momentum: 0.8 momentum2: 0.9 delta: 1e-12",
            "Adam",
            {"betas": (0.8, 0.9), "eps": 1e-12},
        ),
    ],
)
def test_the_other_rules_agree_with_pytorchs(device, random, kind, options, peer, settings):
    import torch

    solver = lenet_solver(f"type: '{kind}' weight_decay: 0 {options}")
    assert type(solver) is getattr(caffe, f"{kind}Solver")
    blob = solver.net.params["ip1"][0]
    weights = torch.tensor(blob.data.copy())
    optimizer = getattr(torch.optim, peer)([weights], lr=0.05, **settings)
    for _ in range(4):
        blob.diff[...] = random.standard_normal(blob.shape)
        weights.grad = torch.tensor(blob.diff.copy())
        solver.apply_update()
        optimizer.step()
    assert solver.iter == 4
    assert_close(blob.data, weights.numpy())


def test_the_stepwise_calls_make_one_step_and_nothing_else(device, capfd):
    options = "iter_size: 2 clip_gradients: 1 lr_policy: 'step' stepsize: 2 gamma: 0.5"
    whole = lenet_solver(options)
    parts = lenet_solver(options + " test_iter: 1 test_interval: 1 snapshot: 1 display: 1")
    parts.add_callback(pytest.fail, pytest.fail)
    whole.step(5)
    capfd.readouterr()
    for _ in range(5):
        parts.forward_backward()
        parts.compute_update_value()
        parts.update()
        parts.iter += 1
    assert_all_close(parts.net.params_data, whole.net.params_data, 1e-6)
    assert_close(parts.train_loss, whole.train_loss, 1e-6)
    assert not re.search("Iteration|Snapshotting", capfd.readouterr().err)


def test_update_subtracts_whatever_is_in_the_diffs(device):
    solver = lenet_solver()
    before = weights_of(solver.net)
    solver.net.params_diff = [np.full_like(w, 0.25) for w in before]
    solver.update()
    assert_all_close(solver.net.params_data, [w - 0.25 for w in before])


def test_clear_history_forgets_the_momentum(device):
    solver = lenet_solver("weight_decay: 0")
    solver.step(2)
    solver.clear_history()
    solver.forward_backward()
    expected = [
        0.05 * rate * grad for rate, grad in zip(RATES, solver.net.params_diff, strict=True)
    ]
    solver.compute_update_value()
    assert_all_close(solver.net.params_diff, expected)


@pytest.mark.parametrize(
    ("policy", "factors"),
    [
        ("'fixed'", [1, 1, 1, 1]),
        ("'step' stepsize: 2", [1, 1, 0.5, 0.5]),
        ("'multistep' stepvalue: [1, 1]", [1, 0.5, 0.25, 0.25]),
        ("'exp'", [1, 0.5, 0.25, 0.125]),
        ("'inv' power: 2", [1, 1 / 2.25, 1 / 4, 1 / 6.25]),
        ("'poly' power: 2 max_iter: 4", [1, 9 / 16, 1 / 4, 1 / 16]),
        ("'sigmoid' stepsize: 1", 1 / (1 + np.exp([0.5, 0, -0.5, -1]))),
    ],
)
def test_rate_policies(policy, factors):
    solver = lenet_solver(f"gamma: 0.5 lr_policy: {policy}")
    for factor in factors:
        assert (
            solver.get_learning_rate() == solver.get_learning_rate() == pytest.approx(0.05 * factor)
        )
        solver.step(1)


def test_a_bad_label_stops_training_before_it_changes_a_weight(device):
    net = write(inputs(data=(2, 1, 9, 9), label=(2,)) + SMALL_LENET)
    solver = caffe.get_solver(
        write(f"net: '{net}' base_lr: 1 lr_policy: 'fixed' weight_decay: 0.1")
    )
    before = weights_of(solver.net)
    solver.net.blobs["label"].data[...] = 0, 7
    with pytest.raises(DataError, match="label 7"):
        solver.step(3)
        solver.net.params_data[0].sum()  # A GPU reports it at the next read.
    np.testing.assert_equal(solver.net.params_data, before)
    solver.net.blobs["label"].data[...] = 0, 1
    solver.step(1)
    assert (solver.net.params_data[-1] != before[-1]).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("lr_policy: 'cyclic'", "lr_policy is 'cyclic'"),
        ("lr_policy: 'multistpe'", "Did you mean 'multistep'"),
        ("type: 'adam'", "Did you mean 'Adam'"),
        ("lr_policy: 'step'", "positive stepsize"),
        ("type: 'Lion'", "unknown solver type 'Lion'"),
        ("type: 'AdaGrad'", "takes no momentum"),
        ("type: 'RMSProp' momentum: 0 rms_decay: 1", "rms_decay is 1"),
        ("iter_size: 0", "iter_size is 0"),
        ("regularization_type: 'L3'", "'L3'"),
        ("train_net: 'net.prototxt'", "net and train_net"),
        ("test_iter: 1", "positive test_interval"),
        ("test_net: 'net.prototxt'", "0 test_iter values for 1 test nets"),
    ],
)
def test_a_bad_solver_file_is_reported(options, cause):
    with pytest.raises(DefinitionError, match=f"^solver.prototxt: .*{cause}"):
        lenet_solver(options).step(1)


def test_a_layer_is_frozen_and_thawed_between_steps(device):
    solver = lenet_solver()
    solver.step(2)
    before = weights_of(solver.net)
    solver.set_lr_mult("conv1", 0)
    solver.step(2)
    moved = [not np.array_equal(*pair) for pair in zip(solver.net.params_data, before, strict=True)]
    assert moved == [False, False, True, True, True, True]
    assert not solver.net.params["conv1"][0].diff.any()

    solver.set_lr_mult("conv1", 0, 3)
    solver.forward_backward()
    bias = solver.net.params["conv1"][1]
    gradient = bias.diff.copy()
    solver.compute_update_value()
    assert gradient.any()
    assert_close(bias.diff, 0.05 * 3 * gradient)
    for arguments in ("pool1", 1), ("conv1", 1, 2, 3), ("conv1", float("nan")):
        with pytest.raises(caffe.errors.UsageError, match=arguments[0]):
            solver.set_lr_mult(*arguments)


def chain_solver(first, second):
    """Two square layers, each with the given `param` entry."""
    size = "inner_product_param { num_output: 2 bias_term: false weight_filler { value: 0.5 } }"
    net = inputs(x=(1, 2), goal=(1, 2)) + layer("InnerProduct", "x", "a", first + size, "a")
    net += layer("InnerProduct", "a", "b", second + size, "b")
    net += layer("EuclideanLoss", "b goal", "loss")
    options = 'base_lr: 0.1 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.1 clip_gradients: 2'
    solver = caffe.SGDSolver(write(f"{options} net_param {{ {net} }}"))
    solver.net.blobs["x"].data[...], solver.net.blobs["goal"].data[...] = (1, 2), (3, -1)
    return solver


@pytest.mark.parametrize(("taker", "giver", "lr_mult"), [("b", "a", 1), ("a", "b", 3)])
def test_parameters_tied_by_assignment_train_as_if_tied_by_name(device, taker, giver, lr_mult):
    assigned = chain_solver("", "param { lr_mult: 3 }")
    assigned.net.params[taker][0] = assigned.net.params[giver][0]
    named = chain_solver(*[f'param {{ name: "w" lr_mult: {lr_mult} }}'] * 2)
    for solver in assigned, named:
        solver.step(2)
        solver.forward_backward()
        solver.compute_update_value()
        solver.update()
    assert_all_close(assigned.net.params_data, named.net.params_data)


def test_a_parameter_that_is_untied_is_trained_again(device):
    solver, own = chain_solver("", ""), caffe.Blob([2, 2])
    solver.net.params["b"][0] = solver.net.params["a"][0]
    solver.step(1)
    solver.net.params["b"][0] = own
    solver.step(1)
    assert own.data.all() and own.data.tolist() == (-own.diff).tolist()


@pytest.mark.parametrize(
    ("kind", "options", "learned"),
    [
        ("BatchNorm", "batch_norm_param { scale_bias: true }", [3, 4]),
        ("BN", "bn_param { slope_filler { value: 1 } }", [0, 1]),
    ],
)
def test_one_multiplier_freezes_and_thaws_a_normalization_but_not_its_statistics(
    random, kind, options, learned
):
    net = inputs(x=(4, 2, 1, 1)) + layer(kind, "x", "y", f"loss_weight: 1 {options}", "norm")
    text = f'net_param {{ {net} }} base_lr: 0.5 weight_decay: 0.1 lr_policy: "fixed"'
    solver = caffe.get_solver(write(text))
    solver.net.blobs["x"].data[...] = random.standard_normal((4, 2, 1, 1))
    blobs = solver.net.params["norm"]
    solver.set_lr_mult("norm", 0)
    solver.step(1)
    assert [blobs[n].data.ravel().tolist() for n in learned] == [[1, 1], [0, 0]]
    solver.set_lr_mult("norm", 1)
    solver.step(1)
    assert_all_close([blobs[n].data.ravel() for n in learned], [[0.95, 0.95], [-2, -2]])
    assert [n for n, blob in enumerate(blobs) if blob.diff.any()] == learned
    with pytest.raises(caffe.errors.UsageError, match="are statistics"):
        solver.set_lr_mult("norm", *[1] * len(blobs))
