"""The solver's fields that forks added, and `connectivity_mode`."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import cli
from caffe_facade.distributed import launcher
from caffe_facade.errors import DefinitionError, DivergenceError
from caffe_facade.proto.caffe_pb2 import SolverState
from caffe_facade.solvers.solver import state_of
from tests.support import assert_close, inputs, layer, write

LOSS = inputs(x=(1,)) + layer("Power", "x", "y", "loss_weight: 1")
PLATEAU = 'lr_policy: "plateau" gamma: 0.5 plateau_winsize: [2, 3]'


def solver_file(options, net=LOSS):
    return write(f'net: "{write(net)}" base_lr: 1 snapshot_prefix: "s" {options}')


def solver_of(options, net=LOSS):
    return caffe.get_solver(solver_file(options, net))


def rates(solver, losses):
    """Those of the updates that follow these losses."""
    found, given = [], iter(losses)
    solver.add_callback(
        lambda: solver.net.blobs["x"].data.fill(next(given)), lambda: found.append(solver.lr)
    )
    solver.step(len(losses))
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("'multifixed' stagelr: [3, 2, 5] stageiter: [0, 2, 3]", [3, 2, 2, 5, 5]),
        ("'exp' gamma: 0.5 warmup_iter: 2 warmup_start_lr: 0.2", [0.2, 0.6, 0.25, 0.125]),
        ("'multistep' gamma: 0.5 stepvalue: [0, 1] warmup_iter: 2", [0, 0.5, 0.5, 0.25]),
        ("'fixed' rampup_interval: 2 rampup_lr: 0.2", [0.2, 0.4, 1]),
        ("'exp' gamma: 0.5 min_lr: 0.3", [1, 0.5, 0.3, 0.3]),
        ("'poly' power: 1 max_iter: 4 min_lr: 0.2", [1, 0.8, 0.6, 0.4]),
    ],
)
def test_rates_follow_the_forks_formulas(options, expected):
    assert_close(rates(solver_of(f"lr_policy: {options}"), [0] * len(expected)), expected)


def test_plateau_waits_from_the_lowest_loss_or_the_last_step(device):
    losses = [5, 6, 4, 4, 7, 7, 3, 7, 7, 7, 7, 7, 7, 7]
    assert rates(solver_of(PLATEAU), losses) == [1] * 4 + [0.5] * 5 + [0.25] * 5


@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_plateau_resumes_with_its_smoothed_loss_and_its_last_event(form, suffix):
    options = f"{PLATEAU} average_loss: 2 snapshot: 3 snapshot_format: {form}"
    losses = [6, 2, 8, 1, 9, 9, 9, 9]  # Smoothed, they are 6, 4, 5, 4.5 and more.
    whole, resumed = rates(solver_of(options), losses), solver_of(options)
    resumed.restore(path := f"s_iter_3.solverstate{suffix}")
    assert rates(resumed, losses[3:]) == whole[3:] == [0.5, 0.5, 0.5, 0.25, 0.25]
    if suffix:
        with h5py.File(path) as file:
            assert (file["minimum_loss"][0], file["iter_last_event"][0]) == (4, 1)
    else:
        saved = SolverState.FromString(Path(path).read_bytes())
        assert (saved.minimum_loss, saved.iter_last_event) == (4, 1)


def test_plateau_goes_by_the_mean_loss_of_all_ranks(monkeypatch):
    solver, others = solver_of(PLATEAU), iter([9, 7, 5, 3])
    monkeypatch.setattr(state_of(solver).strategy, "gather", lambda own: [own, next(others)])
    assert rates(solver, [1, 2, 3, 4]) == [1] * 4


def test_plateau_keeps_its_steps_when_training_diverges(device):
    solver, losses = solver_of(f"{PLATEAU} max_iter: 9"), iter([1, 2, 2, 2, np.nan])
    solver.add_callback(lambda: solver.net.blobs["x"].data.fill(next(losses)), lambda: None)
    with pytest.raises(DivergenceError):
        solver.solve()
    assert (solver.iter, solver.lr) == (4, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("'multifixed' stagelr: 1", "has 1 and 0"),
        ("'fixed' warmup_iter: 1 rampup_interval: 1", "not both"),
        ("'fixed' min_lr: -1", "min_lr"),
        ("'poly'", "positive max_iter"),
    ],
)
def test_a_schedule_that_gives_no_rate_is_refused(options, message):
    with pytest.raises(DefinitionError, match=message):
        solver_of(f"lr_policy: {options}").step(1)


@pytest.mark.parametrize(
    ("flags", "ranks"), [([], 3), (["-workers", "2"], 2), (["-gpu", "none"], 0)]
)
def test_a_list_of_devices_starts_a_worker_for_each(monkeypatch, flags, ranks):
    started = []
    monkeypatch.delenv("CAFFE_FACADE_DEVICE", raising=False)
    monkeypatch.setattr(launcher, "launch", lambda _, size, *rest: started.append(size) or 0)
    file = solver_file('lr_policy: "fixed" solver_mode: GPU device_id: [2, 0, 1]')
    assert not cli.main(["train", "-solver", file, *flags])
    assert sum(started) == ranks


def test_one_process_takes_the_first_of_the_devices(monkeypatch):
    chosen = []
    monkeypatch.setattr(caffe.runtime, "use_gpu", chosen.append)
    solver_of("solver_mode: GPU device_id: 2 device_id: 1").init_solve()
    assert chosen == [2]


@pytest.mark.parametrize(("mode", "rule"), [("ELTWISE", "SGD"), ("GRPWISE", "Adam")])
def test_pruned_weights_stay_zero_even_with_momentum(device, random, mode, rule):
    options = "convolution_param { num_output: 4 group: 2 kernel_size: 1 }"
    net = inputs(x=(2, 6, 1, 1), target=(2, 4, 1, 1))
    net += layer("Convolution", "x", "y", f"{options} connectivity_mode: DISCONNECTED_{mode}")
    net += layer("EuclideanLoss", "y target", "loss")
    solver = solver_of(f'lr_policy: "fixed" momentum: 0.9 weight_decay: 0.1 type: "{rule}"', net)
    weights = solver.net.params["convolution"][0]
    for blob in solver.net.blobs["x"], solver.net.blobs["target"], weights:
        blob.data[...] = random.standard_normal(blob.shape)
    solver.step(1)
    # A row, a column of the second group, and one more weight.
    weights.data[0] = weights.data[2:, 1] = weights.data[3, 0] = 0
    is_pruned, before = weights.data == 0, weights.data.copy()
    is_pruned[3, 0] = mode == "ELTWISE"
    solver.step(2)
    np.testing.assert_array_equal(weights.data == before, is_pruned)
