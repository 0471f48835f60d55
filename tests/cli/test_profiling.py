"""`time -ops`, and `-trace` on `time` and `train`."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade import cli
from caffe_facade.util import trace
from tests.support import layer, lenet_files, run_python, write


def flags_for(device):
    return ["-gpu", "0" if device == "gpu" else "none"]


def events_in(path):
    return json.loads(Path(path).read_text())


def test_ops_lists_the_fused_pass_with_its_arithmetic_and_its_traffic(device, capsys):
    lenet_files()
    assert (
        cli.main(["time", "-model", "net.prototxt", "-ops", "-iterations", "2", *flags_for(device)])
        == 0
    )
    heading, _, *rows, _, total = (
        re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()
    )
    assert heading == ["Layers", "Op", "ms", "Share", "FLOPs", "Bytes", "GFLOP/s", "GB/s"]
    by_op = {tuple(row[:2]): row[2:] for row in rows}
    # 8 images of 9x9 become 4 channels of 7x7, by 36 weights and 4 biases.
    outputs = 8 * 4 * 7 * 7
    _, _, flops, size, *_ = by_op["conv1", "convolve bias"]
    assert flops == f"{2 * 9 * outputs / 1000:.1f} K"
    assert size == f"{4 * (8 * 81 + 36 + 4 + outputs) / 1000:.1f} K"
    assert any(layers == "ip1+relu1" and op.endswith("relu") for layers, op in by_op)
    assert total[1] == f"{len(rows)} ops"
    assert sum(float(row[2]) for row in rows) == pytest.approx(
        float(total[2]), abs=0.001 * len(rows)
    )


class Restless(caffe.Layer):
    """Its top has 100, 200 and 300 values in turn."""

    passes = 0

    def reshape(self, bottom, top):
        top[0].reshape(100 * (1 + self.passes % 3))

    def forward(self, bottom, top):
        self.passes += 1


def test_ops_lists_one_pass_of_a_net_whose_shapes_vary(capsys):
    python = f'python_param {{ module: "{__name__}" layer: "Restless" }}'
    model = write(layer("Python", "", "x", python) + layer("TanH"))
    assert cli.main(["time", "-model", model, "-ops", "-iterations", "6"]) == 0
    _, _, row, _, total = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    assert (row[0], row[5], total[1]) == ("tanh", "1.6 K", "1 ops")  # 200 read, and 200 written.


@pytest.mark.parametrize(("flags", "name"), [([], "forward conv1"), (["-ops"], "convolve conv1")])
def test_time_traces_layers_or_ops(flags, name):
    lenet_files()
    assert (
        cli.main(["time", "-model", "net.prototxt", "-iterations", "3", "-trace", "t.json", *flags])
        == 0
    )
    assert sum(event["name"].endswith(name) for event in events_in("t.json")) >= 3


def test_train_traces_each_iteration_around_its_parts(device):
    solver = lenet_files("max_iter: 4 test_iter: 1 test_interval: 4")
    assert cli.main(["train", "-solver", solver, "-trace", "t.json", *flags_for(device)]) == 0
    events = events_in("t.json")
    counts = Counter(event["name"] for event in events)
    assert (counts["iteration"], counts["test"], counts["snapshot"]) == (4, 2, 1)
    assert {event["ph"] for event in events} == {"X"}
    last = [event for event in events if event["name"] == "iteration"][-1]
    inside = [e["name"] for e in events if last["ts"] < e["ts"] < last["ts"] + last["dur"]]
    assert len(inside) == 2
    assert inside[0] == "data"
    assert re.search(r"forward data to loss \+ backward data to loss .* update$", inside[1])


def test_each_rank_writes_a_trace_of_its_own():
    flags = "-solver", lenet_files("max_iter: 2"), "-workers", 2, "-trace", "t.json"
    result = run_python("-m", "caffe_facade", "train", *flags)
    assert result.returncode == 0, result.stderr
    processes = [{event["pid"] for event in events_in(path)} for path in ("t.json", "t.rank1.json")]
    assert len(processes[0] | processes[1]) == 2


def test_a_trace_that_cannot_be_written_is_an_error_before_training(capsys):
    assert cli.main(["train", "-solver", lenet_files("max_iter: 2"), "-trace", "no/t.json"]) == 1
    assert "Cannot write the trace no/t.json" in capsys.readouterr().err


def test_a_full_trace_ends_whole_and_training_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(trace, "MAX_EVENTS", 5)
    assert cli.main(["train", "-solver", lenet_files("max_iter: 9"), "-trace", "t.json"]) == 0
    assert len(events_in("t.json")) == 5
    assert capsys.readouterr().err.count("The trace t.json ends here") == 1
    assert Path("small_iter_9.caffemodel").exists()
