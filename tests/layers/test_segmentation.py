"""The forks' layers for segmenters and edge detectors, other than readers and aligned crops."""

import numpy as np
import pytest
from scipy import ndimage, special

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, both_ways, forward, gradients, labels
from tests.support import assert_all_close, assert_close, inputs, layer, make_net, weights_of, write

WEIGHTS = np.array([0.5, 2, 3])
WEIGHTED = f"weight_by_label_freqs: true class_weighting: {WEIGHTS.tolist()}"
SCORES, LABELS = (2, 3, 2, 3), labels((2, 1, 2, 3), 3)
LIKE = Bottom((1, 1, 3, 4), differentiable=False)


def places(random, shape):
    return np.reshape([random.permutation(16)[:4] for _ in range(shape[0] * shape[1])], shape)


CASES = [
    *both_ways("Mish", [(2, 3)]),
    Case("AutoCrop", [(2, 2, 4, 5), LIKE]),
    Case("CropCenter", [(2, 3, 4, 5)], "crop_center_param { crop_size: [0, 1, 1, 2] }"),
    Case("Interp", [(2, 2, 2, 3), LIKE], name="two-bottoms"),
    Case(
        "Unpooling",
        [(2, 2, 2, 2), Bottom((2, 2, 2, 2), places, differentiable=False)],
        "unpooling_param { unpool_size: 4 }",
    ),
    Case(
        "SoftmaxWithLossOHEM",
        [SCORES, LABELS],
        f"loss_param {{ {WEIGHTED} ignore_label: 1 }}",
        tops=3,
        scored=1,
    ),
    Case("SigmoidCrossEntropyLoss", [(2, 6), labels((2, 6), 3)], 'fork: "rcf"', name="rcf"),
]
FORWARD_CASES = [Case("SegAccuracy", [SCORES, LABELS], "seg_accuracy_param { reset: false }")]
WITHOUT_GRADIENT = ["SegAccuracy"]


def score_and_gradient(kind, options, x, label):
    return forward(kind, options, x=x, label=label), gradients(kind, options, 1, x=x, label=label)[
        0
    ]


def test_mish_follows_its_formula_even_far_from_zero(device):
    x = np.array([-200, -20, -1, 0, 0.5, 20, 200])
    assert_close(forward("Mish", x=x), x * np.tanh(np.logaddexp(0, x)), 1e-7)
    assert_close(gradients("Mish", "", 1, x=x)[0][[0, 3, -1]], [0, 0.6, 1])


def test_crop_center_trims_both_ends_of_every_axis(device, random):
    x = random.random((2, 3, 4, 5), np.float32)
    y = forward("CropCenter", "crop_center_param { crop_size: [0, 1, 1, 2] }", x=x)
    np.testing.assert_array_equal(y, x[:, 1:-1, 1:-1, 2:-2])


def test_interp_follows_the_size_of_its_second_bottom(random):
    net = make_net(inputs(x=(2, 2, 2, 3), like=LIKE.shape) + layer("Interp", "x like"))
    x = random.random((2, 2, 2, 3))
    for height, width in (3, 4), (6, 2):
        net.blobs["like"].reshape(1, 1, height, width)
        net.blobs["x"].data[...] = x
        assert_close(net.forward()["y"], ndimage.zoom(x, (1, 1, height / 2, width / 3), order=1))


