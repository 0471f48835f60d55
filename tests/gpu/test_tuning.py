"""The opt-in that times each convolution's engines."""

import pytest

import caffe_facade as caffe
from caffe_facade.backends.cuda import cudnn_convolution, cudnn_tuning
from tests.gpu.nets import classifier, conv, solver_for
from tests.support import assert_all_close, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn, pytest.mark.usefixtures("gpu_mode")]
LAYERS = conv("data", "y", 8, 3) + classifier("y")


@pytest.fixture
def kept(monkeypatch, tmp_path):
    """Where the choices go."""
    monkeypatch.setenv("CAFFE_FACADE_AUTOTUNE", "1")
    monkeypatch.setattr(cudnn_tuning, "cache_folder", lambda *names: tmp_path / "kept")
    monkeypatch.setattr(cudnn_convolution, "_outcomes", {})
    return tmp_path / "kept"


def trained():
    solver = solver_for(LAYERS, (4, 8, 6, 6))
    solver.step(1)
    return weights_of(solver.net)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bf16", 2e-2)])
def test_each_pass_is_timed_once_and_gives_the_cpus_result(kept, precision, tolerance, monkeypatch):
    with caffe.using_device("cpu"):
        expected = trained()
    caffe.set_precision(precision)
    assert_all_close(trained(), expected, tolerance)
    assert len(list(kept.iterdir())) >= 2
    monkeypatch.delattr(cudnn_tuning, "_timer")
    assert_all_close(trained(), expected, tolerance)


@pytest.mark.parametrize("winner", ["built-in", "engine"])
def test_the_fastest_runs_even_after_a_choice_was_damaged(kept, winner, monkeypatch):
    trained()
    for path in kept.iterdir():
        path.write_bytes(b"\xff")
    slow = lambda *arguments: (arguments[-1] is None) != (winner == "built-in")  # noqa: E731
    monkeypatch.setattr(cudnn_tuning, "_milliseconds", slow)
    trained()
    assert [winner in line for line in cudnn_convolution.describe_choices()] == [True, True]


def test_nothing_is_timed_by_default(kept, monkeypatch):
    monkeypatch.delenv("CAFFE_FACADE_AUTOTUNE")
    trained()
    assert not kept.exists()
