"""The layers that train face models and embeddings."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.special import logsumexp

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, forward, labels, run_both_passes
from tests.support import (
    assert_all_close,
    assert_close,
    data_layer,
    inputs,
    layer,
    make_net,
    write,
    write_lmdb,
)

LIFTED = "LiftedStructSimilaritySoftmaxLoss"
LABELLED = [(6, 3), labels((6,), 4)]
CENTRES = "center_loss_param { num_output: 4 } loss_weight: 1"
UNIT_ROWS = "inner_product_param { num_output: 4 normalize: true }"
TYPES = "SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"


def margin(kind, m, options="base: 0.5"):
    field = "largemargin" if kind.startswith("Large") else "margin"
    return f"{field}_inner_product_param {{ num_output: 4 type: {TYPES[m - 1]} {options} }}"


def margin_case(kind, m, options="base: 0.5", **more):
    return Case(kind, LABELLED, margin(kind, m, options), name=str(m), **more)


def long_vectors(random, shape):
    """A step then turns them little, which keeps finite differences of cos 4θ accurate."""
    return 4 * random.standard_normal(shape)


CASES = [
    Case("CenterLoss", LABELLED, CENTRES, fixed_params={0}),
    Case(LIFTED, [(6, 3), Bottom((6,), lambda *_: [0, 1, 0, 2, 1, 0], differentiable=False)]),
    *(
        replace(
            margin_case("LargeMarginInnerProduct", m, draw_params=long_vectors),
            bottoms=[Bottom((6, 3), long_vectors), LABELLED[1]],
        )
        for m in (3, 4)
    ),
    margin_case("MarginInnerProduct", 1, fixed_params={0}),
    Case("InnerProduct", [(6, 3)], UNIT_ROWS, fixed_params={0}, name="normalize"),
    Case("InnerProduct", [(6, 3), (4, 3)], name="given-weights"),
    Case("InnerProduct", [(6, 3, 1), (4, 1, 3), (1, 4)], name="given-bias"),
]


def subject(net):
    return net.params["subject"][0]


def unit_rows(weights, eps=0):
    return weights / np.sqrt(np.square(weights).sum(1, keepdims=True) + eps)


def test_center_loss_moves_each_centre_by_the_papers_rule(device, random):
    net, values = CASES[0].build(random)
    x, label, centres = values["x0"], values["x1"].astype(int), net.params["subject"][0]
    centres.diff[...] = 1
    (loss,), _ = run_both_passes(net, ["y0"], [0.25], **values)
    errors = x - centres.data[label]
    assert_close(loss, np.square(errors).sum() / 12)
    steps = [-errors[label == j].sum(0) / (np.sum(label == j) + 1) for j in range(4)]
    assert_close(centres.diff, 1 + np.array(steps))


def test_center_loss_counts_for_nothing_without_a_weight_and_says_so(random, capfd):
    net, _ = Case("CenterLoss", LABELLED, "center_loss_param { num_output: 4 }").build(random)
    assert net.blob_loss_weights["y0"] == 0
    assert "adds nothing to the loss" in capfd.readouterr().err


def lifted_loss(x, label, margin):
    distance = np.linalg.norm(x[:, None] - x, axis=2)
    hinges = [
        max(0, distance[i, j] + logsumexp(margin - distance[[i, j]][:, label != label[i]]))
        for i, j in combinations(range(len(x)), 2)
        if label[i] == label[j]
    ]
    return np.mean(np.square(hinges)) / 2


@pytest.mark.parametrize("spread", [1, 300], ids=["near", "beyond-exp"])
def test_the_lifted_loss_follows_its_formula(device, random, spread):
    x, label = spread * random.normal(size=(6, 3)), np.array([0, 1, 0, 2, 1, 0])
    options = "lifted_struct_sim_softmax_loss_param { margin: 0.5 }"
    assert_close(forward(LIFTED, options, x=x, label=label), lifted_loss(x, label, 0.5))


@pytest.mark.parametrize(
    ("label", "expected"),
    [(range(6), 0), ([3] * 6, 0), ([0, 0, 0, 1, 1, 1], (1 + np.log(6)) ** 2 / 2)],
    ids=["no-pair", "one-label", "no-distance"],
)
def test_the_lifted_loss_of_a_degenerate_batch_has_no_gradient(device, random, label, expected):
    net, _ = CASES[1].build(random)
    (loss,), (dx, _) = run_both_passes(net, ["y0"], [1], x0=np.ones((6, 3)), x1=np.array(label))
    assert_close(loss, expected)
    assert not dx.any()


def angles(x, w, m):
    """ψ, its derivative by cos θ, and cos θ."""
    theta = np.arccos(np.sum(unit_rows(x) * unit_rows(w), axis=1, dtype=float))
    k = np.floor(m * theta / np.pi)
    slope = (-1) ** k * m * np.sin(m * theta) / np.sin(theta)
    return (-1) ** k * np.cos(m * theta) - 2 * k, slope, np.cos(theta)


@pytest.mark.parametrize(
    ("kind", "m"),
    [("LargeMarginInnerProduct", 3), ("MarginInnerProduct", 2), ("MarginInnerProduct", 4)],
)
def test_the_margin_lowers_each_labels_score(device, random, kind, m):
    net, _ = margin_case(kind, m).build(random)
    weights = subject(net).data.copy()
    weights = unit_rows(weights) if kind == "MarginInnerProduct" else weights
    x, label = random.normal(size=(40, 3)), random.integers(4, size=40)  # After a reshape.
    net.blobs["x0"].reshape(40, 3)
    net.blobs["x1"].reshape(40)
    expected, own = x @ weights.T, (range(40), label)
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(weights[label], axis=1)
    expected[own] = (lengths * angles(x, weights[label], m)[0] + 0.5 * expected[own]) / 1.5
    assert_close(net.forward(x0=x, x1=label)["y0"], expected)
    assert_close(subject(net).data, weights)


def test_spherefaces_gradients_are_the_forks_and_not_the_true_ones(device, random):
    net, values = margin_case("MarginInnerProduct", 4).build(random)
    x, label, dy = values["x0"], values["x1"].astype(int), random.normal(size=(6, 4))
    weights = unit_rows(subject(net).data)
    _, (dx, _) = run_both_passes(net, ["y0"], [dy], **values)
    psi, a, cos = angles(x, weights[label], 4)
    b = (psi - a * cos) / np.linalg.norm(x, axis=1)
    own = (a[:, None] * weights[label] + b[:, None] * x) / np.hypot(a, b)[:, None]
    assert_close(dx, dy @ weights + dy[range(6), label, None] * (own - weights[label]) / 1.5, 1e-4)
    assert_close(subject(net).diff, dy.T @ x)


@pytest.mark.parametrize("kind", ["MarginInnerProduct", "LargeMarginInnerProduct"])
def test_vectors_of_zeros_give_finite_results(random, kind):
    net, values = margin_case(kind, 4).build(random)
    values["x0"][:3], net.params_data[0][:2] = 0, 0
    (y,), (dx, _) = run_both_passes(net, ["y0"], [1], **values)
    assert all(np.isfinite(array).all() for array in (y, dx, *net.params_diff))


def test_normalize_steps_from_unit_rows(device, random):
    net = inputs(x=[6, 3], target=[6, 4]) + layer("InnerProduct", options=UNIT_ROWS, name="subject")
    net = write(net + layer("EuclideanLoss", "y target", "loss"))
    solver = caffe.get_solver(write(f'net: "{net}" base_lr: 0.5 lr_policy: "fixed"'))
    solver.reuse_memory()
    x, weights, bias = random.normal(size=(6, 3)), random.normal(size=(4, 3)), np.zeros(4)
    solver.net.blobs["x"].data[...], subject(solver.net).data[...] = x, weights
    solver.step(3)
    for _ in range(3):
        weights = unit_rows(weights, 1e-6)
        dy = (x @ weights.T + bias) / 6
        weights, bias = weights - 0.5 * dy.T @ x, bias - 0.5 * dy.sum(0)
    assert_all_close([blob.data for blob in solver.net.params["subject"]], [weights, bias])


def test_in_testing_the_rows_are_scaled_in_a_copy(device, random):
    net, values = Case("InnerProduct", [(6, 3)], UNIT_ROWS, phase=caffe.TEST).build(random)
    weights, bias = (blob.data.copy() for blob in net.params["subject"])
    assert_close(net.forward(**values)["y0"], values["x0"] @ unit_rows(weights, 1e-6).T + bias)
    np.testing.assert_array_equal(subject(net).data, weights)


def test_bottoms_may_stand_for_the_weights_and_the_bias(random):
    x, w, b = (random.normal(size=shape) for shape in [(6, 3), (4, 3), (4,)])
    assert_close(forward("InnerProduct", x=x, w=w, b=b), x @ w.T + b)


XAVIER = 'weight_filler { type: "xavier" }'
FACE_LAYERS = (
    layer("InnerProduct", "data", "x", f"inner_product_param {{ num_output: 3 {XAVIER} }}")
    + layer(
        "MarginInnerProduct",
        "x label",
        "scores lambda",
        margin("MarginInnerProduct", 4, f"base: 10 gamma: 0.5 power: 2 iteration: 1 {XAVIER}"),
    )
    + layer("SoftmaxWithLoss", "scores label", "loss")
)


def write_faces():
    random = np.random.default_rng(1)
    write_lmdb("db", random.normal(size=(48, 1, 2, 2)), random.integers(4, size=48))


def face_solver(options="", batch=6, layers="", name="solver"):
    net = write(data_layer("db", batch) + FACE_LAYERS + layers, f"{name}_net.prototxt")
    fixed = 'base_lr: 0.1 lr_policy: "fixed" momentum: 0.9 random_seed: 1 snapshot_prefix: "run"'
    return caffe.get_solver(write(f'net: "{net}" {fixed} {options}', f"{name}.prototxt"))


def test_neither_testing_nor_resuming_nor_reusing_memory_changes_a_run(device):
    write_faces()
    losses = layer("CenterLoss", "x label", "a", CENTRES) + layer(LIFTED, "x label", "b")
    options = "iter_size: 2 test_iter: 1 test_interval: 2"
    plain, tested, resumed = (face_solver(o, 6, losses) for o in ("iter_size: 2", options, options))
    plain.step(5)
    assert_close(plain.net.blobs["lambda"].data, [10 / (1 + 0.5 * 11) ** 2])
    for solver in tested, resumed:
        solver.reuse_memory()
    tested.step(3)
    tested.snapshot()
    tested.step(2)
    assert_all_close(tested.net.params_data, plain.net.params_data)
    resumed.restore("run_iter_3.solverstate")
    resumed.step(2)
    for pair in zip(resumed.net.params_data, tested.net.params_data, strict=True):
        np.testing.assert_array_equal(*pair)


LABELLED_CASES = [*CASES[:2], margin_case("MarginInnerProduct", 4)]


@pytest.mark.parametrize("case", LABELLED_CASES, ids=str)
def test_an_empty_batch_gives_no_loss_and_no_gradient(device, random, case):
    net, values = replace(case, bottoms=[(0, 3), labels((0,), 4)]).build(random)
    outputs = net.forward(**values)
    net.backward()
    assert not any(map(np.any, [*outputs.values(), *net.params_diff]))


@pytest.mark.parametrize("case", LABELLED_CASES[::2], ids=str)
def test_a_label_beyond_the_classes_is_an_error(device, random, case):
    net, values = case.build(random)
    values["x1"][2] = 4
    with pytest.raises(DataError, match="label 4 is out of range: num_output is 4"):
        net.forward(**values)


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        *((replace(c, bottoms=[(6, 3), (5,)]), ShapeError, "a label") for c in LABELLED_CASES),
        (Case("CenterLoss", LABELLED), DefinitionError, "num_output is 0"),
        (margin_case("MarginInnerProduct", 2, "gamma: -1"), DefinitionError, "gamma is -1"),
        (margin_case("MarginInnerProduct", 2, "iteration: -1"), DefinitionError, "iteration"),
        (
            Case("InnerProduct", [(6, 3)], UNIT_ROWS.replace("}", "transpose: true }")),
            DefinitionError,
            "no transpose",
        ),
        (Case("InnerProduct", [(6, 3), (6,)]), ShapeError, "unless a second is its weights"),
        (Case("InnerProduct", [(6, 3), (4, 3), (3,)]), ShapeError, "4 outputs"),
    ],
    ids=str,
)
def test_a_bad_definition_is_refused(case, error, words):
    with pytest.raises(error, match=words):
        make_net(case.text)
