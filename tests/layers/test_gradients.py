"""Checks every layer type: its gradient by finite differences, and that it stays on the GPU."""

import importlib
import pkgutil

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.net.net import executor_of
from tests import gpusim, layers
from tests.layers.cases import Case, labels

MODULES = [
    importlib.import_module(f"{layers.__name__}.{module.name}")
    for module in pkgutil.iter_modules(layers.__path__)
    if module.name != __name__.rpartition(".")[2]
]


def listed(name):
    return [entry for module in MODULES for entry in getattr(module, name, [])]


CASES = listed("CASES")
WITHOUT_GRADIENT = set(listed("WITHOUT_GRADIENT"))
FORWARD_CASES = [
    Case("Accuracy", [(4, 3), labels((4,), 3)], tops=2),
    Case("ArgMax", [(2, 5)], "argmax_param { top_k: 2 out_max_val: true }"),
    Case("ArgMax", [(2, 5, 3)], "argmax_param { axis: 1 }", name="axis"),
    Case("DummyData", [], 'dummy_data_param { shape { dim: 4 } data_filler { type: "gaussian" } }'),
    Case("Input", [], "input_param { shape { dim: 4 } }"),
    Case("Threshold", [(2, 3)]),
    *listed("FORWARD_CASES"),
]
# Filter and DetectionOutput shape their tops by data.
ON_THE_HOST = {"Python", "Filter", "DetectionOutput", *listed("ON_THE_HOST")}
DATA_LAYERS = {"Data", "HDF5Data", "HDF5Output", "ImageData", "MemoryData", "WindowData"}
DATA_LAYERS.update(listed("DATA_LAYERS"))
STEP = 1e-2
PROBES = 24  # For each array.


def test_every_registered_type_has_a_case_or_has_no_gradient():
    assert {case.type for case in CASES} | WITHOUT_GRADIENT == set(caffe.layer_type_list())
    assert {case.type for case in FORWARD_CASES} | DATA_LAYERS == WITHOUT_GRADIENT


@pytest.mark.parametrize("case", CASES, ids=str)
def test_backward_matches_finite_differences(device, random, case):
    net, values = case.build(random)
    tops = [net.blobs[name] for name in case.top_names[: case.scored]]

    def run_forward():
        caffe.set_random_seed(1)  # So that random layers draw the same each time.
        net.forward(**values)

    def score():
        run_forward()
        return sum(
            np.vdot(top.data.astype(np.float64), w) for top, w in zip(tops, weights, strict=True)
        )

    run_forward()
    weights = [random.standard_normal(top.shape) for top in tops]
    params = [b for i, b in enumerate(net.params.get("subject", [])) if i not in case.fixed_params]
    bottoms = [name for name, bottom in case.named_bottoms.items() if bottom.differentiable]
    for name in bottoms:
        net.blobs[name].diff[...] = 100  # Must be overwritten.
    for blob in params:
        blob.diff[...] = 1  # Must be added to.
    for top, weight in zip(tops, weights, strict=True):
        top.diff[...] = weight
    net.backward()
    subjects = [(lambda n=name: values[n], net.blobs[name].diff.copy()) for name in bottoms]
    subjects += [(lambda b=blob: b.data, blob.diff - case.accumulates) for blob in params]
    assert subjects

    for array, gradient in subjects:
        probes = random.permutation(gradient.size)[:PROBES]
        slopes = []
        for index in probes:
            centre, scores = array().flat[index], []
            for value in centre + STEP, centre - STEP:
                array().flat[index] = value
                scores.append(score())
            array().flat[index] = centre
            slopes.append((scores[0] - scores[1]) / (2 * STEP))
        limit = 2e-3 * max(1, np.abs(gradient).max())
        np.testing.assert_allclose(
            gradient.flat[probes], slopes, rtol=0, atol=limit, equal_nan=False
        )


@pytest.mark.gpu
@pytest.mark.simulator
@pytest.mark.parametrize(
    "case", [c for c in CASES + FORWARD_CASES if c.type not in ON_THE_HOST], ids=str
)
def test_passes_on_a_gpu_copy_nothing_to_the_host(random, case):
    caffe.set_mode_gpu()
    net, values = case.build(random)
    for name, value in values.items():
        net.blobs[name].data[...] = value
    before = gpusim.counters()
    for _ in range(2):  # The second round finds everything newer on the device.
        executor_of(net).forward()
        executor_of(net).backward()
    assert (gpusim.counters() - before).bytes_to_host == 0
