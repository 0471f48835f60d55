"""Every layer that takes labels or indices refuses those out of range, on both back ends."""

import re

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DataError
from tests.layers.cases import Bottom, Case, forward, gradients, labels, positive
from tests.support import inputs, layer, make_net, weights_of, write

COUNT = 4  # Of classes, rows, items, images or pixels, in each case.
SCORES, LABELS = Bottom((3, COUNT), positive), labels((3,), COUNT)
BOXES = Bottom((1, 5), lambda random, shape: [[1, 0, 0, 2, 2]])
# With the name of the bottom whose first value is an index.
INDEXED = [
    (Case("SoftmaxWithLoss", [SCORES, LABELS]), "x1"),
    (Case("SoftmaxWithLoss", [SCORES, LABELS], "loss_param { ignore_label: 255 }", name="i"), "x1"),
    (Case("InfogainLoss", [SCORES, LABELS, (COUNT, COUNT)]), "x1"),
    (Case("MultinomialLogisticLoss", [SCORES, LABELS]), "x1"),
    (Case("HingeLoss", [SCORES, LABELS]), "x1"),
    (Case("Accuracy", [SCORES, LABELS], tops=2), "x1"),
    (Case("Embed", [LABELS], f"embed_param {{ input_dim: {COUNT} num_output: 2 }}"), "x0"),
    (Case("BatchReindex", [(COUNT, 2), LABELS]), "x1"),
    (Case("BatchReindex", [(COUNT, 0), LABELS], name="empty"), "x1"),
    (Case("Upsample", [(1, 2, 1, 1), labels((1, 2, 1, 1), COUNT)]), "x1"),
    (
        Case(
            "ROIPooling", [(COUNT, 1, 3, 3), BOXES], "roi_pooling_param {pooled_h: 1 pooled_w: 1}"
        ),
        "x1",
    ),
    (
        Case(
            "PSROIPooling",
            [(COUNT, 1, 3, 3), BOXES],
            "psroi_pooling_param { output_dim: 1 group_size: 1 spatial_scale: 1 }",
        ),
        "x1",
    ),
]
each_layer = pytest.mark.parametrize(("case", "name"), INDEXED, ids=[str(c) for c, _ in INDEXED])
BAD = ["4", "-1", "4.5", "1000001", "2147483648", "-2147483648", "1e+30", "inf", "-inf", "nan"]


def with_first(value, values, name):
    changed = values[name].copy()
    changed.flat[0] = float(value)
    return values | {name: changed}


def run_backward(net, case):
    """Copies of all the gradients."""
    net.clear_param_diffs()
    net.blobs[case.top_names[0]].diff[...] = 1
    return [diff.copy() for diff in (*net.backward().values(), *net.params_diff)]


def complaint(value):
    return rf"layer 'subject': .* {re.escape(value)}[ ,].*from 0 to {COUNT - 1}\b"


@each_layer
def test_the_error_names_the_layer_the_value_and_the_range(device, random, case, name):
    net, values = case.build(random)
    tops = {top: array.copy() for top, array in net.forward(**values).items()}
    grads = run_backward(net, case)
    for bad in BAD:
        with pytest.raises(DataError, match=complaint(bad)):
            net.forward(**with_first(bad, values, name))
        # The simulator's memory outside an array reads as NaN, and faults if it is written.
        assert all(np.isfinite(grad).all() for grad in run_backward(net, case))
    np.testing.assert_equal(net.forward(**values), tops)
    np.testing.assert_equal(run_backward(net, case), grads)


@each_layer
def test_an_index_that_goes_bad_between_the_passes_is_refused_or_not_read(
    device, random, case, name
):
    net, values = case.build(random)
    net.forward(**values)
    grads = run_backward(net, case)
    for bad in BAD:
        net.forward(**values)
        net.blobs[name].data.flat[0] = float(bad)
        if case.type in ("Embed", "BatchReindex", "Upsample"):
            with pytest.raises(DataError, match=complaint(bad)):
                run_backward(net, case)
        else:  # These keep what they checked.
            np.testing.assert_equal(run_backward(net, case), grads)


@each_layer
def test_indices_are_truncated_towards_zero_as_in_caffe(device, random, case, name):
    net, values = case.build(random)
    for given, meant in (-0.9, 0), (COUNT - 0.1, COUNT - 1):
        expected = net.forward(**with_first(meant, values, name))["y0"].copy()
        np.testing.assert_equal(net.forward(**with_first(given, values, name))["y0"], expected)


@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_the_label_of_a_pair_must_be_finite(device, bad):
    a, b = np.zeros((2, 1)), np.full((2, 1), 3)
    assert forward("ContrastiveLoss", a=a, b=b, label=[7, -1]) == 4.5
    with pytest.raises(DataError, match=f"'contrastiveloss': label {bad} is out of range"):
        forward("ContrastiveLoss", a=a, b=b, label=[1, float(bad)])


def test_a_solver_learns_nothing_from_a_batch_with_a_bad_index(device):
    options = 'embed_param { input_dim: 4 num_output: 2 weight_filler { type: "xavier" } }'
    net = write(inputs(x=[2]) + layer("Embed", options=f"{options} loss_weight: 1"))
    solver = caffe.get_solver(write(f'net: "{net}" base_lr: 1 lr_policy: "fixed" display: 1'))
    before = weights_of(solver.net)
    solver.net.blobs["x"].data[...] = 1, 4
    with pytest.raises(DataError, match="index 4 is out of range"):
        solver.step(1)
    np.testing.assert_equal(weights_of(solver.net), before)


def test_places_that_a_layer_finds_itself_stay_in_range_among_nans(device):
    x = np.full((1, 1, 2, 2), np.nan)
    assert 0 <= forward("ArgMax", x=x).item() < 4
    for method in "MAX", "STOCHASTIC":
        options = f"pooling_param {{ pool: {method} kernel_size: 2 }}"
        assert not gradients("Pooling", options, 1, x=x)[0].any()
    assert forward("Filter", x=[1, 2, 3], selector=[np.nan, 0, np.inf]).tolist() == [1, 3]


def test_bins_from_before_a_reshape_send_no_gradient_into_another_plane(device):
    options = "psroi_pooling_param { output_dim: 2 group_size: 1 spatial_scale: 1 }"
    text = inputs(x=[1, 2, 4, 4], rois=[1, 5]) + layer("PSROIPooling", "x rois", "y", options)
    net = make_net(f"force_backward: true {text}")
    net.forward(x=np.ones((1, 2, 4, 4)), rois=[[0, 0, 0, 3, 3]])
    net.blobs["x"].diff[...] = 0
    net.blobs["x"].reshape(1, 2, 2, 2)
    net.forward(end="input")
    net.backward(y=np.full((1, 2, 1, 1), 16))
    net.blobs["x"].reshape(32)
    assert net.blobs["x"].diff.tolist() == [1] * 8 + [0] * 24
