"""Pooling and convolution over three axes."""

from itertools import product

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, apart, forward, gradients, run_both_passes
from tests.support import assert_all_close, assert_close, inputs, layer, make_net

CLIP = (2, 2, 5, 4, 6)
KERNEL, STRIDE, PAD = (3, 2, 3), (2, 1, 2), (1, 0, 1)
LISTS = f"kernel_size: {list(KERNEL)} stride: {list(STRIDE)} pad: {list(PAD)}"
SHAPES = " ".join(
    f"{stem}_shape {{ dim: {list(dims)} }}"
    for stem, dims in [("kernel", KERNEL), ("stride", STRIDE), ("pad", PAD)]
)


def pooling(options):
    return f"pooling_param {{ {options} }}"


def convolution(options):
    return f'convolution_param {{ num_output: 2 weight_filler {{ type: "xavier" }} {options} }}'


CASES = [
    Case("Pooling", [CLIP], pooling(f"pool: AVE {LISTS}"), name="clips"),
    Case("NdPooling", [Bottom(CLIP, apart)], pooling(SHAPES)),
    Case("NdConvolution", [CLIP], convolution(SHAPES)),
]


def pooled(x, method, kernel, stride, pad):
    """One window at a time. The counts round up, and an average counts the padding."""
    x = np.pad(x, [(0, 0)] * 2 + [(p, p) for p in pad], constant_values=-9 * (method == "MAX"))
    starts = [range(0, n - k + s, s) for n, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
    y = []
    for corner in product(*starts):
        window = x[..., *(slice(a, a + k) for a, k in zip(corner, kernel, strict=True))]
        y.append((np.max if method == "MAX" else np.mean)(window, axis=(2, 3, 4)))
    return np.stack(y, -1).reshape(*x.shape[:2], *map(len, starts))


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(
    ("kind", "options", "windows"),
    [
        ("Pooling", LISTS, (KERNEL, STRIDE, PAD)),
        ("NdPooling", SHAPES, (KERNEL, STRIDE, PAD)),
        ("Pooling", "kernel_size: 2 stride: 2", ((2, 2, 2), (2, 2, 2), (0, 0, 0))),
        ("Pooling", "kernel_size: [1, 2, 2]", ((1, 2, 2), (1, 1, 1), (0, 0, 0))),
        ("Pooling", "global_pooling: true", (CLIP[2:], (1, 1, 1), (0, 0, 0))),
        ("NdPooling", "global_pooling: true kernel_shape {}", (CLIP[2:], (1, 1, 1), (0, 0, 0))),
    ],
)
def test_a_clip_is_pooled_over_three_axes(device, random, method, kind, options, windows):
    x = random.standard_normal(CLIP)
    y = forward(kind, pooling(f"pool: {method} {options}"), x=x)
    assert_close(y, pooled(x, method, *windows))


def test_a_tie_for_a_clips_maximum_goes_to_the_first(device):
    x = np.ones((1, 1, 2, 2, 2))
    x.flat[:3] = 0
    (dx,) = gradients("Pooling", pooling("kernel_size: 2"), 1, x=x)
    assert dx.ravel().tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.torch
def test_c3ds_first_stage_agrees_with_pytorch_before_and_after_a_reshape(random):
    import torch
    from torch.nn import functional

    text = layer("NdConvolution", "x", "c", convolution(SHAPES), "c") + layer("ReLU", "c", "c")
    text += layer("NdPooling", "c", "y", pooling("pool: AVE kernel_shape { dim: [2, 2, 2] }"))
    net = make_net("force_backward: true " + inputs(x=CLIP) + text)
    for shape in CLIP, (3, 2, 7, 5, 6):
        net.blobs["x"].reshape(*shape)
        net.reshape()
        x = torch.tensor(random.standard_normal(shape), dtype=torch.float32, requires_grad=True)
        weights = torch.tensor(np.array(net.params["c"][0].data))
        y = functional.avg_pool3d(functional.conv3d(x, weights, None, STRIDE, PAD).relu(), 2, 1)
        y.backward(dy := torch.tensor(random.standard_normal(y.shape), dtype=torch.float32))
        values, diffs = run_both_passes(net, ["y"], [dy.numpy()], x=x.detach().numpy())
        assert_all_close(values + diffs, [y.detach().numpy(), x.grad.numpy()])


@pytest.mark.parametrize(
    ("kind", "shape", "options", "message"),
    [
        ("Pooling", CLIP[1:], "kernel_size: 2 kernel_size: 3", "2 times.* kernel_h and kernel_w"),
        ("Pooling", CLIP[1:], "kernel_size: [2, 2, 2]", "3 times.* over 2 axes"),
        ("Pooling", CLIP, "kernel_size: 2 stride: [2, 2]", "stride is given 2 times"),
        ("Pooling", CLIP, "kernel_h: 2 kernel_w: 2", "are for two axes"),
        ("Pooling", CLIP, "kernel_size: 2 pool: STOCHASTIC", "MAX or AVE"),
        ("Pooling", CLIP, "kernel_size: [7, 2, 2]", "does not fit"),
        ("Pooling", CLIP, SHAPES, "kernel_shape"),
        ("NdPooling", CLIP, "kernel_size: 2", "kernel_shape in place of kernel_size"),
        ("NdPooling", CLIP, "kernel_shape { dim: [2, 2] }", "2 dims.* 3 spatial"),
        ("NdConvolution", CLIP, "", "kernel_shape has 0 dims"),
        ("NdConvolution", CLIP, f"{SHAPES} dilation: 2", "no dilation"),
        ("NdConvolution", CLIP, "kernel_shape { dim: [1, -1, 1] }", "at least 1"),
    ],
)
def test_windows_that_do_not_suit_the_bottom_are_refused(kind, shape, options, message):
    options = (convolution if kind == "NdConvolution" else pooling)(options)
    with pytest.raises((DefinitionError, ShapeError), match=message):
        make_net(inputs(x=shape) + layer(kind, options=options), caffe.TEST)
