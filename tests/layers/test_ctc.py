"""The losses and decoders of connectionist temporal classification."""

from functools import cache
from itertools import groupby, product

import numpy as np
import pytest
from scipy.special import softmax

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, forward, labels, run_both_passes
from tests.support import assert_close, inputs, layer, make_net, write

SCORED = [(4, 5, 3), labels((5, 3), 3)]
# With more than one item, or another loss weight in WarpCTCLoss, a diff is not the derivative.
CASES = [Case("CtcLoss", [(4, 1, 3), Bottom((1, 3), lambda *_: [[2, 0, 2]], False)])]
FORWARD_CASES = [
    Case("WarpCTCLoss", SCORED),
    Case("CTCGreedyDecoder", SCORED[:1]),
    Case("LabelsequenceAccuracy", [(5, 4, 3), SCORED[1]]),
]
WITHOUT_GRADIENT = {case.type for case in FORWARD_CASES}
ON_THE_HOST = {"CTCGreedyDecoder", "LabelsequenceAccuracy"}
# A repeat, a blank in the middle, no symbol at all, a full row, and one that needs five steps.
LABELS = np.array([[1, 1, 0], [2, 0, 1], [0, 0, 0], [1, 2, 1], [2, 2, 2]])


def spelled(path, blank=0):
    return [symbol for symbol, _ in groupby(path) if symbol != blank]


def by_every_path(scores, label):
    """One item's loss and gradient, or zeros if no path spells its label."""
    chances, steps = softmax(scores, axis=1), range(len(scores))
    total, shares = 0, np.zeros_like(chances)
    for path in product(range(scores.shape[1]), repeat=len(scores)):
        if spelled(path) == list(label[label != 0]):
            total += (chance := chances[steps, path].prod())
            shares[steps, path] += chance
    return (-np.log(total), chances - shares / total) if total else (0, shares)


def loss_and_gradient(kind, options, scores, label, weight=1):
    net = make_net(Case(kind, [scores.shape, label.shape], options).text)
    (loss,), (dx, _) = run_both_passes(net, ["y0"], [weight], x0=scores, x1=label)
    return loss, dx


@pytest.mark.parametrize(("kind", "items", "factor"), [("CtcLoss", 5, 0.5), ("WarpCTCLoss", 4, 1)])
def test_the_loss_sums_every_path_and_its_gradient_is_not_averaged(
    device, random, kind, items, factor
):
    scores = random.normal(size=(4, 5, 3))
    losses, grads = zip(*map(by_every_path, scores.transpose(1, 0, 2), LABELS), strict=True)
    loss, dx = loss_and_gradient(kind, "", scores, LABELS, weight=0.5)
    assert_close(loss, sum(losses) / items)
    assert_close(dx, factor * np.stack(grads, axis=1))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "field", "blank", "spread"),
    [("CtcLoss", "blank_label", 10, 1), ("WarpCTCLoss", "blank_index", 3, 8)],
)
def test_long_sequences_agree_with_pytorch(device, random, kind, field, blank, spread):
    import torch

    scores, label = spread * random.normal(size=(30, 4, 11)), random.integers(11, size=(4, 9))
    label[0, 4:], label[1, 1:4] = blank, 5
    x = torch.tensor(scores, requires_grad=True)
    targets, lengths = torch.tensor(label[label != blank]), (label != blank).sum(1).tolist()
    total = torch.nn.functional.ctc_loss(x.log_softmax(2), targets, [30] * 4, lengths, blank, "sum")
    total.backward()
    loss, dx = loss_and_gradient(kind, f"ctc_loss_param {{ {field}: {blank} }}", scores, label)
    assert_close(loss, total.item() / 4)
    assert_close(dx, x.grad.numpy(), 2e-4)


def test_scores_that_are_not_finite(random):
    scores = random.normal(size=(4, 5, 3))
    scores[1, 0, 2] = -np.inf  # The item's label does without that symbol.
    loss, dx = loss_and_gradient("CtcLoss", "", scores, LABELS)
    assert_close(dx[:, 0], by_every_path(scores[:, 0], LABELS[0])[1])
    assert np.isfinite(loss)
    scores[2, 1, 0] = np.nan
    assert np.isnan(loss_and_gradient("WarpCTCLoss", "", scores, LABELS)[0])


@pytest.mark.parametrize(("items", "length"), [(0, 3), (5, 0)])
def test_no_items_or_no_symbols_to_spell(device, items, length):
    loss, _ = loss_and_gradient("CtcLoss", "", np.zeros((4, items, 3)), np.zeros((items, length)))
    assert_close(loss, 4 * np.log(3) * bool(items))


