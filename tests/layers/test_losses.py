import numpy as np
import pytest
from scipy import special

from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, classes, forward, gradients, labels
from tests.support import assert_close


def near(random, shape):
    return random.uniform(0, 1, shape)


PAIRS = [Bottom((8, 3), near), Bottom((8, 3), near), labels((8,), 2)]
CASES = [
    Case("EuclideanLoss", [(3, 2, 2), (3, 4)]),
    Case("ContrastiveLoss", PAIRS, "contrastive_loss_param { margin: 0.9 }"),
    Case("ContrastiveLoss", PAIRS, "contrastive_loss_param { legacy_version: true }", name="old"),
    Case("SigmoidCrossEntropyLoss", [(3, 4), Bottom((3, 4), near, differentiable=False)]),
    Case(
        "SigmoidCrossEntropyLoss",
        [(3, 4), Bottom((3, 4), classes(3), differentiable=False)],
        "loss_param { ignore_label: 2 normalization: VALID }",
        name="ignoring",
    ),
]


def test_euclidean_loss_is_half_the_mean_squared_distance(device):
    assert forward("EuclideanLoss", a=[[[1], [2]], [[3], [4]]], b=[[1, 0], [0, 0]]) == 29 / 4


@pytest.mark.parametrize(("legacy", "apart"), [("false", (6 - 5) ** 2 + 4**2), ("true", 6 - 2**2)])
def test_contrastive_loss_counts_dissimilar_pairs_within_the_margin(device, legacy, apart):
    options = f"contrastive_loss_param {{ margin: 6 legacy_version: {legacy} }}"
    a, similar = [[1, 2], [3, 4], [0, 2], [6, 8]], [1, 0, 0.5, 0]
    loss = forward("ContrastiveLoss", options, a=a, b=np.zeros((4, 2)), similar=similar)
    assert_close(loss, (5 + apart) / 8)


def test_a_dissimilar_pair_that_coincides_has_a_finite_gradient(device):
    assert not np.any(gradients("ContrastiveLoss", "", 1, a=[[1]], b=[[1]], similar=[0])[:2])


@pytest.mark.parametrize(
    ("options", "divisor"),
    [("", 2), ("normalize: true", 4), ("normalization: FULL", 6), ("normalization: NONE", 1)],
)
def test_sigmoid_cross_entropy_ignores_targets_that_truncate_to_the_label(device, options, divisor):
    x, target = np.array([[-200, 1, 2], [200, -1, 0]]), np.array([[1, -1, 0.3], [1, 0, -1.5]])
    losses = -target * special.log_expit(x) - (1 - target) * special.log_expit(-x)
    options = f"loss_param {{ ignore_label: -1 {options} }}"
    loss = forward("SigmoidCrossEntropyLoss", options, x=x, target=target)
    assert_close(loss, losses[target >= 0].sum() / divisor)


@pytest.mark.parametrize("kind", ["EuclideanLoss", "SigmoidCrossEntropyLoss"])
@pytest.mark.parametrize("shape", [(2, 4), (3, 2), ()])
def test_bottoms_that_do_not_pair_up_are_refused(kind, shape):
    with pytest.raises(ShapeError, match="same first axis and number of elements"):
        forward(kind, a=np.ones((2, 3)), b=np.ones(shape))


def test_contrastive_loss_needs_a_label_for_each_pair():
    with pytest.raises(ShapeError, match="2 pairs need a label each"):
        forward("ContrastiveLoss", a=[[1], [2]], b=[[1], [2]], similar=[1])


def test_a_gradient_for_targets_is_refused():
    with pytest.raises(DefinitionError, match="'target' asks for one"):
        gradients("SigmoidCrossEntropyLoss", "propagate_down: [true, true]", 1, x=[1], target=[1])
