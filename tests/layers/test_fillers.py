import numpy as np
import pytest
from scipy import stats

from tests.support import assert_close, inputs, layer, make_net


def filled(filler, kernel=5):
    """Weights of shape (60, 20, kernel, kernel): fan-in 500 and fan-out 1500 by default."""
    options = (
        f"convolution_param {{ num_output: 60 kernel_size: {kernel} weight_filler {{ {filler} }} }}"
    )
    return make_net(inputs(x=(1, 20, 5, 5)) + layer("Convolution", options=options)).params_data[0]


def symmetric_uniform(variance):
    return stats.uniform(-np.sqrt(3 * variance), 2 * np.sqrt(3 * variance))


@pytest.mark.parametrize(
    ("filler", "distribution"),
    [
        ('type: "uniform" min: -1 max: 3', stats.uniform(-1, 4)),
        ('type: "gaussian" mean: 2 std: 0.5', stats.norm(2, 0.5)),
        ('type: "xavier"', symmetric_uniform(1 / 500)),
        ('type: "xavier" variance_norm: FAN_OUT', symmetric_uniform(1 / 1500)),
        ('type: "msra" variance_norm: AVERAGE', stats.norm(0, np.sqrt(2 / 1000))),
        ('type: "msra" alpha: 0.5', stats.norm(0, np.sqrt(2 / 500 / 1.25))),
    ],
)
def test_random_fillers_follow_their_distributions(filler, distribution):
    assert stats.kstest(filled(filler).ravel(), distribution.cdf).pvalue > 1e-3


def test_a_sparse_gaussian_keeps_so_many_outputs_for_each_input():
    assert abs(np.count_nonzero(filled('type: "gaussian" sparse: 15'), axis=0).mean() - 15) < 0.6


def test_unitball_rows_are_positive_and_sum_to_one():
    weights = filled('type: "positive_unitball"')
    assert weights.min() > 0
    assert_close(weights.sum((1, 2, 3)), np.ones(60))


def test_the_bilinear_kernel():
    ramp = [0.25, 0.75, 0.75, 0.25]
    assert_close(filled('type: "bilinear"', kernel=4)[7, 3], np.outer(ramp, ramp))
