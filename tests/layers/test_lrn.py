import numpy as np
import pytest

from caffe_facade.backends.cuda import ops as cuda_ops
from caffe_facade.errors import DefinitionError, ShapeError
from tests import reference
from tests.layers.cases import Case, forward
from tests.support import assert_close, inputs, layer, make_net

ACROSS = "lrn_param { local_size: 3 alpha: 2 beta: 0.6 k: 1.5 }"
WITHIN = "lrn_param { local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL }"
CASES = [
    Case("LRN", [(2, 5, 3, 4)], options, in_place=in_place, name=name)
    for name, options in [("across", ACROSS), ("within", WITHIN)]
    for in_place in (False, True)
]


def check(random, shape, size, beta, region):
    options = f"lrn_param {{ local_size: {size} alpha: 3 beta: {beta} k: 2 norm_region: {region} }}"
    net = make_net("force_backward: true " + inputs(x=shape) + layer("LRN", options=options))
    x, dy = random.standard_normal((2, *shape))
    axes, k = ([1], 2) if region == "ACROSS_CHANNELS" else ([2, 3], 1)
    y, dx = reference.lrn(x, dy, axes, size, k, 3, beta)
    assert_close(net.forward(x=x)["y"], y)
    assert_close(net.backward(y=dy)["x"], dx)


@pytest.mark.parametrize("region", ["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
@pytest.mark.parametrize("beta", [0.75, 0.5])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((2, 13, 5, 7), 5), ((1, 4, 45, 47), 3), ((3, 2, 1, 1), 1), ((2, 3, 4, 2), 9)],
    ids=["usual", "many-pixels", "no-neighbours", "window-exceeds-blob"],
)
def test_lrn_matches_the_definition(device, random, shape, size, beta, region):
    check(random, shape, size, beta, region)


@pytest.mark.parametrize("seed", range(10))
def test_lrn_across_channels_of_random_shapes(device, seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, [3, 14, 35, 35]).tolist()
    check(random, shape, 1 + 2 * (seed // 2), [0.75, 1.25][seed % 2], "ACROSS_CHANNELS")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_a_small_gpu_workspace_takes_some_images_at_a_time(device, random, monkeypatch):
    monkeypatch.setattr(cuda_ops, "LRN_WORKSPACE_FLOATS", 2 * 24)
    check(random, (5, 4, 3, 2), 3, 0.75, "ACROSS_CHANNELS")


def test_a_large_value_does_not_spoil_the_windows_after_it(device):
    x = np.reshape([1e6, 0, 0, 3, 4], (1, 5, 1, 1))
    y = forward("LRN", "lrn_param { local_size: 3 alpha: 3 beta: 0.5 k: 1e-12 }", x=x)
    assert_close(y.ravel(), [1, 0, 0, 0.6, 0.8])


def test_lrn_needs_an_odd_size_and_images():
    with pytest.raises(DefinitionError, match="local_size is 4"):
        make_net(inputs(x=(1, 2, 3, 4)) + layer("LRN", options="lrn_param { local_size: 4 }"))
    with pytest.raises(ShapeError, match=r"bottom is \(2, 3\)"):
        make_net(inputs(x=(2, 3)) + layer("LRN"))
