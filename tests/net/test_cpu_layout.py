"""On the CPU, blobs lie channels last between layers. No script may be able to tell."""

import os
import threading

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.backends.cpu import CPU
from caffe_facade.engine import plan
from tests import reference
from tests.engine.support import kinds, ops_of, peak_bytes, recordings_in
from tests.gpu.nets import classifier, conv, normalized, pool, random_layers, solver_for
from tests.support import assert_close, inputs, layer, make_net, weights_of

SAME = [1, 1], [1, 1], [1, 1], 1


def two_convolutions(shape=(2, 3, 6, 7)):
    return make_net(
        "force_backward: true " + inputs(x=shape) + conv("x", "a", 5, 3) + conv("a", "y", 4, 3)
    )


def expected_a(net):
    x, (weights, bias) = net.blobs["x"].data, next(iter(net.params.values()))
    like = np.zeros((len(x), 5, *x.shape[2:]))
    return reference.convolution(x, weights.data, like, *SAME)[0] + bias.data[:, None, None]


def test_only_the_input_and_the_output_are_converted_until_a_script_reads_a_blob(random):
    net = two_convolutions()
    net.blobs["x"].data[...] = random.standard_normal((2, 3, 6, 7))
    assert kinds(ops_of(net.forward)) == ["convert", "convolve", "convolve", "convert"]
    assert_close(net.blobs["a"].data, expected_a(net))
    assert [recordings_in(net.forward), recordings_in(net.forward)] == [1, 0]
    assert_close(net.blobs["a"].data, expected_a(net))


def test_a_view_that_is_kept_follows_later_passes(random):
    net = two_convolutions()
    net.forward()
    view = net.blobs["a"].data
    net.forward(x=random.standard_normal((2, 3, 6, 7)))
    assert_close(view, expected_a(net))


def test_an_edit_between_two_passes_reaches_the_second(random):
    net = two_convolutions()
    net.forward(x=random.standard_normal((2, 3, 6, 7)))
    net.blobs["a"].data[:, 2] = 7
    a, dy, (_, last) = expected_a(net), random.standard_normal((2, 4, 6, 7)), net.params.values()
    a[:, 2] = 7
    net.backward(y=dy)
    _, da, d_weights = reference.convolution(a, last[0].data, dy, *SAME)
    assert_close(last[0].diff, d_weights)
    assert_close(net.blobs["a"].diff, da)


@pytest.mark.parametrize("last", [(2, 3, 6, 7), (1, 3, 4, 5), (1, 3, 7, 6)])
def test_a_blob_reads_right_after_any_sequence_of_shapes(random, last):
    net = two_convolutions()
    for shape in (2, 3, 6, 7), (1, 3, 4, 5), (2, 3, 7, 6), (1, 3, 4, 5), last:
        net.blobs["x"].reshape(*shape)
        ops = ops_of(lambda shape=shape: net.forward(x=random.standard_normal(shape)))
        assert kinds(ops).count("convert") == 2
    assert_close(net.blobs["a"].data, expected_a(net))


def test_a_smaller_batch_leaves_the_other_images_of_a_blob_as_they_were(random):
    net = two_convolutions((4, 3, 6, 7))
    net.forward(x=random.standard_normal((4, 3, 6, 7)))
    for images in 1, 2:
        net.blobs["x"].reshape(images, 3, 6, 7)
        net.forward(x=random.standard_normal((images, 3, 6, 7)))
    net.blobs["x"].reshape(4, 3, 6, 7)
    net.reshape()
    assert_close(net.blobs["a"].data, expected_a(net))


def test_an_empty_batch_goes_through_fused_layers(device):
    layers = normalized("x", "a", 5) + layer("ReLU", "a", "a") + layer("TanH", "a", "b")
    net = make_net(
        "force_backward: true " + inputs(x=(0, 3, 4, 4)) + layers + layer("Concat", "a b")
    )
    assert net.forward()["y"].shape == (0, 10, 4, 4)
    assert net.backward()["x"].shape == (0, 3, 4, 4)
    assert not net.params["a"][0].diff.any()


def test_the_weight_gradient_of_a_long_signal_does_not_unfold_it():
    options = "convolution_param { num_output: 32 kernel_size: 31 }"
    net = make_net(
        "force_backward: true " + inputs(x=(1, 80, 8000)) + layer("Convolution", options=options)
    )
    net.forward()
    assert peak_bytes(net.backward) < 80 * 8000 * 4 * 31 / 2


def test_a_blob_that_is_reshaped_after_a_pass_keeps_its_values_in_caffes_order(random):
    net = two_convolutions()
    net.forward(x=random.standard_normal((2, 3, 6, 7)))
    net.blobs["a"].reshape(9, 4)
    assert_close(net.blobs["a"].data, expected_a(net).ravel()[:36].reshape(9, 4))


