"""The curves, as TensorBoard's own reader finds them."""

import os
import re
import sys
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from tests.solvers.test_detection_scores import PRECISIONS, detector
from tests.support import layer, lenet_files, lenet_solver, write

LOGGED = "display: 2 average_loss: 2 test_interval: 3 test_iter: 2"


def curves(folder="events"):
    """The steps and the values under each tag."""
    # Here, since a host that runs only the GPU tests has no TensorBoard.
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    reader = EventAccumulator(folder).Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def steps(points):
    return [step for step, _ in points]


def assert_as_logged(points, pattern, log):
    logged = [float(value) for value in re.findall(pattern + r" = (\S+)", log)]
    assert [value for _, value in points] == pytest.approx(logged, rel=1e-5)


def train(options, *flags):
    return main(["train", "-solver", lenet_files(options), "-tensorboard", "events", *flags])


def test_the_reader_gives_back_what_was_logged(capfd):
    assert train(f"{LOGGED} max_iter: 6 lr_policy: 'cosine'") == 0
    log, found = capfd.readouterr().err, curves()
    patterns = {"solver/loss": ", loss", "solver/learning_rate": ", lr"}
    for name in "accuracy", "loss":
        patterns |= {
            f"{net.lower()}/{name}": rf"{net} net output #\d: {name}" for net in ("Train", "Test")
        }
    assert found.keys() == patterns.keys()
    for tag, pattern in patterns.items():
        assert_as_logged(found[tag], pattern, log)
    assert steps(found["solver/loss"]) == [0, 2, 4, 6]
    assert steps(found["test/accuracy"]) == [0, 3, 6]


def test_a_resumed_run_replaces_the_steps_after_its_snapshot(capfd):
    assert train(f"{LOGGED} max_iter: 10 snapshot: 4") == 0
    first = curves()["solver/loss"]
    assert train(f"{LOGGED} max_iter: 8 base_lr: 0", "-snapshot", "small_iter_4.solverstate") == 0
    found = curves()
    assert steps(found["solver/loss"]) == [0, 2, 4, 6, 8] and steps(found["test/loss"]) == [0, 3, 6]
    assert found["solver/loss"][:3] == first[:3] and found["solver/loss"][3] != first[3]
    assert "earlier run" not in capfd.readouterr().err
    assert train(f"{LOGGED} max_iter: 2") == 0
    assert steps(curves()["solver/loss"]) == [0, 2]
    assert "curves of an earlier run" in capfd.readouterr().err


def test_a_script_can_watch_its_solver_and_take_it_back():
    solver = lenet_solver("display: 1 snapshot: 2")
    solver.log_to_tensorboard(Path("runs", "first"))
    solver.step(3)
    assert curves("runs/first")["solver/loss"][2:] == [(2, pytest.approx(solver.train_loss))]
    solver.restore("latest")
    solver.step(2)
    assert steps(curves("runs/first")["train/loss"]) == [0, 1, 2, 3]


def test_each_test_net_has_its_own_single_numbers_under_their_own_names():
    lenet_files()
    extra = layer("Power", "loss", "pérte:1") + layer("Softmax", "ip2", "many")
    other = write(Path("net.prototxt").read_text() + extra)
    tests = f"test_net: ['{detector()}', '{other}'] test_iter: [4, 1] test_interval: 1"
    solver = caffe.get_solver(write(f"train_net: 'net.prototxt' {tests}"))
    solver.log_to_tensorboard("events")
    solver.test()
    found = curves()
    assert found.keys() == {"test/table", "test_1/accuracy", "test_1/pérte:1"}
    assert found["test/table"] == [(0, pytest.approx(PRECISIONS["Integral"] / 2))]


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("solver.prototxt/events", "Cannot write TensorBoard's events"),
        ("", "need a folder"),
        ("events", "pip install 'caffe_facade[tensorboard]'"),
    ],
)
def test_a_bad_folder_or_a_missing_extra_is_found_before_training(
    folder, cause, capfd, monkeypatch
):
    if "pip" in cause:
        monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert train(f"{LOGGED} max_iter: 2", "-tensorboard", folder) == 1
    log = capfd.readouterr().err
    assert cause in log and "Iteration" not in log and not os.path.exists("events")


def test_training_outlives_the_folder(capfd):
    solver = lenet_solver("display: 1")
    solver.log_to_tensorboard("events")
    os.rmdir("events")
    write("", "events")
    solver.step(3)
    assert capfd.readouterr().err.count("Training goes on without TensorBoard") == 1
