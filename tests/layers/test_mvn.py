import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Case, both_ways, forward, positive, run_both_passes
from tests.support import assert_all_close, assert_close, inputs, layer, make_net, weights_of, write

STATISTICS = {"draw_params": positive, "fixed_params": {0, 1, 2}}
CASES = [
    *both_ways("BatchNorm", [(3, 2, 4)], **STATISTICS),
    Case("BatchNorm", [(3, 2, 4)], phase=caffe.TEST, name="stored", **STATISTICS),
    *both_ways("MVN", [(2, 2, 3, 2)]),
    *both_ways(
        "MVN",
        [(2, 3, 2)],
        "mvn_param { across_channels: true normalize_variance: false }",
        name="mean-only",
    ),
]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


def statistics(net):
    return [blob.data for blob in net.params["batchnorm"]]


@pytest.mark.parametrize(("shape", "axes"), [((4, 3, 5), (0, 2)), ((6, 3), 0), ((7,), 0)])
def test_batch_norm_standardizes_channels_whose_mean_is_large(device, random, shape, axes):
    x = np.float32(random.standard_normal(shape) + 1000)
    assert_close(forward("BatchNorm", x=x), standardized(np.float64(x), axes), 5e-4)


def test_batch_norm_keeps_decayed_sums_which_the_test_phase_divides(device, random):
    options = "batch_norm_param { moving_average_fraction: 0.5 eps: 0.1 }"
    text = inputs(x=(5, 2)) + layer("BatchNorm", options=options)
    training, testing = make_net(text), make_net(text, caffe.TEST)
    a, b, c = random.standard_normal((3, 5, 2))
    assert_close(testing.forward(x=c)["y"], c / np.sqrt(0.1))  # It has seen nothing yet.
    training.forward(x=a)
    training.forward(x=b)
    means, variances = a.mean(0) / 2 + b.mean(0), a.var(0, ddof=1) / 2 + b.var(0, ddof=1)
    testing.share_with(training)
    assert_close(testing.forward(x=c)["y"], (c - means / 1.5) / np.sqrt(variances / 1.5 + 0.1))
    assert_all_close(statistics(training), [means, variances, [1.5]])


def test_an_empty_batch_leaves_the_statistics_alone(device):
    net = make_net(inputs(x=(0, 2)) + layer("BatchNorm"))
    net.forward()
    assert_all_close(statistics(net), [[0, 0], [0, 0], [0]])


@pytest.mark.parametrize("entries", ["", "param { lr_mult: 0 }", "param { lr_mult: 1 } " * 3])
def test_a_solver_never_changes_the_statistics(entries):
    options = f"{entries} batch_norm_param {{ use_global_stats: true }} loss_weight: 1"
    path = write("force_backward: true " + inputs(x=(2, 3)) + layer("BatchNorm", options=options))
    solver = caffe.get_solver(write(f'net: "{path}" base_lr: 1 lr_policy: "fixed" weight_decay: 1'))
    for array in statistics(solver.net):
        array[...] = 2
    before = weights_of(solver.net)
    solver.step(2)
    assert_all_close(weights_of(solver.net), before, 0)


def test_a_learning_rate_for_the_statistics_is_refused():
    with pytest.raises(DefinitionError, match="cannot be learned"):
        forward("BatchNorm", "param { lr_mult: 1 }", x=np.ones((2, 3)))


def test_batch_norm_refuses_other_channels():
    net = make_net(inputs(x=(2, 3)) + layer("BatchNorm"))
    net.blobs["x"].reshape(3, 2)
    with pytest.raises(ShapeError, match="for 3 channels"):
        net.forward()


@pytest.mark.parametrize(("first", "last"), [("BatchNorm", "ReLU"), ("MVN", "PReLU")])
def test_a_chain_on_one_blob_equals_the_same_chain_on_several(device, random, first, last):
    x, dy = random.standard_normal((2, 3, 2, 2, 4))
    scale = "scale_param { bias_term: true filler { value: -2 } bias_filler { value: 0.5 } }"

    def results(a, b, c):
        chain = layer(first, "x", a) + layer("Scale", a, b, scale) + layer(last, b, c)
        net = make_net("force_backward: true " + inputs(x=x.shape) + chain)
        tops, diffs = run_both_passes(net, [c], [dy], x=x)
        return [*tops, *diffs, *net.params_diff]

    assert_all_close(results(*"xxx"), results(*"abc"))


@pytest.mark.parametrize(("across", "axes"), [("false", 2), ("true", (1, 2))])
def test_mvn_standardizes_each_item_and_pads_its_shape_to_four_axes(device, random, across, axes):
    x = random.standard_normal((2, 3, 5))
    centred, options = x - x.mean(axes, keepdims=True), f"across_channels: {across} eps: 0.5"
    y = forward("MVN", f"mvn_param {{ {options} }}", x=x)
    assert_close(y, (centred / (x.std(axes, keepdims=True) + 0.5))[..., None])
    y = forward("MVN", f"mvn_param {{ {options} normalize_variance: false }}", x=x)
    assert_close(y, centred[..., None])


def test_mvn_turns_a_flat_image_into_zeros(device):
    assert not forward("MVN", x=np.full((1, 1, 7, 7), 255)).any()