def test_reading_blobs_from_another_thread_does_not_disturb_training():
    layers = "".join(conv(f"b{n - 1}" if n else "data", f"b{n}", 16, 3) for n in range(6))
    layers += pool("b5", "mean", "pool: AVE global_pooling: true") + classifier("mean")
    quiet, watched = (solver_for(layers, (4, 3, 40, 40)) for _ in range(2))
    quiet.param.base_lr = watched.param.base_lr = 1e-3
    quiet.step(40)
    watched.step(1)
    trainer = threading.Thread(target=watched.step, args=[39])
    trainer.start()
    for blob in watched.net.blobs.values():
        assert blob.data.shape == blob.diff.shape
    trainer.join()
    for ours, expected in zip(weights_of(watched.net), weights_of(quiet.net), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize(
    ("after", "keep", "is_joined"),
    [
        (conv("b", "y", 7), [], True),
        (conv("b", "y", 7), ["b"], False),
        (conv("b", "y", 7, 3), [], False),
        (conv("b", "y", 7, 1, "stride: 2"), [], True),  # The depthwise one takes the stride.
        (conv("b", "y", 7, 1, "stride: 2"), ["b"], False),
        (conv("b", "c", 6) + layer("Eltwise", "b c"), [], False),
        (conv("b", "c", 6) + layer("Eltwise", "a c"), [], True),
    ],
    ids=["plain", "kept", "wide", "strided", "strided-and-kept", "read-twice", "residual"],
)
def test_a_depthwise_convolution_joins_only_a_1x1_that_alone_needs_it(
    random, after, keep, is_joined
):
    text = inputs(x=(2, 3, 9, 8)) + conv("x", "a", 6) + conv("a", "b", 6, 3, "group: 6") + after
    net, twin = make_net(text, caffe.TEST).reuse_memory(keep), make_net(text, caffe.TEST)
    twin.share_with(net)
    x = random.standard_normal((2, 3, 9, 8))
    assert ("convolve_separable" in kinds(ops_of(net.forward))) == is_joined
    assert_close(net.forward(x=x)["y"], twin.forward(x=x)["y"])


def step_of(solver):
    before = np.concatenate(weights_of(solver.net), axis=None)
    solver.step(2)
    return np.concatenate(weights_of(solver.net), axis=None) - before


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETS", "6"))))
def test_a_random_net_gets_the_gradients_and_blobs_that_its_ops_give_as_recorded(seed, monkeypatch):
    random = np.random.default_rng(seed)
    layers, shape = random_layers(random), (int(random.choice([1, 3, 4])), 3, 5, 6)
    reusing = step_of(solver_for(layers, shape).reuse_memory())
    keeping = step_of(solver := solver_for(layers, shape))
    as_recorded = CPU.preferences()._replace(channels_last=None)
    monkeypatch.setattr(type(CPU), "preferences", lambda self: as_recorded)
    for rewrite in "fuse", "absorb_maps", "join_separable":
        monkeypatch.setattr(plan, rewrite, lambda ops, temporaries: ops)
    expected = step_of(plain := solver_for(layers, shape))
    assert_close(reusing, expected, 1e-3)
    assert_close(keeping, expected, 1e-3)
    for name, blob in plain.net.blobs.items():
        assert_close(solver.net.blobs[name].data, blob.data, 1e-3)
        # Some gradients are zero but for rounding, as that of a constant before a BatchNorm is.
        slack = 1e-6 + 1e-3 * abs(blob.diff).max()
        np.testing.assert_allclose(solver.net.blobs[name].diff, blob.diff, rtol=0, atol=slack)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_number_of_threads_changes_no_bit_of_any_method(monkeypatch, threads):
    layers = (
        conv("data", "a", 40, 3, "stride: 2")
        + normalized("a", "b", 72)
        + conv("b", "c", 72, 3, "group: 72")
        + conv("c", "d", 64, 1)
        + layer("LRN", "d", "e")
        + pool("e", "f", "pool: MAX kernel_size: 3 stride: 2")
        + conv("f", "g", 200, 3)
        + conv("g", "h", 64, 3, "stride: 2")
        + classifier("h")
    )
    steps = []
    for count in 1, threads:
        monkeypatch.setenv("CAFFE_FACADE_THREADS", str(count))
        caffe.set_random_seed(0)
        steps.append(step_of(solver_for(layers, (4, 3, 60, 60))))
    assert np.isfinite(steps[0]).all() and steps[0].any()
    np.testing.assert_array_equal(*steps)