def test_the_v1_layers_of_deconvnet_put_scaled_maxima_back_in_their_places():
    net = make_net("""
        input: "x" input_dim: [1, 1, 2, 4]
        layers { name: "pool" type: POOLING bottom: "x" top: "p" top: "mask"
          pooling_param { kernel_size: 2 stride: 2 } }
        layers { name: "bn" type: BN bottom: "p" top: "p"
          bn_param { scale_filler { value: 2 } shift_filler { value: 1 } bn_mode: INFERENCE } }
        layers { name: "unpool" type: UNPOOLING bottom: "p" bottom: "mask" top: "y"
          unpooling_param { unpool: MAX kernel_size: 2 stride: 2 unpool_h: 2 unpool_w: 4 } }""")
    y = net.forward(x=np.array([[[[1, 5, 2, 0], [3, 4, 1, 7]]]]))["y"]
    assert y.tolist() == [[[[0, 11, 0, 0], [0, 0, 0, 15]]]]


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "SoftmaxWithLossOHEM"])
@pytest.mark.parametrize(
    ("options", "weights", "divisor"),
    [
        (WEIGHTED, WEIGHTS, 9),
        ("class_weighting: [5, 6, 7]", np.ones(3), 9),
        ("normalization: PRE_FIXED pre_fixed_normalizer: 128", np.ones(3), 128),
    ],
    ids=["weighted", "no flag", "pre-fixed"],
)
def test_the_third_top_has_the_losses_that_the_first_averages(
    device, random, kind, options, weights, divisor
):
    x, label = random.normal(size=SCORES), np.arange(12).reshape(LABELS.shape) % 4
    picked = np.take_along_axis(special.log_softmax(x, 1), label % 3, 1)
    losses = np.where(label == 3, 0, -picked * weights[label % 3])
    options = f"loss_param {{ ignore_label: 3 {options} }}"
    loss, probabilities, each = forward(kind, options, "loss p each", x=x, label=label)
    assert_close(each, losses)
    assert_close(loss, losses.sum() / divisor)
    assert_close(probabilities, special.softmax(x, 1))


def test_class_weights_without_their_flag_get_a_warning(capsys):
    forward("SoftmaxWithLoss", "loss_param { class_weighting: 2 }", x=[[0]], label=[0])
    assert "ignores its class_weighting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ('softmax_param { normalize_type: "L2" }', 2),
        ('softmax_param { normalize_type: "L1" }', 1),
        ('softmax_param { normalize_type: "L2" } normalize_param { normalize_type: "L1" }', 1),
    ],
)
def test_a_norm_may_take_the_place_of_the_softmax(device, random, options, order):
    x, label = random.uniform(0.5, 2, (4, 3)), np.array([0, 2, 1, 1])
    shares = x / np.linalg.norm(x, order, axis=1, keepdims=True)
    loss, gradient = score_and_gradient("SoftmaxWithLoss", options, x, label)
    assert_close(loss, -np.log(shares[range(4), label]).mean())
    assert_close(gradient, (shares - np.eye(3)[label]) / 4)


@pytest.mark.parametrize(("fork", "gain", "other"), [("hed", 1, 1), ("rcf", 1.1, 0)])
def test_the_edge_loss_balances_each_image(device, random, fork, gain, other):
    x = random.normal(size=(3, 6))
    target = np.array([[1, 0, 0, 0, 0.25, 0.25], [0] * 6, [0.5] * 6])
    weights = np.array([[3 / 4, *[gain / 4] * 3, 0, 0], [0] * 6, [0] * 6])
    loss, gradient = score_and_gradient("SigmoidCrossEntropyLoss", f'fork: "{fork}"', x, target)
    assert_close(loss, (weights * (np.logaddexp(0, x) - x * target)).sum() / 3)
    weights[target % 1 > 0] = other
    assert_close(gradient, weights * (special.expit(x) - target) / 3)


def test_the_edge_loss_says_that_it_reads_no_loss_param(capsys):
    options = 'fork: "hed" loss_param { ignore_label: 2 }'
    forward("SigmoidCrossEntropyLoss", options, x=[[0]], label=[[0]])
    assert "-fork bvlc" in capsys.readouterr().err


def test_segnets_accuracy_counts_a_label_beyond_the_classes_as_a_miss(device):
    x, label = np.eye(3)[[0, 1, 1, 2, 2]], [0, 1, 0, 3, 255]
    total, by_class = forward("Accuracy", 'fork: "segnet"', "y each", x=x, label=label)
    assert_close(total, 2 / 5)
    assert_close(by_class, [0.5, 1, 0])


def scores_for(predictions, classes=4):
    return np.eye(classes)[predictions].T.reshape(1, classes, 1, -1)


def seg_accuracy_net(options, count):
    text = inputs(x=(1, 4, 1, count), label=(1, 1, 1, count))
    return text + layer("SegAccuracy", "x label", "y", f"seg_accuracy_param {{ {options} }}")


def feed(net, predictions, label):
    for name, values in ("x", scores_for(predictions)), ("label", np.array(label, ndmin=4)):
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    return net.forward()["y"].ravel().copy()


