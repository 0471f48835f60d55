"""A shape that comes back is not recorded again, and gives what a new net would."""

import gc
import tracemalloc

import numpy as np
import pytest

import caffe_facade as caffe
from tests.engine.support import recordings_in
from tests.support import assert_close, inputs, layer, make_net

FILLED = 'weight_filler { type: "xavier" } bias_filler { value: 0.1 }'
LAYERS = (
    layer("Convolution", "x", "a", f"convolution_param {{ num_output: 4 kernel_size: 3 {FILLED} }}")
    + layer("BatchNorm", "a", "a", "batch_norm_param { use_global_stats: false }")
    + layer("Scale", "a", "a", "scale_param { bias_term: true }")
    + layer("PReLU", "a", "a")
    + layer("Pooling", "a", "b", "pooling_param { kernel_size: 2 stride: 2 }")
    + layer("Flatten", "b", "flat")
    + layer("Softmax", "flat", "y")
    + layer("PriorBox", "b x", "priors", "prior_box_param { min_size: 4 }")
)
# The last two give the blobs equal counts, and the same cells to PriorBox.
SIZES = [(20, 20), (9, 14), (14, 9), (6, 6), (11, 11), (12, 12)]


def net_for(size, phase=caffe.TEST):
    return make_net(f"force_backward: true {inputs(x=(2, 3, *size))}{LAYERS}", phase)


def forward_at(net, size):
    net.blobs["x"].reshape(2, 3, *size)
    return net.forward(x=np.random.default_rng(size).standard_normal((2, 3, *size)))


def input_gradient(net):
    dy = np.random.default_rng(0).standard_normal(net.blobs["y"].shape)
    return net.backward(y=dy, priors=np.zeros(net.blobs["priors"].shape))["x"]


@pytest.mark.parametrize("reuses", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["shrinking", "growing"])
def test_a_pyramid_is_recorded_only_until_its_memory_has_grown(device, order, reuses):
    net = net_for(SIZES[-1]).reuse_memory() if reuses else net_for(SIZES[-1])
    expected = {}
    for size in SIZES:
        (fresh := net_for(size)).share_with(net)
        expected[size] = forward_at(fresh, size), input_gradient(fresh)

    def pyramid():
        for size in SIZES[::order]:
            for name, values in forward_at(net, size).items():
                assert_close(values, expected[size][0][name])
            if not reuses:
                assert_close(input_gradient(net), expected[size][1])

    assert [recordings_in(pyramid) > 0 for _ in range(4)][::2] == [True, False]


def test_a_first_backward_pass_may_come_at_a_shape_that_has_returned(device):
    net, fresh = net_for(SIZES[0]), net_for(SIZES[1])
    fresh.share_with(net)
    for size in SIZES[0], SIZES[1], SIZES[2], SIZES[1]:
        forward_at(net, size)
    forward_at(fresh, SIZES[1])
    assert_close(input_gradient(net), input_gradient(fresh))


class Doubling(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data


def test_the_loss_follows_the_shape_of_a_python_layers_top(device):
    python = f'loss_weight: 1 python_param {{ module: "{__name__}" layer: "Doubling" }}'
    net = make_net(inputs(x=(4,)) + layer("Python", options=python))
    for size in 4, 2, 4, 3:
        net.blobs["x"].reshape(size)
        net.blobs["x"].data[...] = 1
        assert net._forward(0, 1) == 2 * size


def test_weights_that_are_shared_later_reach_the_plans_of_every_shape(device):
    net, other = net_for(SIZES[0]), net_for(SIZES[0])
    for size in SIZES[:3]:
        forward_at(net, size)
    net.share_with(other)
    for size in SIZES[:3]:
        assert_close(forward_at(net, size)["y"], forward_at(other, size)["y"])


def test_the_shapes_that_are_used_stay_while_others_come_and_go():
    net = make_net(inputs(x=(500,)) + layer("ReLU"))

    def run(size):
        net.blobs["x"].reshape(size)
        net.forward()

    run(500)
    for size in range(1, 200):
        run(size)
        assert recordings_in(lambda: run(500)) == 0
    assert recordings_in(lambda: run(1)) == 1


@pytest.mark.parametrize("reuses", [False, True])
def test_memory_stays_bounded_over_many_shapes(reuses):
    net = net_for((40, 40)).reuse_memory() if reuses else net_for((40, 40))
    forward_at(net, (40, 40))
    sizes = np.random.default_rng(0).permutation(
        [(h, w) for h in range(5, 41) for w in range(5, 41)]
    )
    tracemalloc.start()
    try:
        held = []
        for some in np.split(sizes[:300], 3):
            for size in some.tolist():
                forward_at(net, size)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[2] < 1.25 * held[1]


def test_a_deep_net_with_callbacks_keeps_all_its_plans():
    chain = "".join(layer("ReLU", "x", "x", name=f"relu{n}") for n in range(2200))
    net = make_net(f"force_backward: true {inputs(x=(4,))}{chain}")
    net.before_forward(lambda index: None)
    net.before_backward(lambda index: None)
    counts = [recordings_in(lambda: (net.forward(), net.backward())) for _ in range(2)]
    assert counts == [2 * 2201, 0]
