from pathlib import Path

import numpy as np
import pytest
from scipy import special

from caffe_facade.errors import CaffeError, DataError
from caffe_facade.proto.caffe_pb2 import BlobProto
from tests.layers.cases import Bottom, Case, apart, forward, labels, positive
from tests.support import assert_close

CASES = [
    Case("Softmax", [(3, 4, 2)]),
    Case("Softmax", [(3, 40)], in_place=True),
    Case("SoftmaxWithLoss", [(5, 4), labels((5,), 4)]),
    Case(
        "SoftmaxWithLoss",
        [(3, 4, 5), labels((3, 5), 4)],
        "loss_param { ignore_label: 2 }",
        name="ignoring",
    ),
    Case(
        "InfogainLoss",
        [(2, 4, 3), labels((2, 3), 4), Bottom((4, 4), positive, differentiable=False)],
        "loss_param { ignore_label: 2 }",
    ),
    Case("MultinomialLogisticLoss", [Bottom((4, 3), positive), labels((4,), 3)]),
    Case("HingeLoss", [Bottom((6, 5), apart), labels((6,), 5)]),
    Case("HingeLoss", [(4, 3), labels((4,), 3)], "hinge_loss_param { norm: L2 }", name="squared"),
]
WITHOUT_GRADIENT = ["Accuracy"]


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 100), 1), ((2, 3, 4, 5), 1), ((2, 3, 4), -1), ((7,), 0)]
)
def test_softmax_survives_large_scores(device, random, shape, axis):
    x = (random.standard_normal(shape) * 5 + 1000).astype(np.float32)
    y = forward("Softmax", f"softmax_param {{ axis: {axis} }}", x=x)
    assert_close(y, special.softmax(x.astype(np.float64), axis))


@pytest.mark.parametrize(
    ("options", "divisor"),
    [
        ("", 4),
        ("normalization: FULL", 6),
        ("normalization: BATCH_SIZE", 2),
        ("normalization: NONE", 1),
        ("normalize: false", 2),
    ],
)
def test_softmax_loss_leaves_out_ignored_labels(device, random, options, divisor):
    x, label = random.standard_normal((2, 4, 3)), np.array([[0, 255, 3], [255, 1, 1]])
    options = f"loss_param {{ ignore_label: 255 {options} }}"
    loss, probabilities = forward("SoftmaxWithLoss", options, "loss p", x=x, label=label)
    logs = special.log_softmax(x, 1)
    assert_close(loss, -(logs[0, 0, 0] + logs[0, 3, 2] + logs[1, 1, 1] + logs[1, 1, 2]) / divisor)
    assert_close(probabilities, np.exp(logs))


def test_softmax_loss_is_finite_for_an_impossible_class(device):
    loss = forward("SoftmaxWithLoss", x=[[0, 1000]], label=[0])
    assert_close(loss, -np.log(np.finfo(np.float32).tiny))


@pytest.mark.parametrize(
    ("top_k", "overall", "each"), [(1, 0.5, [0.5, 0, 1, 0]), (2, 0.75, [0.5, 1, 1, 0])]
)
def test_accuracy_overall_and_for_each_class(device, top_k, overall, each):
    x = [[9, 1, 2, 0], [1, 2, 3, 0], [1, 2, 3, 0], [1, 2, 3, 0], [0, 0, 0, 9]]
    options = f"accuracy_param {{ top_k: {top_k} ignore_label: -1 }}"
    results = forward("Accuracy", options, "all each", x=x, label=[0, 0, 1, 2, -1])
    assert [result.tolist() for result in results] == [overall, each]


def test_accuracy_gives_no_credit_for_nan(device):
    assert forward("Accuracy", x=np.full((3, 3), np.nan), label=[0, 1, 2]) == 0


@pytest.mark.parametrize(
    "kind", ["SoftmaxWithLoss", "Accuracy", "HingeLoss", "MultinomialLogisticLoss", "InfogainLoss"]
)
@pytest.mark.parametrize("label", [3, -1, 1e20, np.nan])
def test_a_label_out_of_range_is_an_error(device, kind, label):
    matrix = {"matrix": np.eye(3)} if kind == "InfogainLoss" else {}
    with pytest.raises(DataError, match=rf"layer '{kind.lower()}': label .* from 0 to 2") as caught:
        forward(kind, x=np.zeros((2, 3)), label=[1, label], **matrix)
    assert f"label {label:g} " in str(caught.value)


@pytest.mark.parametrize("matrix_from", ["bottom", "file"])
def test_infogain_loss_weighs_each_class_by_the_row_of_the_label(device, random, matrix_from):
    x, matrix = random.standard_normal((2, 3, 2)), random.uniform(size=(3, 3))
    saved = BlobProto(num=1, channels=1, height=3, width=3, data=matrix.ravel())
    Path("matrix").write_bytes(saved.SerializeToString())
    options, third = "loss_param { ignore_label: 9 }", {"matrix": matrix}
    if matrix_from == "file":
        options, third = options + 'infogain_loss_param { source: "matrix" }', {}
    loss, probabilities = forward(
        "InfogainLoss", options, "loss p", x=x, label=[[2, 9], [0, 1]], **third
    )
    logs = special.log_softmax(x, 1)
    gains = matrix[2] @ logs[0, :, 0] + matrix[0] @ logs[1, :, 0] + matrix[1] @ logs[1, :, 1]
    assert_close(loss, -gains / 3)
    assert_close(probabilities, np.exp(logs))


@pytest.mark.parametrize(
    ("source", "third", "message"),
    [
        ("", {}, "needs its matrix"),
        ("missing", {}, "Cannot read missing"),
        ("", {"matrix": np.eye(2)}, "3 classes need 3 by 3 values"),
    ],
)
def test_infogain_loss_needs_a_matrix_that_fits(source, third, message):
    options = f'infogain_loss_param {{ source: "{source}" }}'
    with pytest.raises(CaffeError, match=message):
        forward("InfogainLoss", options, x=np.ones((1, 3)), label=[0], **third)


def test_multinomial_loss_takes_probabilities_and_is_finite_at_zero(device):
    loss = forward("MultinomialLogisticLoss", x=[[0.25, 0.75], [1, 0]], label=[0, 1])
    assert_close(loss, -np.log(0.25 * 1e-20) / 2)


@pytest.mark.parametrize(("norm", "loss"), [("L1", (0.5 + 3 + 2) / 2), ("L2", (0.25 + 9 + 4) / 2)])
def test_hinge_loss_adds_up_what_each_score_lacks_of_its_margin(device, norm, loss):
    options = f"hinge_loss_param {{ norm: {norm} }}"
    assert forward("HingeLoss", options, x=[[0.5, 2, -3], [-1, 1, 4]], label=[0, 2]) == loss