def test_seg_accuracy_scores_an_absent_class_as_one_and_skips_ignored_labels(device):
    net = make_net(seg_accuracy_net("ignore_label: [255, 7, -1]", 8))
    for _ in range(2):
        scores = feed(net, [0, 0, 1, 1, 2, 3, 3, 3], [0, 0, 0, 1, 1, 255, 7, -1])
        assert_close(scores, [3 / 5, (2 / 3 + 1 / 2) / 2, (2 / 3 + 1 / 3 + 0 + 1) / 4])
    with pytest.raises(DataError, match="label 4 is out of range"):
        feed(net, [0] * 8, [4] * 8)


def test_seg_accuracy_accumulates_over_reshapes_and_with_reused_memory(device):
    net = make_net(seg_accuracy_net("reset: false", 3))
    net.reuse_memory()
    feed(net, [0, 0, 1], [0, 0, 0])
    assert_close(feed(net, [1, 2], [1, 1]), [3 / 5, (2 / 3 + 1 / 2) / 2, 1 / 2])


def test_a_snapshot_holds_what_seg_accuracy_has_accumulated():
    net = write(seg_accuracy_net("reset: false", 3))
    path = write(f'net: "{net}" base_lr: 0 lr_policy: "fixed" snapshot_prefix: "run"')
    solver, resumed = caffe.get_solver(path), caffe.get_solver(path)
    feed(solver.net, [0, 0, 1], [0, 0, 0])
    solver.snapshot()
    resumed.restore("run_iter_0.solverstate")
    assert_close(feed(resumed.net, [1, 2], [1, 1]), [3 / 5, (2 / 3 + 1 / 2) / 2, 1 / 2])


def test_training_is_the_same_with_reused_memory(device, random):
    padded = (
        'convolution_param { num_output: 3 kernel_size: 1 pad: 1 weight_filler { type: "msra" } }'
    )
    text = inputs(x=SCORES, label=LABELS.shape, edges=SCORES) + layer(
        "Convolution", "x", "a", padded
    )
    text += layer("Mish", "a", "a") + layer("AutoCrop", "a x", "b")
    text += layer("SegAccuracy", "b label", "scores", "seg_accuracy_param { reset: false }")
    text += layer("SoftmaxWithLossOHEM", "b label", "loss p each", f"loss_param {{ {WEIGHTED} }}")
    text += layer("SigmoidCrossEntropyLoss", "b edges", "balanced", "loss_weight: 0.1")
    path = write(
        f'net: "{write(text)}" base_lr: 0.1 lr_policy: "fixed" iter_size: 2 random_seed: 1'
    )
    x, label = random.normal(size=SCORES), random.integers(3, size=LABELS.shape)
    results = []
    for reuses in False, True:
        solver = caffe.get_solver(path)
        if reuses:
            solver.reuse_memory()
        blobs = solver.net.blobs
        blobs["x"].data[...], blobs["label"].data[...], blobs["edges"].data[...] = x, label, x > 0
        solver.step(3)
        results.append([*weights_of(solver.net), blobs["scores"].data, blobs["each"].data])
    assert_all_close(*results)


@pytest.mark.parametrize(
    ("kind", "bottoms", "options", "error", "cause"),
    [
        ("AutoCrop", "x label", "crop_param { offset: 1 }", DefinitionError, "use Crop"),
        ("CropCenter", "x", "crop_center_param { crop_size: 1 }", DefinitionError, "each axis"),
        ("CropCenter", "x", "crop_center_param { crop_size: [0, 0, 1, 0] }", ShapeError, "nothing"),
        ("Interp", "x label", "interp_param { zoom_factor: 2 }", DefinitionError, "gives the size"),
        ("Unpooling", "x x", "unpooling_param { unpool_h: 4 }", DefinitionError, "unpool_size"),
        ("Unpooling", "x x", "unpooling_param { unpool_size: 0 }", DefinitionError, "at least 1"),
        (
            "SoftmaxWithLoss",
            "x label",
            "loss_param { weight_by_label_freqs: true class_weighting: 1 }",
            ShapeError,
            "1 values, .* 3 classes",
        ),
        (
            "SoftmaxWithLoss",
            "x label",
            'softmax_param { normalize_type: "L3" }',
            DefinitionError,
            "Softmax, L2 or L1",
        ),
    ],
)
def test_bad_options_are_explained(kind, bottoms, options, error, cause):
    with pytest.raises(error, match=cause):
        make_net(inputs(x=SCORES, label=LABELS.shape) + layer(kind, bottoms, "y", options))
