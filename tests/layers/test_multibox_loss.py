"""SSD's loss, against a definition in plain loops."""

import numpy as np
import pytest

from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, forward
from tests.layers.test_fork_detection import decode, overlap
from tests.support import assert_close, inputs, layer, make_net

_random = np.random.default_rng(3)
_corners = _random.uniform(-0.05, 0.6, (30, 2))
PRIORS = np.array(
    [
        np.hstack([_corners, _corners + _random.uniform(0.25, 0.45, (30, 2))]),
        np.tile([0.1, 0.1, 0.2, 0.2], (30, 1)),
    ]
)
# Two boxes want the same prior, one is difficult, and image 1 has none.
TRUTH = [
    [0, 1, 0, 0.1, 0.1, 0.5, 0.45, 0],
    [0, 2, 0, 0.11, 0.1, 0.5, 0.46, 0],
    [0, 2, 1, 0.5, 0.5, 0.9, 0.8, 1],
    [2, 1, 0, 0.3, 0.4, 0.45, 0.5, 0],
    [2, 2, 0, 0, 0.3, 0.4, 0.7, 0],
]
DEFAULTS = {
    "num_classes": 3,
    "code_type": "CENTER_SIZE",
    "mining_type": "MAX_NEGATIVE",
    "overlap_threshold": 0.4,
    "loc_weight": 0.7,
    "sample_size": 8,
}


def text_of(options="", **changes):
    fields = " ".join(f"{name}: {value}" for name, value in (DEFAULTS | changes).items())
    return f"multibox_loss_param {{ {fields} }} {options}"


def case(name, **changes):
    fixed = [
        Bottom((1, 2, 120), lambda random, shape: PRIORS.reshape(shape), differentiable=False),
        Bottom((1, 1, 5, 8), lambda random, shape: [[TRUTH]], differentiable=False),
    ]
    return Case("MultiBoxLoss", [(3, 120), (3, 90), *fixed], text_of(**changes), name=name)


# No small step may change which negatives are mined, so these take them all.
CASES = [
    case("softmax", neg_pos_ratio=30),
    case("logistic", conf_loss_type="LOGISTIC", loc_loss_type="L2", mining_type="NONE"),
    case("variance", neg_pos_ratio=30, encode_variance_in_target=True, bp_inside=True),
]
ON_THE_HOST = ["MultiBoxLoss"]


def encode(box, prior, code):
    size = prior[2:] - prior[:2]
    if code == "CENTER_SIZE":
        shift = (box[:2] + box[2:] - prior[:2] - prior[2:]) / 2 / size
        return np.append(shift, np.log((box[2:] - box[:2]) / size))
    return (box - prior) / (1 if code == "CORNER" else np.tile(size, 2))


def matches_of(table, usable, o):
    matches = {}
    for value, p, g in sorted((-table[p, g], p, g) for p, g in np.ndindex(table.shape)):
        if value < -1e-6 and p in usable and p not in matches and g not in matches.values():
            matches[p] = g
    for p in usable - set(matches) if o.get("match_type") != "BIPARTITE" else ():
        if table[p].max() >= o["overlap_threshold"]:
            matches[p] = table[p].argmax()
    return matches


def image_loss(offsets, scores, rows, o):
    """The sum, and the number of positives."""
    guesses, by_priors = PRIORS[0], o.get("use_prior_for_matching", True)
    if not by_priors:
        pairs = zip(offsets * PRIORS[1], PRIORS[0], strict=True)
        guesses = [decode(*pair, o["code_type"]) for pair in pairs]
    table = np.array([[overlap(guess, row[3:7]) for row in rows] for guess in guesses])
    inside = {p for p in range(30) if 0 <= min(guesses[p]) <= max(guesses[p]) <= 1}
    usable = inside if o.get("ignore_cross_boundary_bbox") else set(range(30))
    matches, located, classed = matches_of(table, usable, o), np.zeros(30), np.zeros(30)
    for p in range(30):
        hot = np.eye(3)[int(rows[matches[p]][1]) if p in matches else 0]
        if o.get("conf_loss_type") == "LOGISTIC":
            classed[p] = np.sum(np.logaddexp(0, scores[p]) - hot * scores[p])
        else:
            classed[p] = np.logaddexp.reduce(scores[p]) - hot @ scores[p]
        if p in matches:
            target = encode(rows[matches[p]][3:7], PRIORS[0, p], o["code_type"]) / PRIORS[1, p]
            d, is_l2 = abs(offsets[p] - target), o.get("loc_loss_type") == "L2"
            located[p] = np.where(is_l2 | (d < 1), d * d / 2, d - 0.5).sum()
    chosen = list(range(30))
    if o["mining_type"] == "HARD_EXAMPLE":
        chosen = list(np.argsort(-(located + classed))[: o["sample_size"]])
    elif o["mining_type"] == "MAX_NEGATIVE":
        far = [p for p in usable - set(matches) if table[p].max() < 0.5]
        far.sort(key=lambda p: -classed[p])
        chosen = [*matches, *far[: int(len(matches) * o.get("neg_pos_ratio", 3))]]
    return (o["loc_weight"] * located + classed)[chosen].sum(), len(set(chosen) & set(matches))


def expected_loss(locations, confidences, o):
    total = positives = 0
    for image in range(3):
        rows = [np.array(row) for row in TRUTH if row[0] == image]
        if rows := [row for row in rows if o.get("use_difficult_gt", True) or not row[7]]:
            loss, count = image_loss(locations[image], confidences[image], rows, o)
            total, positives = total + loss, positives + count
        elif o["mining_type"] == "NONE":
            total += np.sum(np.logaddexp.reduce(confidences[image], 1) - confidences[image, :, 0])
    return total, positives


