"""Each benchmark runs on its smallest case. No time is judged."""

from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support import ROOT, run_python, write_lmdb


def first_cells(script, *arguments):
    result = run_python(ROOT / "benchmarks" / script, *arguments, "--rounds=1")
    assert result.returncode == 0, result.stderr
    return [row.split("|")[1].strip() for row in result.stdout.splitlines() if "|" in row]


@pytest.mark.torch
def test_training_agrees_with_pytorch_and_draws_its_chart():
    cells = first_cells("training.py", "lenet", "--chart=chart.svg")
    assert cells == ["Net", "---", "lenet", "Geometric mean"]
    assert "lenet" in ElementTree.parse("chart.svg").getroot().itertext()


@pytest.mark.torch
def test_training_in_bf16_agrees_with_pytorchs_autocast():
    assert first_cells("training.py", "lenet", "--bf16")[2:] == ["lenet", "Geometric mean"]


def test_inference_agrees_with_a_peer():
    cells = first_cells("inference.py", "lenet", "--batch=2", "--peers=onnxruntime")
    assert cells == ["Net", "---", "lenet", "Geometric mean"]


def test_input_compares_sources_and_threads():
    cells = first_cells("input.py", "lenet", "--threads", 1, 3)
    assert cells == ["Net", "---", "lenet", "Threads", "---:", "1", "3"]


def test_startup_reaches_the_first_step():
    assert first_cells("startup.py", "warm")[2:] == ["LeNet's first step, with cached kernels"]


def test_growth_takes_ten_times_the_batch():
    assert first_cells("growth.py", "--batch=2", "--blocks=1")[2:] == ["2", "20", "2"]


def test_shapes_sets_a_pyramid_against_steady_nets():
    assert first_cells("shapes.py")[4:] == [
        "Ratio",
        "Peak memory after 100 more shapes, MiB",
        "Peak memory after 1000 more shapes, MiB",
    ]


def test_scaling_sets_ranks_together_against_ranks_apart():
    assert first_cells("scaling.py", "server", "--steps=1") == ["Setting", "---", "`server`"]


@pytest.mark.torch
def test_scaling_sets_allreduce_beside_pytorch():
    cells = first_cells("scaling.py", "allreduce", "--steps=1")
    assert cells[2:] == ["`allreduce`", "PyTorch's DDP, NCHW", "PyTorch's DDP, channels last"]


@pytest.mark.namespaces
def test_averaging_counts_the_bytes_that_an_all_reduce_must_send():
    for name in "train_lmdb", "test_lmdb":
        write_lmdb(name, np.zeros((10, 1, 28, 28), np.uint8), range(10))
    result = run_python(ROOT / "benchmarks/averaging.py", ".", "allreduce", "--iterations=20")
    assert result.returncode == 0, result.stderr
    least = 20 * 2 * (4 - 1) * 431_080 * 4 / 1e6  # Each step sums LeNet's floats over 4 ranks.
    assert least < float(result.stdout.split("|")[-2]) < 1.25 * least
