"""The CPU's special methods, on random shapes that each is chosen for."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cpu import convolutions
from caffe_facade.backends.cpu import ops as cpu_ops
from caffe_facade.backends.cpu.convolutions import winograd
from caffe_facade.backends.cpu.kernels.primitives import LANES
from tests import reference
from tests.backends.fences import fenced_workspaces  # noqa: F401
from tests.backends.test_convolution import check
from tests.support import assert_close, inputs, layer, make_net, write


@pytest.fixture
def methods(monkeypatch):
    """The names of those that were chosen."""
    chosen = set()

    def choose(*arguments):
        method = convolutions.choose_method(*arguments)
        chosen.add(type(method).__name__)
        return method

    monkeypatch.setattr(cpu_ops, "choose_method", choose)
    return chosen


@pytest.mark.parametrize("seed", range(24))
def test_winograd(seed, methods, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(winograd, "_MIN_GAIN", 0)  # Also where it does not pay.
    if seed % 2:  # Small shapes are then cut up as large ones are.
        monkeypatch.setattr(winograd, "_CHUNK_FLOATS", 2**14)
        monkeypatch.setattr(winograd, "_GRAD_FLOATS", 2**14)
        monkeypatch.setattr(winograd, "_MAX_PACKED_FLOATS", 0)
    kernel = np.array([(3, 3), (3, 3), (5, 5), (3, 5), (1, 3), (5, 1)][seed // 2 % 6])
    pad, groups = random.integers(0, kernel), int(random.choice([1, 1, 2]))
    size = np.maximum(1, kernel - 2 * pad) + random.integers(0, 30, 2)
    channels, outputs = (groups * int(random.choice([2, 15, 16, 33, 100])) for _ in range(2))
    shape = int(random.integers(1, 6)), channels, *size.tolist()
    check(random, shape, outputs, kernel.tolist(), [1, 1], pad.tolist(), [1, 1], groups)
    assert methods == {"Winograd"}


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel"),
    [((3, 290, 7, 7), 270, [3, 3]), ((2, 128, 17, 17), 128, [1, 7]), ((1, 64, 8, 700), 64, [3, 3])],
)
def test_winograd_where_it_pays(random, methods, shape, outputs, kernel):
    check(random, shape, outputs, kernel, [1, 1], [taps // 2 for taps in kernel], [1, 1])
    assert methods == {"Winograd"}


@pytest.mark.parametrize("seed", range(16))
def test_pointwise(seed, methods):
    random = np.random.default_rng(seed)
    rank = int(random.choice([1, 2, 2, 3]))
    stride = random.choice([1, 1, 2, 3], rank)
    size = stride * random.integers(*{1: (32, 900), 2: (6, 30), 3: (4, 7)}[rank], rank)
    channels, outputs = (int(random.choice([2, 7, 24, 65, 300, 420])) for _ in range(2))
    shape = int(random.integers(1, 6)), channels, *size.tolist()
    check(random, shape, outputs, [1] * rank, stride.tolist(), [0] * rank, [1] * rank)
    assert methods == {"Direct"}


@pytest.mark.parametrize("seed", range(24))
def test_depthwise(seed, methods):
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (random.integers(1, top, 2) for top in (6, 5, 3))
    pad, channels = random.integers(0, 6, 2), int(random.choice([2, 8, 19, 40]))
    size = np.maximum(1, dilation * (kernel - 1) + 1 - 2 * pad) + random.integers(
        0, 4 ** (seed % 4 + 1), 2
    )
    options = (values.tolist() for values in (kernel, stride, pad, dilation))
    check(
        random, (int(random.integers(1, 3)), channels, *size.tolist()), channels, *options, channels
    )
    assert methods == {"Depthwise"}


KINDS = {
    "Direct": (3, 2, 1),
    "Winograd": (3, 1, 2),
    "Direct 1x1": (1, 1, 1),
    "Depthwise": (3, 1, 128),
}


def convolution(method):
    kernel, stride, group = KINDS[method]
    options = f"num_output: 128 kernel_size: {kernel} stride: {stride} group: {group}"
    return inputs(x=(2, 128, 18, 18)) + layer(
        "Convolution",
        options=f'convolution_param {{ {options} weight_filler {{ type: "gaussian" }} '
        'bias_filler { type: "gaussian" } }',
    )


def expected_output(net, method):
    _, stride, groups = KINDS[method]
    x, y, (weights, bias) = net.blobs["x"], net.blobs["y"], net.params["convolution"]
    arrays = x.data, weights.values.peek(), y.diff  # Opening a view would have them packed again.
    sums = reference.convolution(*arrays, [stride] * 2, [0, 0], [1, 1], groups)[0]
    return sums + bias.data[:, None, None]


@pytest.mark.parametrize("method", KINDS)
def test_each_method_finishes_a_chain(random, methods, method):
    scale = layer("Scale", "y", "y", 'scale_param { filler { type: "gaussian" } }')
    relu = layer("ReLU", "y", "y", "relu_param { negative_slope: 0.25 }")
    net = make_net(convolution(method) + layer("BatchNorm", "y", "y") + scale + relu, caffe.TEST)
    for blob, value in zip(net.params["batchnorm"], (2, 9 - 1e-5, 1), strict=True):
        blob.data[...] = value
    y = net.forward(x=random.standard_normal(net.blobs["x"].shape))["y"]
    scaled = (expected_output(net, method) - 2) / 3 * net.params["scale"][0].data[:, None, None]
    assert_close(y, np.where(scaled > 0, scaled, scaled / 4))
    assert methods == {method.split()[0]}


@pytest.mark.parametrize("method", KINDS)
def test_kept_weights_follow_every_kind_of_change(random, method):
    definition = write(convolution(method) + layer("Reduction", "y", "loss", "loss_weight: 1"))
    options = f'net: "{definition}" base_lr: 0.1 lr_policy: "fixed"'
    solver, net = caffe.get_solver(write(options)), caffe.Net(definition, caffe.TEST)
    weights, held = net.params["convolution"][0], []
    for user in net, solver.net:
        user.blobs["x"].data[...] = random.standard_normal(user.blobs["x"].shape)
    net.save("first.caffemodel")
    for change in [
        lambda: None,
        lambda: weights.data.__imul__(2),
        lambda: held.append(weights.data),
        lambda: held[0].__iadd__(1),
        lambda: held.pop().__imul__(-1),
        lambda: net.copy_from("first.caffemodel"),
        lambda: weights.copy_from(random.standard_normal(weights.shape)),
        lambda: net.share_with(solver.net),
        lambda: solver.step(1),
        lambda: solver.step(1),
    ]:
        net.forward()
        change()
        net.forward()
        assert_close(net.blobs["y"].data, expected_output(net, method))


@pytest.mark.parametrize(("method", "stride"), [("Direct", 2), ("Winograd", 1)])
def test_layers_that_group_shared_weights_differently_keep_their_own(
    random, methods, monkeypatch, method, stride
):
    monkeypatch.setattr(winograd, "_MIN_GAIN", 0)
    text, sides = inputs(a=(1, 3, 9, 9), b=(1, 6, 9, 9)), {"a": 1, "b": 2}
    for name, groups in sides.items():
        options = f"num_output: {2 * LANES} kernel_size: 3 stride: {stride} group: {groups}"
        options = f'param {{ name: "shared" }} convolution_param {{ {options} }}'
        text += layer("Convolution", name, f"from_{name}", options, name)
    net = make_net(text, caffe.TEST)
    weights = random.standard_normal(net.params["a"][0].shape)
    net.params["a"][0].data[...] = weights
    for turn in range(3):  # Only the first packs, and the last has a plan for each layer.
        if turn == 2:
            net.before_forward(lambda index: None)
        images = {name: random.standard_normal(net.blobs[name].shape) for name in sides}
        outputs = net.forward(**images)
        for name, groups in sides.items():
            y, window = outputs[f"from_{name}"], ([stride] * 2, [0, 0], [1, 1], groups)
            assert_close(y, reference.convolution(images[name], weights, y, *window)[0])
    assert methods == {method.split()[0]}


@pytest.mark.parametrize("method", KINDS)
def test_a_kernel_stays_within_its_workspaces_and_reads_nothing_stale(
    random,
    methods,
    monkeypatch,
    method,
    fenced_workspaces,  # noqa: F811
):
    monkeypatch.setattr(winograd, "_MIN_GAIN", 0)
    taps, stride, _ = KINDS[method]
    groups = 9 if method == "Depthwise" else 1
    for shape in (1, 9, 1, 700), (1, 9, 700, 1), (30, 9, 5, 7):
        check(random, shape, 9, [taps] * 2, [stride] * 2, [taps // 2] * 2, [1, 1], groups)
    assert methods == {method.split()[0]}
    assert fenced_workspaces and not np.any(fenced_workspaces)
