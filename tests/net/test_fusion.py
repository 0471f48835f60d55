"""Fused layers against the same layers run one at a time, and against float64."""

import numpy as np
import pytest

import caffe_facade as caffe
from tests import reference
from tests.engine.support import ops_of
from tests.support import assert_close, inputs, layer, make_net

FROZEN = "param { lr_mult: 0 } param { lr_mult: 0 }"
SLOPE = 0.25


def convolution(top="y", outputs=5, options=""):
    shape = f"num_output: {outputs} kernel_size: 3 pad: 1"
    return layer("Convolution", "x", top, f"convolution_param {{ {shape} {options} }}", f"to_{top}")


def norm(bottom="y", stored=False):
    return layer("BatchNorm", bottom, "y", f"batch_norm_param {{ use_global_stats: {stored} }}")


def scale(options=""):
    return layer("Scale", "y", "y", f"scale_param {{ bias_term: true }} {options}")


RELU = layer("ReLU", "y", "y", f"relu_param {{ negative_slope: {SLOPE} }}")
INNER = layer("InnerProduct", "x", "y", "inner_product_param { num_output: 6 }")
RESIDUAL = convolution("a") + convolution("b") + layer("Eltwise", "a b", "y") + RELU
CHAINS = {
    "convolution": convolution() + RELU,
    "batch": convolution() + norm() + scale() + RELU,
    "batch-apart": convolution("c") + norm("c") + scale() + RELU,
    "batch-frozen": convolution() + norm() + scale(FROZEN),
    "batch-alone": convolution(options="bias_term: false") + norm() + RELU,
    "batch-of-vectors": INNER + norm() + scale() + RELU,
    "stored": convolution() + norm(stored=True) + scale() + RELU,
    "stored-frozen": convolution() + norm(stored=True) + scale(FROZEN) + RELU,
    "residual": RESIDUAL + layer("TanH", "y", "t") + layer("Eltwise", "t y", "z", name="last"),
}


def filled_net(chain, shape, seed, phase=caffe.TRAIN):
    output = "z" if 'top: "z"' in chain else "y"
    loss = layer("EuclideanLoss", f"{output} goal", "loss") if phase == caffe.TRAIN else ""
    shapes = {"x": shape, "goal": (shape[0], 6) if INNER in chain else (shape[0], 5, *shape[2:])}
    net, random = make_net(inputs(**shapes) + chain + loss, phase), np.random.default_rng(seed)
    for name, blobs in net.params.items():
        for blob in blobs:
            blob.data[...] = random.uniform(0.5 if name == "batchnorm" else -1, 1, blob.shape)
    for name in net.inputs:
        net.blobs[name].data[...] = random.standard_normal(shapes[name])
    return net


def layer_by_layer(net):
    net.before_forward(lambda index: None)
    net.before_backward(lambda index: None)
    return net


def assert_alike(net, twin):
    def blobs_of(net):
        return [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]

    # One scale for all, as the gradient of a bias before BatchNorm is nothing but rounding.
    size = max(abs(blob.diff).max() for blob in blobs_of(twin))
    for ours, theirs in zip(blobs_of(net), blobs_of(twin), strict=True):
        assert_close(ours.data, theirs.data, 1e-4)
        np.testing.assert_allclose(ours.diff, theirs.diff, atol=1e-4 * size, equal_nan=False)


@pytest.mark.parametrize("name", CHAINS)
def test_any_cuts_and_edits_leave_what_single_layers_do(device, name):
    random = np.random.default_rng(list(CHAINS).index(name))
    shape = random.integers([3, 2, 3, 3], [6, 5, 9, 9]).tolist()
    net, twin = filled_net(CHAINS[name], shape, 1), filled_net(CHAINS[name], shape, 1)
    names = list(net.layer_dict)
    layer_by_layer(twin)
    for turn in range(30):
        is_whole = turn < 2 or random.random() < 0.4
        first, last = (0, -1) if is_whole else sorted(random.integers(len(names), size=2))
        edited = random.choice([blob for blob in net.blobs if blob != "loss"])
        noise = random.standard_normal(net.blobs[edited].shape)
        is_forward = turn == 0 or (turn > 1 and random.random() < 0.5)
        for each in net, twin:
            each.blobs[edited].data[...] += noise
            if is_forward:
                each.forward(start=names[first], end=names[last])
            else:
                each.backward(start=names[last], end=names[first])
        assert_alike(net, twin)


