"""Each way that a GPU convolves, against the definition."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffe_facade as caffe
from caffe_facade.backends.cuda import convolution
from caffe_facade.ops.geometry import Convolution
from caffe_facade.ops.protocol import Epilogue
from tests import gpusim, reference
from tests.backends.test_general_ops import run, tensor
from tests.gpu.support import cost_of, warnings_in
from tests.support import assert_close, inputs, layer, make_net

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_mode")]
SWITCH = "CAFFE_FACADE_CUDNN"
PLAIN = Convolution(3, 4, 6, 1, (12, 11), (3, 2), (1, 1), (1, 0), (1, 1))
POINTWISE = replace(PLAIN, kernel=(1, 1), pad=(0, 0))
DEPTHWISE = replace(PLAIN, out_channels=8, groups=4)
SHAPES = {
    "plain": PLAIN,
    "grouped": replace(PLAIN, groups=2, stride=(2, 3), dilation=(2, 1)),
    "pointwise": POINTWISE,
    "small pointwise": replace(POINTWISE, in_size=(2, 3)),
    "strided pointwise": replace(POINTWISE, stride=(1, 2)),
    "depthwise": replace(DEPTHWISE, stride=(2, 1), dilation=(1, 3)),
    "long depthwise": replace(DEPTHWISE, images=20),
    "1-D": Convolution(2, 3, 5, 1, (17,), (4,), (2,), (3,), (2,)),
    "3-D": Convolution(2, 2, 4, 2, (5, 6, 4), (2, 3, 1), (1, 2, 1), (1, 0, 2), (2, 1, 1)),
}


@pytest.fixture(params=["built-in", pytest.param("cudnn", marks=pytest.mark.cudnn)])
def path(request, monkeypatch, capfd):
    monkeypatch.setenv(SWITCH, str(int(request.param == "cudnn")))
    yield request.param
    assert warnings_in(capfd, "built-in kernels") == []


def check(shape, random, gain=True, bias=True, slope=0.25, accumulate=False, tolerance=2e-5):
    """All three passes. Returns their results."""
    x, dx = random.standard_normal((2, shape.images, shape.in_channels, *shape.in_size))
    dy, y = random.standard_normal((2, shape.images, shape.out_channels, *shape.out_size))
    weights, dw = random.standard_normal((2, shape.out_channels, shape.group_inputs, *shape.kernel))
    gains, biases = random.standard_normal((2, shape.out_channels, *[1] * len(shape.kernel)))
    outs = [tensor(values) for values in (y, dx, dw)]

    def record(ops):
        a, b, c, d, e = (tensor(values).read() for values in (x, weights, dy, biases, gains))
        epilogue = Epilogue(d if bias else None, e if gain else None, slope)
        # `modify` leaves the noise in place, which a pass must not add to unless it is told to.
        ops.convolve(shape, a, b, epilogue, out=outs[0].modify())
        ops.convolve_input_grad(shape, c, b, out=outs[1].modify())
        ops.convolve_weight_grad(shape, a, c, out=outs[2].modify(), accumulate=accumulate)

    run(record)
    options = shape.stride, shape.pad, shape.dilation, shape.groups
    y, dx, gradient = reference.convolution(x, weights, dy, *options)
    y = y * (gains if gain else 1) + (biases if bias else 0)
    y = y if slope is None else np.where(y < 0, slope * y, y)
    for out, expected in zip(outs, (y, dx, gradient + accumulate * dw), strict=True):
        assert_close(out.host(), expected, tolerance)
    return [out.host().copy() for out in outs]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_every_kind_of_shape(path, name, accumulate, random):
    check(SHAPES[name], random, accumulate=accumulate)


@pytest.mark.parametrize("name", SHAPES)
def test_every_kind_of_shape_in_tf32(path, name, random):
    caffe.set_precision("tf32")
    check(SHAPES[name], random, accumulate=True, tolerance=3e-3)


@pytest.mark.parametrize("shape", [PLAIN, POINTWISE, DEPTHWISE], ids=["plain", "1x1", "depthwise"])
@pytest.mark.parametrize(
    "epilogue",
    [(False, False, None), (True, False, None), (False, True, None), (False, False, 0.0)],
)
def test_each_part_of_an_epilogue_alone(path, shape, epilogue, random):
    check(shape, random, *epilogue)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes(path, seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([1, 2, 2, 3]), int(random.choice([1, 2, 5]))
    kernel, stride, dilation = (random.integers(1, top, rank) for top in (5, 4, 3))
    pad = random.integers(0, 3, rank)
    size = np.maximum(1, dilation * (kernel - 1) + 1 - 2 * pad) + random.integers(0, 7, rank)
    counts = int(random.integers(1, 5)), *(groups * random.choice([1, 1, 2, 7], 2)).tolist(), groups
    axes = (tuple(axis.tolist()) for axis in (size, kernel, stride, pad, dilation))
    check(Convolution(*counts, *axes), random, accumulate=bool(seed % 2))


@pytest.mark.parametrize("accumulate", [False, True])
def test_no_images_give_a_gradient_of_zero(path, accumulate, random):
    check(replace(PLAIN, images=0), random, accumulate=accumulate)


def test_only_the_first_piece_overwrites_a_weight_gradient(monkeypatch, random):
    monkeypatch.setenv(SWITCH, "0")
    monkeypatch.setattr(convolution, "WORKSPACE_FLOATS", 1)
    check(PLAIN, random)


def test_a_second_run_gives_the_same_bits(path):
    first, second = (check(PLAIN, np.random.default_rng(0)) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_array_equal(*pair)


def test_a_change_of_precision_reaches_a_net_that_has_run(path, random):
    options = "convolution_param { num_output: 64 kernel_size: 3 pad: 1 }"
    net = make_net(inputs(x=[8, 64, 8, 8]) + layer("Convolution", options=options))
    x, weights = net.blobs["x"].data, net.params["convolution"][0].data
    x[...], weights[...] = random.standard_normal(x.shape), random.standard_normal(weights.shape)
    exact, errors = reference.convolution(x, weights, x, (1, 1), (1, 1), (1, 1), 1)[0], []
    for precision in ("float32", "tf32", "float32"):
        caffe.set_precision(precision)
        errors += [np.abs(net.forward()["y"] - exact).max() / np.abs(exact).max() for _ in range(3)]
    assert max(errors[:3] + errors[6:]) < 1e-4
    assert max(errors[3:6]) < 1e-2
    if gpusim.active():  # A real library may use TF32, and need not.
        assert min(errors[3:6]) > 1e-4


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("name", "kernels", "products"), [("plain", 6, 3), ("pointwise", 3, 3), ("depthwise", 3, 0)]
)
def test_what_the_built_in_passes_launch(name, kernels, products, monkeypatch, random):
    monkeypatch.setenv(SWITCH, "0")
    cost = cost_of(check, SHAPES[name], random)
    assert (cost.launches, cost.blas_calls, cost.cudnn_calls) == (kernels, products, 0)
