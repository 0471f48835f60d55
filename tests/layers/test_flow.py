"""The layers of optical flow nets."""

from itertools import product

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, apart, forward, gradients, run_both_passes
from tests.support import assert_all_close, assert_close, inputs, layer, make_net, write

IMAGES, FLOWS = (2, 3, 5, 6), (2, 2, 5, 6)
PLACES = np.indices(IMAGES[2:])[::-1]


def between_pixels(random, shape):
    """Flows that a small step cannot carry into another cell, or out of the image."""
    return random.integers(-2, 2, shape) + random.uniform(0.1, 0.9, shape)


def correlation(kernel=1, most=2, pad=2, stride_1=1, stride_2=1):
    return (
        f"correlation_param {{ kernel_size: {kernel} max_displacement: {most} pad: {pad} "
        f"stride_1: {stride_1} stride_2: {stride_2} }}"
    )


def resample(height, width, options=""):
    return f"resample_param {{ height: {height} width: {width} {options} }}"


def downsample(height, width):
    return f"downsample_param {{ top_height: {height} top_width: {width} }}"


CASES = [
    Case("Correlation", [IMAGES] * 2, correlation()),
    Case("Correlation", [IMAGES] * 2, correlation(3, 3, 4, 2, 2), name="strided"),
    Case("Warp", [IMAGES, Bottom(FLOWS, between_pixels)]),
    Case("Resample", [IMAGES], resample(3, 8, "type: CUBIC")),
    Case("ChannelNorm", [IMAGES]),
    Case("NegSquare", [IMAGES]),
    Case("ExpMax", [Bottom((2, 3, 2, 2), apart)]),
    Case("Eltwise", [IMAGES], "eltwise_param { coeff: 0.5 }", name="one-bottom"),
]
FORWARD_CASES = [Case("Grid", [IMAGES]), Case("Downsample", [IMAGES], downsample(3, 2))]
WITHOUT_GRADIENT = ["Grid", "Downsample"]


