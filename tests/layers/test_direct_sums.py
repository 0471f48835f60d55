"""`engine: CAFFE`, and its setting for a process: bits that depend on neither place nor batch."""

import numpy as np
import pytest

import caffe_facade as caffe
from tests.support import ROOT, assert_close, inputs, layer, make_net

WINDOWS = [
    "kernel_size: 3",
    "kernel_size: 5 group: 2",
    "kernel_size: 1",
    "kernel_size: 3 group: 32",
    "kernel_size: 4 stride: 2",
    "kernel_size: 3 dilation: 2",
]


def net_of(kind, window, engine="engine: CAFFE"):
    caffe.set_random_seed(1)
    options = f'num_output: 32 {window} {engine} weight_filler {{ type: "xavier" }}'
    subject = layer(kind, options=f"convolution_param {{ {options} }}")
    return make_net(f"force_backward: true {inputs(x=(1, 32, 14, 14))}{subject}")


def first_item(net, x):
    """Its output, and its gradient for a diff that equals the output."""
    net.blobs[net.inputs[0]].reshape(*x.shape)
    (y,) = net.forward(**{net.inputs[0]: x}).values()
    (dx,) = net.backward(**{net.outputs[0]: y}).values()
    return y[0].copy(), dx[0].copy()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
def test_an_image_has_the_same_bits_in_any_batch(device, random, kind, window):
    net = net_of(kind, window)
    x = random.standard_normal((40 if device == "cpu" else 2, 32, 14, 14))
    alone, among_others = first_item(net, x[:1]), first_item(net, x)
    np.testing.assert_equal(alone, among_others)
    assert_close(alone[0], first_item(net_of(kind, window, ""), x[:1])[0])


@pytest.mark.parametrize("window", WINDOWS)
def test_equal_windows_give_equal_outputs(random, window):
    flat = np.broadcast_to(random.standard_normal((16, 32, 1, 1)), (16, 32, 14, 14))
    y, _ = first_item(net_of("Convolution", window), flat)
    assert (y == y[:, :1, :1]).all()


@pytest.mark.parametrize(("model", "batch"), [("cifar10_quick", 40), ("alexnet", 3), ("nin", 3)])
def test_the_setting_makes_a_whole_net_independent_of_its_batch(monkeypatch, random, model, batch):
    monkeypatch.setenv("CAFFE_FACADE_DIRECT_SUMS", "1")
    net = caffe.Net(ROOT / "models" / model / "deploy.prototxt", caffe.TEST)
    for blobs in net.params.values():
        blobs[0].data[...] = random.standard_normal(blobs[0].shape, np.float32) / 30
    x, results = random.standard_normal((batch, *net.blobs["data"].shape[1:])), []
    for items in x, x[:1]:
        net.blobs["data"].reshape(*items.shape)
        net.forward(data=items)
        results.append({name: blob.data[0].copy() for name, blob in net.blobs.items()})
    assert [name for name in net.blobs if (results[0][name] != results[1][name]).any()] == []
