"""A layer in place does not spoil the gradient of the layer whose top it overwrites."""

import itertools

import numpy as np
import pytest

import caffe_facade as caffe
from tests.engine.support import kinds, ops_of
from tests.support import assert_close, inputs, layer, make_net, write

SHAPE = 3, 4, 3, 3
FILLER = 'type: "uniform" min: -1.5 max: 1.5'
OPTIONS = {
    "BatchNorm": "",
    "Bias": f"bias_param {{ filler {{ {FILLER} }} }}",
    "Convolution": "convolution_param { num_output: 4 kernel_size: 1 "
    f"weight_filler {{ {FILLER} }} }}",
    "Dropout": "",
    "ELU": "",
    "Exp": "",
    "LRN": "lrn_param { local_size: 3 }",
    "MVN": "",
    "Power": "power_param { scale: -2 shift: 0.3 }",
    "PReLU": "",
    "Python": f'python_param {{ module: "{__name__}" layer: "Exponential" }}',
    "ReLU": "",
    "ReLU6": "",
    "Scale": f"scale_param {{ bias_term: true filler {{ {FILLER} }} }}",
    "Sigmoid": "",
    "Softmax": "",
    "Swish": "",
    "TanH": "",
}
WRITERS = "BatchNorm", "Dropout", "Power", "Python", "Scale"


class Exponential(caffe.Layer):
    """Its gradient comes from its top, through a view that it has kept."""

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.y = top[0].data
        self.y[...] = np.exp(bottom[0].data / 4)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * self.y / 4


def chain(*links):
    """Each link is a type, a bottom and a top."""
    layers = (
        layer(kind, bottom, top, OPTIONS.get(kind, ""), name=f"layer{number}")
        for number, (kind, bottom, top) in enumerate(links)
    )
    return "".join(layers)


def results(layers, shape=SHAPE, watched=False):
    """The output, and then the gradients of the input and of the parameters."""
    caffe.set_random_seed(1)
    net = make_net(f"force_backward: true {inputs(x=SHAPE)}{layers}")
    if watched:
        net.after_forward(lambda index: None)
        net.after_backward(lambda index: None)
    random, (name,) = np.random.default_rng(0), net.outputs
    net.blobs["x"].reshape(*shape)
    y = net.forward(x=random.standard_normal(shape))[name]
    dx = net.backward(**{name: random.standard_normal(y.shape)})["x"]
    return [y, dx, *(blob.diff for blobs in net.params.values() for blob in blobs)]


def assert_alike(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("reader", "writer"), list(itertools.product(OPTIONS, WRITERS)))
def test_a_pair_in_place_gives_the_gradient_of_one_with_separate_tops(reader, writer):
    separate = chain(("Bias", "x", "a"), (reader, "a", "b"), (writer, "b", "c"))
    both = chain(("Bias", "x", "a"), (reader, "a", "a"), (writer, "a", "a"))
    second = chain(("Bias", "x", "a"), (reader, "a", "b"), (writer, "b", "b"))
    expected = results(separate)
    assert_alike(results(both), expected)
    assert_alike(results(second), expected)


@pytest.mark.parametrize("watched", [False, True])
def test_the_gradient_is_the_formulas_through_another_name_and_at_a_new_shape(device, watched):
    links = ("TanH", "x", "a"), ("Flatten", "a", "b"), ("Exp", "b", "b"), ("Power", "b", "b")
    y, dx = results(chain(*links), (5, 4, 3, 3), watched)
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, 5, 36))
    assert_close(y, 0.3 - 2 * np.exp(np.tanh(x)))
    assert_close(dx.reshape(5, 36), -2 * dy * np.exp(np.tanh(x)) * (1 - np.tanh(x) ** 2))


@pytest.mark.parametrize("reuses", [False, True])
def test_a_solver_follows_the_true_gradient_once_a_frozen_layer_learns(device, reuses):
    write(
        inputs(x=(6,))
        + layer("Bias", "x", "a", "param { lr_mult: 0 } bias_param { axis: 0 }")
        + layer("Sigmoid", "a", "a")
        + layer("Power", "a", "a", "power_param { scale: 3 }")
        + layer("Reduction", "a", "loss", "loss_weight: 1"),
        "net.prototxt",
    )
    solver = caffe.get_solver(write('net: "net.prototxt" base_lr: 1 lr_policy: "fixed"'))
    if reuses:
        solver.reuse_memory()
    solver.net.blobs["x"].data[...] = x = np.linspace(-2, 2, 6)
    solver.step(1)
    solver.set_lr_mult("bias", 1)
    solver.step(1)
    y = 1 / (1 + np.exp(-x))
    assert_close(solver.net.params["bias"][0].data, -3 * y * (1 - y))


def test_a_python_layer_keeps_its_copy_when_the_solver_reuses_memory(device):
    net = inputs(x=(6,)) + layer("Bias", "x", "a", "bias_param { axis: 0 }")
    net += chain(("Python", "a", "a"), ("Power", "a", "a"))
    net += layer("Reduction", "a", "loss", "loss_weight: 1")
    solver = caffe.get_solver(write(f'net: "{write(net)}" base_lr: 1 lr_policy: "fixed"'))
    solver.reuse_memory().net.blobs["x"].data[...] = x = np.linspace(-2, 2, 6)
    solver.step(1)
    assert_close(solver.net.params["bias"][0].data, np.exp(x / 4) / 2)


@pytest.mark.parametrize("is_before_branches", [True, False])
def test_dropout_in_one_branch_leaves_the_gradient_of_another(device, is_before_branches):
    top = "x" if is_before_branches else "a"
    text = "force_backward: true " + inputs(x=(1, 50)) + layer("ReLU", "x", top)
    text += layer("Reduction", top, "loss", "loss_weight: 1")
    net = make_net(text + chain(("Flatten", "x", "b"), ("Dropout", "b", "b")))
    net.forward(x=np.ones((1, 50)))
    assert net.backward(loss=np.ones(()), b=np.zeros((1, 50)))["x"].tolist() == [[1] * 50]


@pytest.mark.parametrize(
    ("kind", "options", "slope"),
    [
        ("ReLU", "relu_param { negative_slope: -2 }", -2),
        ("ELU", "elu_param { alpha: -2 }", -2 / np.e),
    ],
)
def test_an_activation_in_place_may_turn_negative_values_positive(device, kind, options, slope):
    net = make_net("force_backward: true " + inputs(x=(2,)) + layer(kind, "x", "x", options))
    net.forward(x=[-1, 1])
    assert_close(net.backward(x=[1, 1])["x"], [slope, 1])


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (["ReLU", "Dropout"], ["uniform", "convolve_and_map"]),
        (["Bias", "Sigmoid"], ["map", "convolve_and_map"]),
    ],
)
def test_nothing_is_copied_where_no_gradient_is_spoiled(types, expected):
    layers = chain(("Convolution", "x", "a"), *((kind, "a", "a") for kind in types))
    net = make_net(f"force_backward: true {inputs(x=SHAPE)}{layers}")
    ops = [op for op in ops_of(net.forward) if op.kind != "convert"]
    assert kinds(ops) == expected
    assert len(ops[-1].keywords["out"]) == 1