def test_scale_keeps_its_own_input_when_batch_norm_runs_again_without_it(device):
    net, twin = (filled_net(CHAINS["batch"], (3, 2, 4, 4), 1) for _ in range(2))
    for each in net, layer_by_layer(twin):
        for _ in range(2):  # The second time, every plan has been recorded before.
            each.forward()
            each.blobs["x"].data[...] = each.blobs["x"].data[::-1] * 2
            each.forward(end="batchnorm")
            each.backward()
    assert_alike(net, twin)


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_norm_chain_matches_float64(device, seed):
    random = np.random.default_rng(seed)
    shape = random.integers([2, 1, 2, 2], [6, 4, 40, 40]).tolist()
    net = filled_net("force_backward: true " + CHAINS["batch"], shape, seed)
    net.params["to_y"][1].data[...] = 100 * (seed % 2)  # A mean far above the deviation.
    net.forward()
    net.backward()
    x, goal, y = (net.blobs[name].data.astype(np.float64) for name in ("x", "goal", "y"))
    weights, window = net.params["to_y"][0].data, ((1, 1), (1, 1), (1, 1), 1)
    factor, shift = (blob.data[:, None, None] for blob in net.params["scale"])
    raw, axes = reference.convolution(x, weights, goal, *window)[0], (0, 2, 3)
    gain = (raw.var(axes, keepdims=True) + 1e-5) ** -0.5
    standard = (raw - raw.mean(axes, keepdims=True)) * gain
    slopes = np.where(y > 0, 1, SLOPE)
    assert_close(y, (standard * factor + shift) * slopes, 1e-4)
    dy = (y - goal) / shape[0] * slopes
    assert_close(net.params["scale"][0].diff, (dy * standard).sum(axes), 1e-4)
    assert_close(net.params["scale"][1].diff, dy.sum(axes), 1e-4)
    overlap = (dy * standard).mean(axes, keepdims=True)
    d_raw = (dy - dy.mean(axes, keepdims=True) - standard * overlap) * gain * factor
    assert_close(net.blobs["y"].diff, d_raw, 1e-4)


def test_folded_layers_see_an_edit_to_any_parameter(device, random):
    net = filled_net(CHAINS["stored"], (2, 3, 5, 6), 1, caffe.TEST)
    views = [blob.data for blobs in net.params.values() for blob in blobs]
    weights, *columns = views
    for view in views:
        view *= random.uniform(1.1, 2, view.shape)
        y = net.forward()["y"]
        bias, means, variances, weight, factor, shift = (c[:, None, None] for c in columns)
        raw = reference.convolution(net.blobs["x"].data, weights, y, (1, 1), (1, 1), (1, 1), 1)[0]
        z = (raw + bias - means / weight) / np.sqrt(variances / weight + 1e-5) * factor + shift
        assert_close(y, np.maximum(z, SLOPE * z))


def kinds_of_ops(net):
    """Of a forward pass, without the conversions of its input and its output."""
    return [op.kind for op in ops_of(net.forward) if op.kind != "convert"]


@pytest.mark.parametrize("kind", ["Convolution", "ConvolutionDepthwise"])
def test_layers_in_place_after_a_convolution_leave_one_pass_over_its_top(kind):
    window = "convolution_param { num_output: 3 kernel_size: 3 }"
    chain = (
        norm(stored=True) + layer("Bias", "y", "y") + scale() + layer("Dropout", "y", "y") + RELU
    )
    net = make_net(inputs(x=(2, 3, 5, 5)) + layer(kind, options=window) + chain, caffe.TEST)
    assert kinds_of_ops(net) == ["map", "convolve"]  # The map works out each channel's gain.


def test_layers_with_tops_of_their_own_are_fused_once_those_need_not_be_readable(device, random):
    chain = convolution("a") + layer("Scale", "a", "b", "scale_param { filler { value: 3 } }")
    text = inputs(x=(2, 3, 5, 5)) + chain + layer("ReLU", "b", "y")
    net, twin = make_net(text, caffe.TEST).reuse_memory(), make_net(text, caffe.TEST)
    net.params["to_a"][0].data[...] = random.standard_normal((5, 3, 3, 3))
    twin.share_with(net)
    assert kinds_of_ops(net) == ["map", "convolve"]
    assert kinds_of_ops(twin) == (["convolve_and_map"] if device == "cpu" else ["convolve", "map"])
    x = random.standard_normal((2, 3, 5, 5))
    assert_close(net.forward(x=x)["y"], twin.forward(x=x)["y"])


def test_a_batch_norm_chain_writes_its_blob_and_one_copy_once_each():
    net = make_net("force_backward: true " + inputs(x=(3, 2, 7, 7)) + CHAINS["batch"])
    ops = [op for op in ops_of(net.forward) if op.kind != "convert"]
    written = [use.array for op in ops for use in op.uses if use.writes]
    assert [len(array.extent) for array in written].count(net.blobs["y"].count) == 2


def test_the_number_of_threads_does_not_change_a_bit_of_a_chain(monkeypatch):
    def results(threads):
        monkeypatch.setenv("CAFFE_FACADE_THREADS", threads)
        net = filled_net(CHAINS["batch"], (4, 2, 61, 50), 1)
        net.forward()
        net.backward()
        return [net.blobs["y"].data, net.blobs["y"].diff, *net.params_diff]

    for threads in "2", "9":
        for ours, alone in zip(results(threads), results("1"), strict=True):
            np.testing.assert_array_equal(ours, alone)
