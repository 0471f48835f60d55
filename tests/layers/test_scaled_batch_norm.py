import numpy as np

import caffe_facade as caffe
from tests.layers.cases import Case
from tests.support import assert_close, inputs, layer, make_net

FILLED = 'scale_filler { type: "uniform" min: 1 max: 2 } bias_filler { type: "gaussian" }'
CASES = [
    Case(
        "BatchNorm",
        [(3, 2, 2, 3)],
        f"batch_norm_param {{ {FILLED} }}",
        fixed_params=(0, 1, 2),
        name="five blobs",
    ),
]


def test_training_standardizes_by_the_batch_and_averages_from_the_third_on(device, random):
    options = f"batch_norm_param {{ {FILLED} moving_average_fraction: 0.75 }}"
    net = make_net(inputs(x=(4, 3)) + layer("BatchNorm", "x", "x", options, name="bn"))
    batches = random.standard_normal((3, 4, 3))
    for x in batches:
        y = net.forward(x=x)["x"]
    mean, variance, one, scale, shift = (blob.data for blob in net.params["bn"])
    assert_close(y, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + shift)
    assert_close(mean, 0.75 * batches[1].mean(0) + 0.25 * x.mean(0))
    assert_close(variance, 0.75 * batches[1].var(0) + 0.25 * x.var(0))
    assert one.tolist() == [1]


def test_the_gradient_in_the_test_phase_treats_the_statistics_as_constants(device):
    norm = layer("BatchNorm", "x", "x", "batch_norm_param { scale_bias: true eps: 1 }", name="bn")
    net = make_net("force_backward: true " + inputs(x=(1, 1)) + norm, caffe.TEST)
    for blob, value in zip(net.params["bn"], [1, 3, 1, 10, 7], strict=True):
        blob.data[...] = value
    net.forward(x=[[5]])
    assert net.backward(x=[[3]])["x"].item() == 15
    assert [blob.diff.item() for blob in net.params["bn"]] == [0, 0, 0, 6, 3]
