"""The layers of forks that are a formula: ReLU6, Axpy, Normalize, BN, SmoothL1Loss and Dropout."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, apart, both_ways, forward, normal, positive
from tests.support import assert_close, inputs, layer, make_net, write

IMAGES = 2, 3, 4, 5
PER_PIXEL = "norm_param { across_spatial: false channel_shared: false }"
# Normalize's gradient is the true one only where all channels have one scale.
EQUAL = {"draw_params": lambda random, shape: np.full(shape, 1.5)}
WEIGHTS = Bottom((3, 4), positive, differentiable=False)
RUNNING = {"fixed_params": {2, 3}, "draw_params": positive}
WIDE = Bottom(IMAGES, lambda random, shape: 4 * apart(random, shape))
CASES = [
    *both_ways("ReLU6", [WIDE]),
    Case("ReLU6", [WIDE], "relu6_param { negative_slope: 0.1 }", name="leaky"),
    Case("Axpy", [(2, 3, 1, 1), IMAGES, IMAGES]),
    *both_ways("Normalize", [IMAGES], PER_PIXEL, **EQUAL),
    Case("Normalize", [IMAGES], name="whole"),
    Case("Normalize", [(1, 6)], PER_PIXEL, name="vector", **EQUAL),
    *both_ways("BN", [IMAGES], "bn_param { bn_mode: LEARN }"),
    *both_ways("BN", [IMAGES], "bn_param { bn_mode: INFERENCE }", name="inference"),
    *both_ways("BN", [IMAGES], "bn_param { eps: 0.1 }", name="running", **RUNNING),
    Case("BN", [IMAGES], "bn_param { frozen: true }", name="frozen", **RUNNING),
    Case("SmoothL1Loss", [(3, 4), (3, 4)]),
    Case(
        "SmoothL1Loss",
        [(3, 4), (3, 4), WEIGHTS, WEIGHTS],
        "smooth_l1_loss_param { sigma: 0.8 }",
        name="weighted",
    ),
    Case("Dropout", [IMAGES], "dropout_param { scale_train: false }", name="unscaled"),
    *both_ways(
        "Dropout", [IMAGES], "dropout_param { scale_train: false }", phase=caffe.TEST, name="test"
    ),
    Case(
        "Dropout",
        [IMAGES],
        "dropout_param { sample_weights_test: true }",
        phase=caffe.TEST,
        name="sampled",
    ),
]


def run(case, random):
    """The top, the first bottom, and the parameters before and after."""
    net, values = case.build(random)
    before = [blob.data.copy() for blob in net.params["subject"]]
    return net.forward(**values)["y0"], values["x0"], before, net.params["subject"]


@pytest.mark.parametrize(("slope", "first"), [(0, 0), (0.5, -1)])
def test_relu6_stops_at_six(device, slope, first):
    y = forward("ReLU6", f"relu6_param {{ negative_slope: {slope} }}", x=[-2, 0, 3, 6, 7])
    assert y.tolist() == [first, 0, 3, 6, 6]


@pytest.mark.parametrize("gates", [(2, 3, 1, 1), (2, 3)])
def test_axpy_gates_each_channel(device, random, gates):
    a, x, z = (normal(random, shape) for shape in (gates, IMAGES, IMAGES))
    assert_close(forward("Axpy", a=a, x=x, z=z), a.reshape(2, 3, 1, 1) * x + z)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("across", [False, True])
def test_normalize_divides_by_the_norm(device, random, across, shared):
    options = f"norm_param {{ across_spatial: {across} channel_shared: {shared} eps: 0.5 }}"
    y, x, (scale,), _ = run(Case("Normalize", [IMAGES], options), random)
    assert scale.shape == (() if shared else (3,))
    squares = (x * x).sum((1, 2, 3) if across else 1, keepdims=True)
    assert_close(y, x / np.sqrt(squares + 0.5) * scale.reshape(-1, 1, 1))


def test_normalize_scales_its_gradient_last_as_ssd_does(device, random):
    net, values = Case("Normalize", [(1, 6)], PER_PIXEL).build(random)
    x, dy = values["x0"], random.standard_normal((1, 6)).astype(np.float32)
    net.forward(**values)
    norm, scales = np.linalg.norm(x), net.params["subject"][0].data
    expected = scales * (dy - x * np.vdot(x, dy) / norm**2) / norm
    assert_close(net.backward(y0=dy)["x0"], expected)


def test_normalize_starts_with_a_scale_of_one():
    assert_close(forward("Normalize", x=[[3, 4], [0, 0]]), [[0.6, 0.8], [0, 0]])


def batch_statistics(x):
    return x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)


@pytest.mark.parametrize("mode", ["LEARN", "INFERENCE"])
def test_segnets_bn_follows_its_mode_and_not_the_phase(device, random, mode):
    case = Case("BN", [IMAGES], f"bn_param {{ bn_mode: {mode} }}", phase=caffe.TEST)
    y, x, (scale, shift), _ = run(case, random)
    mean, variance = batch_statistics(x) if mode == "LEARN" else (0, 1)
    assert scale.shape == (1, 3, 1, 1)
    assert_close(y, (x - mean) / np.sqrt(variance) * scale + shift)


@pytest.mark.parametrize(
    ("phase", "frozen"), [(caffe.TRAIN, False), (caffe.TRAIN, True), (caffe.TEST, False)]
)
def test_pspnets_bn_keeps_and_uses_running_statistics(device, random, phase, frozen):
    options = f"bn_param {{ momentum: 0.75 eps: 0.25 frozen: {frozen} }}"
    case = Case("BN", [IMAGES], options, phase=phase, draw_params=positive)
    y, x, (scale, shift, *running), after = run(case, random)
    mean, variance = running if frozen or phase == caffe.TEST else batch_statistics(x)
    assert_close(y, (x - mean) / np.sqrt(variance + 0.25) * scale + shift)
    assert_close(after[2].data, 0.75 * running[0] + 0.25 * mean)
    assert_close(after[3].data, 0.75 * running[1] + 0.25 * variance)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_solver_leaves_bns_statistics_alone_and_all_of_a_frozen_one(random, frozen):
    options = f"bn_param {{ momentum: 1 frozen: {frozen} }}"
    text = (
        inputs(x=IMAGES, target=IMAGES) + layer("Bias", "x", "b") + layer("BN", "b", "y", options)
    )
    net = write(text + layer("EuclideanLoss", "y target", "loss"))
    solver = caffe.get_solver(
        write(f'net: "{net}" base_lr: 0.1 lr_policy: "fixed" weight_decay: 1')
    )
    solver.net.blobs["x"].data[...] = normal(random, IMAGES)
    for blob in solver.net.params["bn"]:
        blob.data[...] = 2
    solver.step(1)
    unchanged = [(blob.data == 2).all() for blob in solver.net.params["bn"]]
    assert unchanged == [frozen, frozen, True, True]


def test_segnets_bn_hands_the_batchs_statistics_to_further_tops(device, random):
    text, x = inputs(x=IMAGES) + layer("BN", "x", "x mean variance"), normal(random, IMAGES)
    found = make_net(text).forward(x=x)
    for name, expected in zip(("mean", "variance"), batch_statistics(x), strict=True):
        assert_close(found[name], expected.reshape(1, 3, 1, 1))
    with pytest.raises(DefinitionError, match="LEARN mode"):
        make_net(inputs(x=IMAGES) + layer("BN", "x", "y mean", "bn_param { bn_mode: INFERENCE }"))


@pytest.mark.parametrize(("options", "blobs"), [("", 2), ("param {} " * 4, 4)])
def test_a_bn_with_no_options_is_told_by_its_param_entries(options, blobs):
    assert len(make_net(inputs(x=IMAGES) + layer("BN", options=options)).params["bn"]) == blobs


@pytest.mark.parametrize("weights", [0, 1, 2])
def test_smooth_l1_is_quadratic_near_the_target(device, random, weights):
    a, b, *given = (normal(random, (4, 8)) for _ in range(2 + weights))
    inside, outside = [*given, 1, 1][:2]
    d = np.abs(inside * (a - b))
    losses = outside * np.where(d < 1 / 4, 2 * d * d, d - 1 / 8)
    arrays = dict(zip("abcd", [a, b, *given], strict=False))
    loss = forward("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", **arrays)
    assert_close(loss, losses.sum() / 4)


@pytest.mark.parametrize(
    ("option", "phase", "values"),
    [
        ("scale_train: false", caffe.TRAIN, {0, 3}),
        ("scale_train: false", caffe.TEST, {2.25}),
        ("sample_weights_test: true", caffe.TEST, {0, 4}),
    ],
)
def test_the_dropout_options_of_forks(device, option, phase, values):
    options = f"dropout_param {{ dropout_ratio: 0.25 {option} }}"
    y = forward("Dropout", options, phase=phase, x=np.full(2000, 3))
    assert set(y.tolist()) == values
    assert np.mean(y == 0) == pytest.approx(0.25 * (0 in values), abs=0.04)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (Case("Axpy", [IMAGES] * 3), ShapeError, r"\(N, C, 1, 1\)"),
        (Case("BN", [IMAGES], "bn_param { bn_mode: LEARN eps: 1 }"), DefinitionError, "of one"),
        (Case("SmoothL1Loss", [(2, 3), (2, 3), (2, 1)]), ShapeError, "number of elements"),
        (
            Case("SmoothL1Loss", [(2,), (2,)], "smooth_l1_loss_param { sigma: 0 }"),
            DefinitionError,
            "sigma",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused(random, case, error, message):
    with pytest.raises(error, match=message):
        case.build(random)
