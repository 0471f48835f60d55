import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import UsageError
from tests.engine.support import peak_bytes
from tests.support import assert_close, inputs, layer, lenet_solver, make_net

FILLED = 'weight_filler { type: "xavier" } bias_filler { value: 0.1 }'


class Doubling(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data


def random_graph(random):
    """Any blob may feed any later layer. They differ in their channels alone."""
    text, channels = inputs(x=(2, 3, 5, 5)), {"x": 3}
    for number in range(24):
        kind = random.choice(["Convolution"] * 3 + ["Concat", "Eltwise", "ReLU", "Reshape"])
        kind = "Python" if number == 12 else kind
        a, b = list(channels)[-1], random.choice(list(channels)[-5:])
        top, bottoms, options, size = f"b{number}", a, "", channels[a]
        if kind == "Convolution":
            bottoms, size = b, int(random.integers(2, 5))
            options = f"convolution_param {{ num_output: {size} kernel_size: 3 pad: 1 {FILLED} }}"
        elif kind == "Concat":
            bottoms, size = f"{a} {b}", size + channels[b]
        elif kind == "Eltwise":
            bottoms = f"{a} {b if channels[b] == size else a}"
        elif kind == "Python":
            options = f'python_param {{ module: "{__name__}" layer: "Doubling" }}'
        elif kind == "Reshape":
            options = "reshape_param { shape { dim: [0, 0, 0, 0] } }"
        text, channels[top] = text + layer(kind, bottoms, top, options, top), size
    return text


def two_nets(seed, keep=()):
    text = random_graph(np.random.default_rng(seed))
    net, twin = make_net(text, caffe.TEST).reuse_memory(keep), make_net(text, caffe.TEST)
    twin.share_with(net)
    return net, twin


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_give_the_same_outputs_as_their_inputs_change_shape(device, random, seed):
    net, twin = two_nets(seed, ["b7"])
    for shape in (2, 3, 5, 5), (3, 3, 7, 6), (1, 3, 4, 4), (3, 3, 7, 6):
        x = random.standard_normal(shape)
        for each in net, twin:
            each.blobs["x"].reshape(*shape)
        ours, expected = (each.forward(["b7"], x=x) for each in (net, twin))
        for name in expected:
            assert_close(ours[name], expected[name])


def test_a_chain_of_any_length_needs_two_buffers():
    softmax = "softmax_param { axis: 0 }"
    chain = "".join(
        layer("Softmax", f"b{n}", f"b{n + 1}", softmax, f"to{n + 1}") for n in range(30)
    )
    net = make_net(inputs(b0=(4,)) + chain).reuse_memory()
    net.forward()
    net.blobs["b0"].reshape(2**16)
    x = np.linspace(-2, 2, 2**16, dtype=np.float32)
    # Beside those two are the input, the output and the softmax's workspace.
    assert peak_bytes(lambda: net.forward(b0=x)) < 6.5 * x.nbytes
    assert_close(net.blobs["b30"].data, np.full(2**16, 2**-16))


@pytest.mark.parametrize("member", ["data", "diff", "data_view"])
def test_other_blobs_are_refused(member):
    net, _ = two_nets(0)
    with pytest.raises(UsageError, match=r"blob 'b3' cannot be used.*keep"):
        getattr(net.blobs["b3"], member)


def test_a_pass_can_start_only_from_kept_blobs():
    text = inputs(x=(2,)) + layer("AbsVal", "x", "a") + layer("ReLU", "a", "b") + layer("Exp", "b")
    net = make_net(text).reuse_memory("b")
    net.blobs["b"].data[...] = 0, 1
    assert_close(net.forward(start="exp")["y"], [1, np.e])
    with pytest.raises(UsageError, match="from layer 'relu' needs blob 'a'"):
        net.forward(start="relu")


def test_misuse_is_refused():
    solver = lenet_solver()
    with pytest.raises(UsageError, match="no blob 'conv9'"):
        solver.net.reuse_memory(["conv9"])
    solver.net.reuse_memory()
    for call in solver.net.backward, solver.forward_backward, lambda: solver.step(1):
        with pytest.raises(UsageError, match="cannot run backward"):
            call()
    with pytest.raises(UsageError, match="called already"):
        solver.net.reuse_memory()
