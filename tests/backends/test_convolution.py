import numpy as np
import pytest

from caffe_facade.backends.cuda import convolution as cuda_convolution
from tests import reference
from tests.support import assert_close, inputs, layer, make_net


@pytest.fixture(autouse=True)
def built_in_kernels(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_CUDNN", "0")


def check(random, shape, outputs, kernel, stride, pad, dilation, groups=1):
    options = f"num_output: {outputs} group: {groups} kernel_size: {list(kernel) or 1} "
    options += f"stride: {list(stride)} pad: {list(pad)} dilation: {list(dilation)}"
    conv = layer("Convolution", options=f"convolution_param {{ {options} }}")
    net = make_net("force_backward: true " + inputs(x=shape) + conv)
    x, y, (weights, bias) = net.blobs["x"], net.blobs["y"], net.params["convolution"]
    for array in x.data, x.diff, y.diff, weights.data, weights.diff, bias.data:
        array[...] = random.standard_normal(array.shape)
    earlier = weights.diff.copy()
    net.forward()
    net.backward()
    expected_y, dx, d_weights = reference.convolution(
        x.data, weights.data, y.diff, stride, pad, dilation, groups
    )
    assert_close(y.data, expected_y + bias.data.reshape(-1, *[1] * len(kernel)))
    assert_close(x.diff, dx)
    assert_close(weights.diff, earlier + d_weights)
    assert_close(bias.diff, y.diff.sum((0, *range(2, len(shape))), dtype=np.float64))


@pytest.mark.parametrize("seed", range(60))
def test_random_convolutions_match_the_definition(device, seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([0, 1, 2, 2, 2, 2, 3]), int(random.choice([1, 1, 2, 3]))
    kernel, stride, dilation = (random.integers(1, top, rank) for top in (6, 4, 3))
    pad = random.integers(0, 4, rank)
    least = np.maximum(1, dilation * (kernel - 1) + 1 - 2 * pad)
    size = least + random.integers(0, 6 if rank == 3 else 22, rank)
    channels, outputs = (groups * int(random.choice([1, 2, 3, 8, 17, 33, 70])) for _ in range(2))
    shape = int(random.integers(1, 5)), channels, *size.tolist()
    check(random, shape, outputs, *(a.tolist() for a in (kernel, stride, pad, dilation)), groups)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "pad"),
    [
        ((1, 3, 150, 131), 20, 7, 2, 3),
        ((2, 200, 9, 9), 130, 3, 1, 1),
        ((70, 2, 12, 12), 5, 5, 1, 0),
        ((2, 40, 61, 60), 16, 1, 3, 0),
    ],
    ids=["many-bands", "many-panels", "many-images", "stride-skips-rows"],
)
def test_convolutions_that_are_cut_into_pieces(device, random, shape, outputs, kernel, stride, pad):
    check(random, shape, outputs, [kernel] * 2, [stride] * 2, [pad] * 2, [1, 1])


@pytest.mark.parametrize(("multiplier", "stride"), [(1, 1), (1, 2), (2, 1)])
def test_depthwise_convolutions(device, random, multiplier, stride):
    check(random, (2, 19, 28, 27), 19 * multiplier, [3, 3], [stride] * 2, [1, 1], [1, 1], 19)


@pytest.mark.parametrize("seed", range(16))
def test_random_deconvolutions_are_transposed_convolutions(device, seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([1, 2, 2, 3]), int(random.choice([1, 2, 3]))
    kernel, stride, dilation, size = (random.integers(1, top, rank) for top in (6, 5, 3, 7))
    pad = random.integers(0, (stride * (size - 1) + dilation * (kernel - 1)) // 2 + 1)
    channels, outputs = (groups * int(random.choice([1, 3, 17])) for _ in range(2))
    options = f"num_output: {outputs} group: {groups} kernel_size: {kernel.tolist()} "
    options += f"stride: {stride.tolist()} pad: {pad.tolist()} dilation: {dilation.tolist()}"
    deconv = layer("Deconvolution", options=f"convolution_param {{ {options} }}")
    net = make_net("force_backward: true " + inputs(x=(2, channels, *size.tolist())) + deconv)
    x, y, (weights, bias) = net.blobs["x"], net.blobs["y"], net.params["deconvolution"]
    assert y.shape[2:] == tuple(stride * (size - 1) + dilation * (kernel - 1) + 1 - 2 * pad)
    for array in x.data, x.diff, y.diff, weights.data, bias.data:
        array[...] = random.standard_normal(array.shape)
    net.forward()
    net.backward()
    dx, expected_y, d_weights = reference.convolution(
        y.diff, weights.data, x.data, stride, pad, dilation, groups
    )
    assert_close(y.data, expected_y + bias.data.reshape(-1, *[1] * rank))
    assert_close(x.diff, dx)
    assert_close(weights.diff, d_weights)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_a_small_gpu_workspace_cuts_through_images(device, random, monkeypatch):
    monkeypatch.setattr(cuda_convolution, "WORKSPACE_FLOATS", 1)
    check(random, (3, 4, 11, 13), 6, [3, 3], [1, 1], [1, 1], [1, 1], groups=2)
