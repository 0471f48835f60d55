import numpy as np
import pytest
from scipy import special

from caffe_facade.errors import DataError
from tests.layers.cases import Case, forward, labels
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


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "Accuracy"])
@pytest.mark.parametrize("label", [3, -1, 1e20, np.nan])
def test_a_label_out_of_range_is_an_error(device, kind, label):
    with pytest.raises(DataError, match=rf"layer '{kind.lower()}': label .* from 0 to 2") as caught:
        forward(kind, x=np.zeros((2, 3)), label=[1, label])
    assert f"label {label:g} " in str(caught.value)
