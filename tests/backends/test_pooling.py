import numpy as np
import pytest

from tests import reference
from tests.support import assert_close, inputs, layer, make_net


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("seed", range(25))
def test_random_poolings_match_the_definition(device, method, seed):
    random = np.random.default_rng(seed)
    kernel = random.integers(1, 6, 2)
    stride, pad = random.integers(1, kernel + 1), random.integers(0, kernel) * (seed % 2)
    size = kernel + random.integers(0, 70 if seed % 5 == 0 else 12, 2)
    shape = int(random.integers(1, 4)), int(random.integers(1, 20)), *size.tolist()
    options = " ".join(
        f"{name}_h: {pair[0]} {name}_w: {pair[1]}"
        for name, pair in [("kernel", kernel), ("stride", stride), ("pad", pad)]
    )
    tops = "y mask" if method == "MAX" else "y"
    pool = layer("Pooling", tops=tops, options=f"pooling_param {{ pool: {method} {options} }}")
    net = make_net("force_backward: true " + inputs(x=shape) + pool)
    x, y = net.blobs["x"], net.blobs["y"]
    axes = zip(size, kernel, stride, pad, strict=True)
    assert y.shape[2:] == tuple(reference.pooled_size(*axis, pad.any()) for axis in axes)

    x.data[...] = random.integers(-5, 5, shape)  # With ties, of which the first must win.
    x.diff[...], y.diff[...] = 9, random.standard_normal(y.shape)
    net.forward()
    net.backward()
    expected, places, dx = reference.pooling(x.data, y.diff, method, kernel, stride, pad)
    assert_close(y.data, expected)
    assert_close(x.diff, dx)
    if method == "MAX":
        np.testing.assert_array_equal(net.blobs["mask"].data, places)


@pytest.mark.parametrize("seed", range(12))
def test_max_pooling_over_wide_rows_with_no_backward_pass(device, seed):
    random = np.random.default_rng(seed)
    kernel, stride = int(random.integers(2, 5)), 1 + seed % 2
    pad = int(random.integers(kernel))
    x = random.standard_normal((2, *random.integers([1, 4, 20], [5, 90, 150]))).astype(np.float32)
    options = f"pooling_param {{ kernel_size: {kernel} stride: {stride} pad: {pad} }}"
    y = make_net(inputs(x=x.shape) + layer("Pooling", options=options)).forward(x=x)["y"]
    expected, _, _ = reference.pooling(x, y, "MAX", (kernel,) * 2, (stride,) * 2, (pad,) * 2)
    np.testing.assert_array_equal(y, expected)


def test_nan_and_minus_infinity_are_never_a_maximum(device):
    pool = layer("Pooling", tops="y mask", options="pooling_param { kernel_size: 2 stride: 2 }")
    x = np.full((1, 1, 2, 40), np.nan)
    x[..., 1, :4] = 3, np.nan, -np.inf, np.nan
    outputs = make_net(inputs(x=x.shape) + pool).forward(x=x)
    np.testing.assert_array_equal(outputs["y"].ravel(), [3] + [np.finfo(np.float32).min] * 19)
    np.testing.assert_array_equal(outputs["mask"].ravel(), [40] + [-1] * 19)


def test_a_window_beyond_the_image_has_no_maximum_and_no_gradient(device):
    pool = layer("Pooling", tops="y mask", options="pooling_param { kernel_size: 1 stride: 3 }")
    net = make_net("force_backward: true " + inputs(x=(1, 1, 2, 2)) + pool)
    outputs = net.forward(x=np.full((1, 1, 2, 2), 5))
    lowest = np.finfo(np.float32).min
    np.testing.assert_array_equal(outputs["y"].ravel(), [5, lowest, lowest, lowest])
    np.testing.assert_array_equal(outputs["mask"].ravel(), [0, -1, -1, -1])
    net.blobs["y"].diff[...] = 1
    np.testing.assert_array_equal(net.backward()["x"].ravel(), [1, 0, 0, 0])
