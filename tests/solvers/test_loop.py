import re
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import FileError, WeightsError
from caffe_facade.proto.caffe_pb2 import SolverState
from tests.support import assert_all_close, assert_close, lenet_solver, weights_of


def messages(capfd):
    return [line.split("] ", 1)[1] for line in capfd.readouterr().err.splitlines()]


def test_a_small_lenet_learns_its_task(device):
    solver = lenet_solver("max_iter: 60 test_iter: 6 test_interval: 60")
    solver.solve()
    assert (solver.iter, solver.val_accuracy) == (60, 1)
    assert solver.val_loss < 0.05


def test_testing_averages_over_batches_with_the_current_weights(device):
    solver = lenet_solver("test_iter: 3 test_interval: 100 test_initialization: false")
    solver.step(2)
    solver.run_test()
    twin = caffe.Net("net.prototxt", caffe.TEST)
    twin.params_data = solver.net.params_data
    batches = [{name: float(value) for name, value in twin.forward().items()} for _ in range(3)]
    assert_close(solver.val_loss, np.mean([batch["loss"] for batch in batches]))
    assert_close(solver.val_accuracy, np.mean([batch["accuracy"] for batch in batches]))


def test_the_displayed_loss_is_the_mean_of_the_last_few(device, capfd):
    solver, losses = lenet_solver("display: 1 average_loss: 3"), []
    solver.add_callback(lambda: None, lambda: losses.append(float(solver.net.blobs["loss"].data)))
    solver.step(6)
    shown = re.findall(r"iters\), loss = (.*)", capfd.readouterr().err)
    assert_close(np.float64(shown), [np.mean(losses[max(0, i - 2) : i + 1]) for i in range(6)])


@pytest.mark.parametrize("window", [270, 2**31 - 1])
def test_a_long_average_holds_as_many_losses_as_there_have_been(device, window, capfd):
    options = "base_lr: 0 display: 299 average_loss: "
    twin = lenet_solver(f"{options} 1", batch=1).net
    losses = [float(twin.forward()["loss"]) for _ in range(300)]
    caffe.set_random_seed(0)
    lenet_solver(f"{options} {window}", batch=1).step(300)
    shown = re.findall(r"iters\), loss = (.*)", capfd.readouterr().err)
    assert_close(float(shown[-1]), np.mean(losses[-window:]))


def test_the_reporting_calls_work_at_any_time(capfd):
    solver = lenet_solver("max_iter: 7 display: 3 snapshot: 5")
    assert (solver.max_iter, solver.display, solver.snapshot_interval) == (7, 3, 5)
    assert (solver.test_interval, solver.train_info, solver.train_loss) == (0, "", 0)
    capfd.readouterr()
    solver.iter, solver.train_loss = 12, 1.5
    solver.output_train_info()
    solver.output_train_loss()
    solver.output_learning_rate()
    solver.output_finish()
    assert messages(capfd) == [
        "Iteration 12, loss = 1.5",
        "Iteration 12, lr = 0.05",
        "Optimization Done.",
    ]
    solver.forward_backward()
    solver.calculate_train_info()
    accuracy, loss = (float(solver.net.blobs[name].data) for name in ("accuracy", "loss"))
    assert (solver.train_accuracy, solver.train_loss) == (accuracy, loss)
    assert solver.train_info.splitlines() == [
        f"    Train net output #0: accuracy = {accuracy:g}",
        f"    Train net output #1: loss = {loss:g} (* 1 = {loss:g} loss)",
    ]


def test_debug_info_gives_mean_magnitudes_on_displayed_iterations(device, capfd):
    solver, seen = lenet_solver("debug_info: true display: 2"), []
    blob = solver.net.params["ip1"][0]
    solver.add_callback(
        lambda: None, lambda: seen.append([abs(blob.data).mean(), abs(blob.diff).mean()])
    )
    solver.step(3)
    logged = re.findall(r"Layer ip1, param blob 0 (?:data|diff): (.*)", capfd.readouterr().err)
    assert_close(np.float64(logged), seen[0] + seen[2])


def test_only_init_solve_obeys_the_files_mode(device):
    solver = lenet_solver("solver_mode: CPU")
    solver.step(1)
    assert caffe.check_mode_gpu() is (device == "gpu")
    solver.init_solve("")
    assert caffe.check_mode_cpu() and solver.iter == 0


def test_init_solve_keeps_the_mode_if_the_file_states_none(device):
    lenet_solver().init_solve("")
    assert caffe.check_mode_gpu() is (device == "gpu")


def test_a_resumed_run_goes_on_as_the_first_did(device):
    options = "lr_policy: 'multistep' gamma: 0.5 stepvalue: [2, 4, 8] snapshot: 6"
    first = lenet_solver(options)
    first.step(10)
    state = SolverState.FromString(Path("small_iter_6.solverstate").read_bytes())
    assert (state.iter, state.learned_net, state.current_step) == (6, "small_iter_6.caffemodel", 2)
    second = lenet_solver(options + " random_seed: 2")
    second.init_solve("small_iter_6.solverstate")
    second.step(4)
    assert second.iter == 10
    assert_all_close(second.net.params_data, first.net.params_data, 0)


def test_a_failed_restore_changes_nothing():
    solver = lenet_solver("snapshot: 1")
    solver.step(2)
    before = weights_of(solver.net)
    with pytest.raises(WeightsError, match=r"small_iter_1\.caffemodel.* not a solver state"):
        solver.restore("small_iter_1.caffemodel")
    Path("small_iter_1.caffemodel").unlink()
    with pytest.raises(FileError, match=r"small_iter_1\.solverstate: .*small_iter_1\.caffemodel"):
        solver.restore("small_iter_1.solverstate")
    assert solver.iter == 2
    np.testing.assert_equal(solver.net.params_data, before)


def test_an_unwritable_snapshot_folder_is_reported_before_training():
    solver = lenet_solver("max_iter: 5 snapshot_prefix: 'nowhere/small'")
    with pytest.raises(FileError, match="snapshots to the folder nowhere"):
        solver.solve()
    assert solver.iter == 0


def test_a_loop_of_single_steps_logs_the_rate_since_the_last_display(monkeypatch, capfd):
    solver = lenet_solver("display: 4")
    monkeypatch.setattr("caffe_facade.solvers.solver.perf_counter", lambda: solver.iter / 2)
    for _ in range(9):
        solver.step(1)
    assert "Iteration 8 (2 iter/s, 2s/4 iters)" in capfd.readouterr().err