@pytest.mark.parametrize("options", [(1, 2, 2, 1, 1), (3, 3, 4, 2, 2), (3, 1, 0, 1, 1)])
def test_correlation_is_the_mean_product_of_shifted_patches(device, random, options):
    kernel, most, pad, stride, step = options
    a, b = random.standard_normal((2, *IMAGES))
    first, second = (np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 2) for x in (a, b))
    rows, columns = (range(most, n - most - kernel + 1, stride) for n in first.shape[2:])
    shifts = [step * n for n in range(-(most // step), most // step + 1)]
    means = [
        np.mean(
            first[..., y : y + kernel, x : x + kernel]
            * second[..., y + v : y + v + kernel, x + u : x + u + kernel],
            axis=(1, 2, 3),
        )
        for v, u, y, x in product(shifts, shifts, rows, columns)
    ]
    expected = np.stack(means, -1).reshape(len(a), -1, len(rows), len(columns))
    assert_close(forward("Correlation", correlation(*options), a=a, b=b), expected)


def warped(images, points):
    """As a sum over all pixels of a tent around each point, which fades beyond the border."""
    distances = np.abs(points[..., None, None] - PLACES[:, None, None])
    return np.einsum("nhwyx,ncyx->nchw", np.maximum(1 - distances, 0).prod(1), images)


@pytest.mark.parametrize("draw", [between_pixels, lambda random, s: random.integers(-2, 3, s)])
def test_warp_follows_a_flow_and_gives_zero_outside_the_image(device, random, draw):
    x, flow = random.standard_normal(IMAGES), draw(random, FLOWS)
    points = flow + PLACES
    inside = ((points >= 0) & (points <= PLACES[:, -1:, -1:])).all(1, keepdims=True)
    assert_close(forward("Warp", x=x, flow=flow), warped(x, points) * inside)


def test_a_flow_that_is_not_finite_gives_zero(device):
    flow = np.resize([np.nan, np.inf, -np.inf, 1e30], FLOWS)
    assert not forward("Warp", x=np.ones(IMAGES), flow=flow).any()


def test_a_flow_of_zero_feels_the_images_slope_even_at_the_border(device):
    x = np.broadcast_to(2 * PLACES[0] + 3 * PLACES[1] + 7, IMAGES)
    _, slopes = gradients("Warp", "", 1, x=x, flow=np.zeros(FLOWS))
    assert_close(slopes, np.broadcast_to(np.reshape([6, 9], (2, 1, 1)), FLOWS))


def test_beside_a_grid_warp_takes_positions_and_fades_at_the_border(device, random, capfd):
    text = inputs(x=IMAGES, flow=FLOWS) + layer("Grid", "flow", "grid")
    text += layer("Eltwise", "flow grid", "points") + layer("Warp", "x points")
    x, flow = random.standard_normal(IMAGES), between_pixels(random, FLOWS)
    assert_close(make_net(text).forward(x=x, flow=flow)["y"], warped(x, flow + PLACES))
    assert "'liteflownet', as the net has a Grid layer" in capfd.readouterr().err


@pytest.mark.torch
def test_the_gradients_of_liteflownets_warp_are_pytorchs(random):
    import torch

    x, points = random.standard_normal(IMAGES), between_pixels(random, FLOWS) + PLACES
    text = "force_backward: true " + inputs(x=IMAGES, points=FLOWS) + layer("Warp", "x points")
    dy = random.standard_normal(IMAGES)
    _, diffs = run_both_passes(make_net(text, fork="liteflownet"), ["y"], [dy], x=x, points=points)
    x, points = (torch.tensor(array, requires_grad=True) for array in (x, points))
    grid = points.permute(0, 2, 3, 1) * 2 / torch.tensor([5, 4]) - 1
    torch.nn.functional.grid_sample(x, grid, align_corners=True).backward(torch.tensor(dy))
    assert_all_close(diffs, [x.grad.numpy(), points.grad.numpy()])


@pytest.mark.torch
@pytest.mark.parametrize(
    ("options", "size", "mode", "smooths"),
    [
        ("", (12, 18), "bilinear", True),
        ("", (4, 6), "bilinear", True),
        ("antialias: false", (4, 6), "bilinear", False),
        ("type: CUBIC", (4, 6), "bicubic", True),
        ("type: NEAREST", (16, 24), "nearest-exact", False),
    ],
)
def test_resample_by_one_factor_agrees_with_pytorch(random, options, size, mode, smooths):
    import torch

    x = random.standard_normal((2, 2, 8, 12))
    expected = torch.nn.functional.interpolate(torch.tensor(x), size, mode=mode, antialias=smooths)
    assert_close(forward("Resample", resample(*size, options), x=x), expected.numpy())


def test_resample_offsets_each_axis_by_the_others_step_as_its_fork_does(device):
    x = np.broadcast_to(np.arange(4), (1, 1, 4, 4))
    y = forward("Resample", "resample_param { antialias: false }", x=x, size=np.zeros((1, 1, 2, 4)))
    assert_close(y[0, 0], [[0.5, 1.5, 2.5, 3]] * 2)


def test_downsample_leaves_out_unknown_flows_unless_they_weigh_too_much(device, random):
    x = random.standard_normal(IMAGES)
    x[random.random(IMAGES) < 0.3] = np.nan
    down, across = (
        np.maximum(1 - np.abs(np.linspace(0, n - 1, 3)[:, None] - np.arange(n)) * 2 / (n - 1), 0)
        for n in IMAGES[2:]
    )
    sums, known, unknown = (down @ a @ across.T for a in (np.nan_to_num(x), x == x, x != x))
    expected = np.where(unknown > known / 2, np.nan, sums / known)
    is_clear = ~np.isclose(unknown, known / 2)
    assert 0 < np.isnan(expected).mean() < 1
    y = forward("Downsample", downsample(3, 3), x=x)
    np.testing.assert_allclose(y[is_clear], expected[is_clear], atol=1e-5)


def test_the_small_layers_follow_their_formulas(device, random):
    x = random.standard_normal(IMAGES)
    assert_close(forward("ChannelNorm", x=x), np.linalg.norm(x, axis=1, keepdims=True))
    assert_close(forward("NegSquare", x=x), -(x**2))
    assert_close(forward("ExpMax", x=x + 100), np.exp(x - x.max(1, keepdims=True)))
    assert_close(forward("Grid", x=x), np.broadcast_to(PLACES, FLOWS))
    for top in "y", "x":
        assert_close(forward("Eltwise", "eltwise_param { coeff: 20 }", top, x=x), 20 * x)


def test_a_flow_net_trains_alike_when_it_reuses_memory(random):
    def convolution(bottom, top, outputs):
        filler = 'weight_filler { type: "xavier" }'
        options = f"convolution_param {{ num_output: {outputs} kernel_size: 3 pad: 1 {filler} }}"
        return layer("Convolution", bottom, top, options, top)

    text = inputs(a=IMAGES, b=IMAGES, goal=FLOWS) + convolution("a", "fa", 3)
    text += convolution("b", "fb", 3) + convolution("fa", "flow", 2) + layer("Warp", "fb flow", "w")
    text += layer("Correlation", "fa w", "cost", correlation()) + convolution("cost", "out", 2)
    write(text + layer("EuclideanLoss", "out goal", "loss"), "net")
    arrays = {"a": IMAGES, "b": IMAGES, "goal": FLOWS}
    arrays = {name: random.standard_normal(shape) for name, shape in arrays.items()}
    results = []
    for reuses in False, True:
        options = 'net: "net" base_lr: 0.01 lr_policy: "fixed" iter_size: 2 random_seed: 1'
        solver = caffe.get_solver(write(options))
        before = float(solver.net.forward(**arrays)["loss"])
        if reuses:
            solver.reuse_memory()
        solver.step(5)
        assert solver.net.blobs["loss"].data < before
        results.append(solver.net.params_data)
    assert_all_close(*results)


@pytest.mark.parametrize(
    ("kind", "bottoms", "options", "message"),
    [
        ("Correlation", "x x", correlation(kernel=2), "must be odd"),
        ("Correlation", "x x", "correlation_param { kernel_size: 1 }", "max_displacement"),
        ("Correlation", "x x", correlation(stride_2=0), "at least 1"),
        ("Correlation", "x x", correlation(most=3, pad=0), "do not fit"),
        ("Correlation", "x flow", correlation(), "must be alike"),
        ("Warp", "flow x", "", r"second bottom of \(2, 2, 5, 6\)"),
        ("Resample", "x", "", "height, width is 0, 0"),
        ("Resample", "x", resample(2, 2, "type: AREA"), "NEAREST, LINEAR or CUBIC"),
        ("Downsample", "x", downsample(6, 6), "only shrink"),
        ("Eltwise", "x", "", "needs at least 2"),
    ],
)
def test_what_cannot_be_computed_is_refused(kind, bottoms, options, message):
    with pytest.raises((DefinitionError, ShapeError), match=message):
        make_net(inputs(x=IMAGES, flow=FLOWS) + layer(kind, bottoms, "y", options))
