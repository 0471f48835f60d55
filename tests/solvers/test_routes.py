"""An iteration runs as one plan when it can, and nobody can tell."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.blob.storage import Storage
from caffe_facade.engine.plan import Plan
from caffe_facade.errors import DataError
from caffe_facade.solvers.run import optimizing
from tests.support import SMALL_LENET, assert_all_close, inputs, layer, lenet_solver, write


@pytest.fixture
def plans(monkeypatch):
    """The plans that run."""
    seen, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, *rest: (seen.append(plan), run(plan, *rest)))
    return seen


def solver_of(net):
    options = 'base_lr: 0.1 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01 random_seed: 1'
    solver = caffe.SGDSolver(write(f"{options} net_param {{ {net} }}"))
    for name in solver.net.inputs:
        blob = solver.net.blobs[name]
        blob.data[...] = np.random.default_rng(0).uniform(0, 3, blob.shape)
    return solver


def clearing_and_adding(solver):
    solver.add_callback(lambda: None, lambda: None)
    return solver


def state_of(solver):
    return [*solver.net.params_data, *solver.net.params_diff, solver.train_loss]


@pytest.mark.parametrize("options", ["", "iter_size: 3 average_loss: 2 clip_gradients: 0.1"])
def test_a_step_is_one_plan_for_each_batch(device, plans, options):
    solver = lenet_solver(options)
    solver.step(4)
    assert len(plans) == 4 * solver.param.iter_size
    assert len(set(plans)) == solver.param.iter_size
    twin = clearing_and_adding(lenet_solver(options))
    twin.step(4)
    assert_all_close(state_of(solver), state_of(twin), 1e-6)


def test_the_progress_bar_does_not_cut_a_step(plans):
    with optimizing(solver := lenet_solver("max_iter: 5 snapshot_after_train: false"), signals={}):
        solver.solve()
    assert len(plans) == 5


def test_a_varying_momentum_records_nothing_again(plans):
    solver, twin = lenet_solver(), clearing_and_adding(lenet_solver())
    for each in twin, solver:
        plans.clear()
        for momentum in 0.1, 0.2, 0.3, 0.4:
            each.param.momentum = momentum
            each.step(1)
    assert len(set(plans)) == 1
    assert_all_close(state_of(solver), state_of(twin), 1e-6)


def test_a_bad_label_raises_in_its_own_step_and_changes_no_weight():
    solver = solver_of(inputs(data=(4, 1, 9, 9), label=(4,)) + SMALL_LENET)
    solver.step(2)
    before = [array.copy() for array in solver.net.params_data]
    solver.net.blobs["label"].data[1] = 7
    with pytest.raises(DataError, match="label 7 is out of range"):
        solver.step(3)
    assert solver.iter == 2
    assert_all_close(solver.net.params_data, before, 0)


def inner(bottom, top, options=""):
    size = 'inner_product_param { num_output: 3 weight_filler { type: "xavier" } }'
    return layer("InnerProduct", bottom, top, f"{size} {options}", top)


TWO_BOTTOMS = 'convolution_param { num_output: 3 kernel_size: 1 weight_filler { type: "xavier" } }'
NETS = {
    "shared": inner("x", "a", 'param { name: "w" }') + inner("a", "y", 'param { name: "w" }'),
    "frozen": inner("x", "a", "param { lr_mult: 0 }") + inner("a", "y"),
    "unused": inner("x", "a") + inner("x", "y"),
    "two-bottoms": layer("Convolution", "x goal", "a b", TWO_BOTTOMS) + layer("Eltwise", "a b"),
    "scaled": inner("x", "y")
    + "".join(layer(kind, "y", "y") for kind in ("BatchNorm", "Scale", "Bias", "PReLU")),
}


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("name", NETS)
def test_old_diffs_never_reach_a_gradient(device, name, watched):
    shapes = inputs(x=(4, 3, 1, 1), goal=(4, 3, 1, 1))
    net = shapes + NETS[name] + layer("EuclideanLoss", "y goal", "loss")
    solver, twin = solver_of(net), solver_of(net)
    if watched:
        solver.net.after_backward(lambda index: None)
    for diff in solver.net.params_diff:
        diff[...] = np.nan
    solver.forward_backward()
    twin.net.forward()
    twin.net.backward()
    assert_all_close(solver.net.params_diff, twin.net.params_diff)


def test_parameters_that_come_to_share_a_diff_are_summed_again(device):
    net = inputs(x=(4, 3), goal=(4, 3)) + inner("x", "a") + inner("a", "y")
    solver, twin = (solver_of(net + layer("EuclideanLoss", "y goal", "loss")) for _ in range(2))
    solver.forward_backward()
    for each in solver, twin:
        each.net.params["y"][0] = each.net.params["a"][0]
    solver.forward_backward()
    twin.net.forward()
    twin.net.backward()
    assert_all_close(solver.net.params_diff, twin.net.params_diff)


def test_a_callback_finds_the_diffs_cleared(device):
    solver, seen = lenet_solver(), []
    solver.step(1)
    solver.net.before_backward(lambda index: seen.append(solver.net.params["conv1"][0].diff.any()))
    solver.step(1)
    assert not seen[0]
    assert seen[-1]


def test_a_pass_after_a_step_has_the_new_weights_even_in_the_test_phase(device):
    solver = lenet_solver("train_state { phase: TEST }")
    net = solver.net
    solver.step(2)
    ours = net.forward(start="conv1", end="conv1")["conv1"].copy()
    twin = caffe.Net("net.prototxt", caffe.TRAIN)
    twin.params_data, twin.blobs["data"].data[...] = net.params_data, net.blobs["data"].data
    assert_all_close([ours], [twin.forward(start="conv1", end="conv1")["conv1"]])


def test_edits_between_steady_steps_are_used_and_reads_are_current(device):
    net = inputs(data=(4, 1, 9, 9), label=(4,)) + SMALL_LENET
    solver, twin = solver_of(net), clearing_and_adding(solver_of(net))
    twin.net.params_data = solver.net.params_data
    for each in solver, twin:
        for blob in each.net.blobs["data"], *each.net.params["ip1"], each.net.blobs["data"]:
            each.step(3)
            blob.data[...] *= 0.5
        each.step(1)
    assert_all_close(state_of(solver), state_of(twin))


def test_a_steady_step_looks_only_at_the_storages_that_the_host_uses(device, monkeypatch):
    solver, seen, is_ready = lenet_solver(), [], Storage.is_ready
    solver.step(4)
    monkeypatch.setattr(Storage, "is_ready", lambda *all: seen.append(all[0]) or is_ready(*all))
    solver.step(1)
    assert set(seen) <= {solver.net.blobs[name].values.storage for name in ("data", "label")}