def test_a_reader_learns_its_labels_while_reusing_memory(device, random):
    filler = 'weight_filler { type: "xavier" }'
    text = inputs(x=[4, 4, 4], label=[4, 3])
    text += layer("Lstm", "x", "h", f"lstm_param {{ num_output: 8 {filler} }}")
    text += layer(
        "InnerProduct", "h", "y", f"inner_product_param {{ num_output: 3 axis: 2 {filler} }}"
    )
    text += layer("CtcLoss", "y label", "loss") + layer("CTCGreedyDecoder", "y label", "accuracy")
    options = 'base_lr: 0.2 momentum: 0.8 lr_policy: "fixed" iter_size: 2'
    solver = caffe.get_solver(write(f'net: "{write(text)}" {options}'))
    solver.reuse_memory()
    solver.net.blobs["x"].data[...] = 2 * random.normal(size=(4, 4, 4))
    solver.net.blobs["label"].data[...] = LABELS[:4]
    solver.step(25)
    assert solver.net.blobs["accuracy"].data.ravel().tolist() == [1, 1]


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_beyond_the_symbols_is_an_error(device, label):
    with pytest.raises(DataError, match=f"label {label} is out of range: there are 3 symbols"):
        forward("CtcLoss", x=np.zeros((4, 5, 3)), label=np.where(LABELS == 2, label, LABELS))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [[1, 1, 2, -1, -1], [-1] * 5]),
        ("ctc_merge_repeated: false", [[1, 1, 1, 2, -1], [-1] * 5]),
        ("blank_index: -1", [[1, 0, 1, -1, -1], [0, -1, -1, -1, -1]]),
    ],
)
def test_the_decoder_spells_the_best_path(device, options, expected):
    scores = np.eye(3)[np.transpose([[1, 1, 0, 1, 2], [0] * 5])]
    texts = forward("CTCGreedyDecoder", f"ctc_decoder_param {{ {options} }}", x=scores)
    assert_close(texts, np.reshape(expected, (2, 5, 1, 1)))


@cache
def edit_distance(a, b):
    if not (a and b):
        return len(a + b)
    changed = edit_distance(a[1:], b[1:]) + (a[0] != b[0])
    return min(changed, edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1)


def test_the_accuracies_compare_texts_with_labels(device, random):
    scores, label = random.normal(size=(4, 200, 3)), random.integers(3, size=(200, 5))
    label[::2, 2] = -1  # It ends a label.
    wanted = [tuple(s for s in row[: 2 if row[2] < 0 else 5] if s) for row in label]
    pairs = list(zip(map(tuple, map(spelled, scores.argmax(2).T)), wanted, strict=True))
    errors = np.array([edit_distance(a, b) / max(len(a), len(b), 1) for a, b in pairs])
    exact = np.mean(errors == 0)
    assert exact > 0
    both = forward("CTCGreedyDecoder", x=scores, label=label)
    assert_close(both, np.reshape([1 - errors.mean(), exact], (1, 2, 1, 1)))
    assert_close(forward("LabelsequenceAccuracy", x=scores.transpose(1, 0, 2), label=label), exact)


def test_an_ignored_loss_weight_is_warned_of(capfd):
    make_net(Case("WarpCTCLoss", SCORED, "loss_weight: 2").text)
    assert "ignores its loss_weight" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("kind", "bottoms", "options", "error", "words"),
    [
        ("CtcLoss", SCORED, "time_step: 3", ShapeError, "time_step is 3"),
        ("CtcLoss", SCORED, "alphabet_size: 4", ShapeError, "alphabet_size is 4"),
        ("CtcLoss", SCORED, "blank_label: 3", ShapeError, "blank is 3"),
        ("CtcLoss", SCORED, "blank_index: 2", DefinitionError, "from blank_label"),
        ("WarpCTCLoss", SCORED, "blank_label: 2", DefinitionError, "from blank_index"),
        ("WarpCTCLoss", [(4, 5), (5, 3)], "", ShapeError, "steps, items, symbols"),
        ("CTCGreedyDecoder", [(0, 5, 3)], "", ShapeError, "at least one step"),
        ("LabelsequenceAccuracy", SCORED, "", ShapeError, r"labels of shape \(4, length"),
    ],
)
def test_a_bad_definition_is_refused(kind, bottoms, options, error, words):
    with pytest.raises(error, match=words):
        make_net(Case(kind, bottoms, f"ctc_loss_param {{ {options} }}").text)
