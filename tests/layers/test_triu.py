import numpy as np
import pytest

from caffe_facade.errors import ShapeError
from tests.layers.cases import Case, both_ways, forward, run_both_passes
from tests.support import inputs, layer, make_net

CASES = [
    *both_ways("Triu", [(2, 3, 4)]),
    Case("Triu", [(5, 3)], "triu_param { diagonal: -1 }", name="diagonal"),
]


@pytest.mark.parametrize("diagonal", [0, 1, -2, 2**31 - 1, -(2**31)])
def test_triu_is_numpys_in_both_passes_at_any_shape(device, random, diagonal):
    triu = layer("Triu", options=f"triu_param {{ diagonal: {diagonal} }}")
    net = make_net("force_backward: true " + inputs(x=(1, 1)) + triu)
    for shape in (16, 4, 4), (3, 5), (5, 3), (2, 2, 1, 6), (6, 1), (0, 3, 3), (2, 0, 3), (37, 41):
        x, dy = random.standard_normal((2, *shape), np.float32)
        net.blobs["x"].reshape(*shape)
        (y,), (dx,) = run_both_passes(net, ["y"], [dy], x=x)
        k = np.clip(diagonal, -50, 50)
        np.testing.assert_array_equal(y, np.triu(x, k), strict=True)
        np.testing.assert_array_equal(dx, np.triu(dy, k), strict=True)


def test_triu_clears_what_is_not_finite(device):
    x = [[np.inf, 1, 2], [np.nan, 3, 4], [-np.inf, np.inf, 5]]
    np.testing.assert_array_equal(forward("Triu", x=x), [[np.inf, 1, 2], [0, 3, 4], [0, 0, 5]])


def test_triu_needs_a_matrix():
    with pytest.raises(ShapeError, match=r"'triu'.*two axes.*\(3,\)"):
        forward("Triu", x=[1, 2, 3])