def arrays(random, truth=TRUTH):
    return {
        "loc": random.standard_normal((3, 120)),
        "conf": random.standard_normal((3, 90)),
        "priors": PRIORS.reshape(1, 2, -1),
        "truth": np.reshape(truth, (1, 1, -1, 8)),
    }


def sums(given, **changes):
    predictions = given["loc"].reshape(3, 30, 4), given["conf"].reshape(3, 30, 3)
    return expected_loss(*predictions, DEFAULTS | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"code_type": "CORNER", "match_type": "BIPARTITE", "neg_pos_ratio": 1.5},
        {"code_type": "CORNER_SIZE", "loc_loss_type": "L2", "conf_loss_type": "LOGISTIC"},
        {"ignore_cross_boundary_bbox": True, "use_difficult_gt": False},
        {"use_prior_for_matching": False},
        {"mining_type": "HARD_EXAMPLE"},
        {"mining_type": "NONE"},
    ],
    ids=str,
)
def test_the_loss_matches_a_plain_definition(random, changes):
    given = arrays(random)
    total, positives = sums(given, **changes)
    assert_close(forward("MultiBoxLoss", text_of(**changes), **given), total / positives)


@pytest.mark.parametrize(("mode", "divisor"), [("FULL", 90), ("BATCH_SIZE", 3), ("NONE", 1)])
def test_the_divisor_follows_loss_param(random, mode, divisor):
    given, text = arrays(random), text_of(f"loss_param {{ normalization: {mode} }}")
    assert_close(forward("MultiBoxLoss", text, **given), sums(given)[0] / divisor)


def test_each_class_may_have_locations_of_its_own(random):
    given = arrays(random)
    total, positives = sums(given, mining_type="NONE")
    own = np.tile(given["loc"].reshape(3, 30, 4), 3)
    own[:, :, :4] = 50  # The background's are not used.
    text = text_of(mining_type="NONE", share_location=False)
    y = forward("MultiBoxLoss", text, **given | {"loc": own.reshape(3, -1)})
    assert_close(y, total / positives)


def test_mining_with_suppression_passes_over_a_negative_on_top_of_a_harder_one():
    priors = [[0, 0, 0.2, 0.2], [0.5, 0.5, 0.9, 0.9], [0.5, 0.5, 0.9, 0.8], [0.3, 0, 0.5, 0.2]]
    text = text_of(num_classes=2, neg_pos_ratio=2, nms_param="{ nms_threshold: 0.5 }")
    y = forward(
        "MultiBoxLoss",
        text,
        loc=np.zeros((1, 16)),
        conf=[[0, 0, 0, 3, 0, 2, 0, 1]],
        priors=[[np.ravel(priors), np.ones(16)]],
        truth=[[[[0, 1, 0, *priors[0], 0]]]],
    )
    assert_close(y, np.logaddexp(0, [0, 3, 1]).sum())


def test_each_pass_matches_its_own_boxes_and_no_box_gives_no_gradient(device, random):
    given = arrays(random)
    text = "force_backward: true " + inputs(**{name: a.shape for name, a in given.items()})
    net = make_net(text + layer("MultiBoxLoss", " ".join(given), "y", text_of("loss_weight: 2")))
    assert_close(net.forward(**given)["y"], np.divide(*sums(given)))
    net.blobs["truth"].reshape(1, 1, 1, 8)
    net.blobs["truth"].data[...] = -1
    assert net.forward()["y"] == 0
    assert not any(diff.any() for diff in net.backward().values())


def test_a_bottom_without_a_gradient_leaves_the_loss(random):
    given = arrays(random)
    text = text_of("propagate_down: [false, true, false, false]")
    assert_close(forward("MultiBoxLoss", text, **given), np.divide(*sums(given, loc_weight=0)))


def test_predictions_that_are_not_numbers_show_in_the_loss(random):
    given = arrays(random) | {"conf": np.full((3, 90), np.nan)}
    assert np.isnan(forward("MultiBoxLoss", text_of(), **given))


@pytest.mark.parametrize(
    ("changes", "row", "error", "message"),
    [
        ({"num_classes": 4}, TRUTH[0], ShapeError, "30 priors and 4 classes.*faceboxes"),
        ({"background_label_id": 3}, TRUTH[0], DefinitionError, "below num_classes"),
        ({"share_location": False}, TRUTH[0], DefinitionError, "mining needs share_location"),
        ({"do_neg_mining": False}, TRUTH[0], DefinitionError, "contradicts"),
        ({"map_object_to_agnostic": True}, TRUTH[0], DefinitionError, "num_classes: 2"),
        ({}, [0, 0, 0, 0, 0, 1, 1, 0], DataError, "background_label_id"),
        ({}, [0, 3, 0, 0, 0, 1, 1, 0], DataError, "class 3, but .* 0 to 2"),
        ({}, [3, 1, 0, 0, 0, 1, 1, 0], DataError, "image 3"),
        ({}, [0, 1, 0, 0, np.nan, 1, 1, 0], DataError, "finite"),
    ],
)
def test_what_cannot_be_scored_is_refused(random, changes, row, error, message):
    with pytest.raises(error, match=message):
        forward("MultiBoxLoss", text_of(**changes), **arrays(random, [row]))
