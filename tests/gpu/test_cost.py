"""benchmarks/gpu_cost.py, which must need neither a GPU nor the simulator."""

import json
import os

import pytest

import caffe_facade as caffe
from tests.gpu.support import cost_of
from tests.support import ROOT, run_python

pytestmark = [pytest.mark.cudnn, pytest.mark.simulator]


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def counts_of(*nets):
    without_a_gpu = os.environ | {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}
    result = run_python(ROOT / "benchmarks/gpu_cost.py", "--json", *nets, env=without_a_gpu)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_launches_are_those_that_the_simulator_sees(benchmarks):
    import nets
    import train_ours

    step = train_ours.trainer(str(nets.training_net("lenet", 64)), gpu=True)
    step(3)
    counts = counts_of("lenet")["lenet"]
    assert counts["launches"] == cost_of(step, 1).graph_nodes
    assert counts["off_tensor_cores"] == 0


def test_the_bytes_are_those_that_the_layers_must_move(benchmarks):
    import gpu_cost
    import nets

    pooling = {"pool": "AVE", "global_pooling": True}
    window = {"num_output": 64, "kernel_size": [3], "pad": [1], "bias_term": False}
    layers = [
        {"type": "Convolution", "bottom": ["data"], "top": ["a"], "convolution_param": window},
        {"type": "TanH", "bottom": ["a"], "top": ["b"]},
        {"type": "Pooling", "bottom": ["b"], "top": ["c"], "pooling_param": pooling},
    ]
    named = [caffe.proto.caffe_pb2.LayerParameter(name=x["type"], **x) for x in layers]
    net = nets.with_loss([64, 64, 56, 56], named)
    cost = gpu_cost.cost_of_a_step(str(net), gpu_cost.H100.read_text())
    blob = 64 * 64 * 56 * 56 * 4
    # The input is read and written once, to put its channels last. TanH reads a and writes b, and
    # pooling reads b. Their two gradients are one kernel, which reads b and writes a's diff.
    assert cost.own_layout_bytes == pytest.approx(2 * blob, rel=0.03)
    assert cost.own_bytes == pytest.approx(7 * blob, rel=0.01)
    assert cost.cudnn_layout_bytes < blob  # Too little for a copy of an activation.


def test_resnet_50_is_fused_and_keeps_its_layout():
    counts = counts_of("resnet50")["resnet50"]
    assert counts["launches"] <= 520
    assert counts["own_gb"] <= 58
    # The image's 3 channels, and the 11.3 million weights of 3x3 filters with their diffs.
    converted = 128 * 3 * 224 * 224 + 2 * 11.3e6
    assert counts["own_layout_gb"] == pytest.approx(2 * 4 * converted / 1e9, rel=0.05)
