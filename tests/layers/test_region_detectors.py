"""Proposal, R-FCN's hard example mining, and the options of ROIPooling that forks added."""

import itertools
import math

import numpy as np
import pytest

from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, apart, classes, forward, gradients, normal
from tests.layers.test_fork_detection import BOXES, ROIS, overlap
from tests.support import assert_close, inputs, layer, make_net

ANCHORS = "ratio: [0.5, 2] scale: [1, 2.5] base_size: 8 feat_stride: 4 min_size: 3"
PADDED = "roi_pooling_param { pooled_h: 2 pooled_w: 4 spatial_scale: 0.5 pad_ratio: 0.25 }"
FIXED = "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 7 }"
MINING = "box_annotator_ohem_param { roi_per_img: 2 ignore_label: -3 }"
MAPS = (2, 3, 2, 2)
CASES = [
    Case("SmoothL1LossOHEM", [MAPS, MAPS, Bottom(MAPS, classes(2), False)], FIXED, tops=2),
    Case("ROIPooling", [Bottom((2, 2, 6, 8), apart), ROIS], PADDED, name="padded"),
]
WITHOUT_GRADIENT = ON_THE_HOST = ["Proposal", "BoxAnnotatorOHEM"]
FORWARD_CASES = [
    Case("Proposal", [(1, 8, 1, 1), (1, 16, 1, 1), (1, 4)], f"proposal_param {{ {ANCHORS} }}"),
    Case("BoxAnnotatorOHEM", [(3, 5), (3,), (3,), (3, 8)], MINING, tops=2),
]


def proposals(scores, deltas, size, least, before, after):
    rows = []
    anchors = list(itertools.product([(11, 6), (6, 12)], [1, 2.5]))
    for y, x, a in np.ndindex(*scores.shape[1:], 4):
        sides, d = np.multiply(*anchors[a]), deltas[4 * a : 4 * a + 4, y, x]
        centre, half = np.array([x, y]) * 4 + 4 + d[:2] * sides, sides * np.exp(d[2:]) / 2
        box = np.append(centre - half, centre + half).clip(0, np.tile(size, 2) - 1)
        rows.append((scores[4 + a, y, x] * all(box[2:] - box[:2] + 1 >= least), box))
    kept, whole = [], np.array([0, 0, 1, 1])
    for score, box in sorted(rows, key=lambda row: -row[0])[:before]:
        if len(kept) < after and all(overlap(box + whole, b + whole) <= 0.7 for _, b in kept):
            kept.append((score, box))
    return [[0, *box] for _, box in kept], [score for score, _ in kept]


@pytest.mark.parametrize(
    ("info", "least", "before", "after"),
    [([30, 40, 1, 3], [9, 3], 300, 999), ([30, 40, 2], 6, 40, 999), ([30, 40, 1, 1], 3, 999, 5)],
)
def test_proposals_match_a_plain_definition(random, info, least, before, after):
    scores, deltas = random.uniform(size=(8, 8, 10)), normal(random, (16, 8, 10)) / 5
    options = f"proposal_param {{ {ANCHORS} pre_nms_topn: {before} post_nms_topn: {after} }}"
    found = forward("Proposal", options, "rois y", scores=[scores], deltas=[deltas], info=[info])
    expected = proposals(scores, deltas, [40, 30], least, before, after)
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1])


def test_proposals_feed_a_pooling_whose_shape_follows_them(device):
    text = inputs(scores=(1, 8, 1, 1), deltas=(1, 16, 1, 1), info=(1, 4), x=(1, 1, 9, 9))
    text += layer("Proposal", "scores deltas info", "rois", f"proposal_param {{ {ANCHORS} }}")
    net = make_net(
        text + layer("ROIPooling", "x rois", "y", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }")
    )
    assert net.blobs["y"].num == 300
    with pytest.raises(DataError, match="needs the image's height"):
        net.forward()
    net.blobs["x"].data[...] = np.arange(10, 91).reshape(9, 9)
    net.blobs["info"].data[...] = 1  # Every box is clipped to the first pixel.
    assert net.forward()["y"].tolist() == [[[[10]]]]


def test_each_image_keeps_its_hardest_regions(device, random):
    rois, weights = np.outer([1, 0, 1, 1, 3], [1, 0, 0, 0, 0]), normal(random, (5, 8))
    given = {"rois": rois, "losses": [5, 0, 4, 6, 1], "labels": [1, 2, 3, 4, 5], "w": weights}
    labels, kept = forward("BoxAnnotatorOHEM", MINING, "a b", **given)
    assert_close(labels, np.reshape([1, 2, -3, 4, 5], (5, 1, 1, 1)))
    weights[2] = 0
    assert_close(kept, weights.reshape(5, 8, 1, 1))


def smooth(d):
    return np.where(abs(d) < 1, d * d / 2, abs(d) - 0.5)


@pytest.mark.parametrize("kind", ["SmoothL1Loss", "SmoothL1LossOHEM"])
@pytest.mark.parametrize(
    ("options", "divisor"), [("", 8), (FIXED, 7), ("loss_param { normalize: false }", 2)]
)
def test_rfcns_loss_is_summed_over_channels(device, random, kind, options, divisor):
    a, b, w = normal(random, (3, *MAPS))
    loss, each = forward(kind, options, "loss each", a=a, b=b, w=w)
    assert_close(loss, smooth(w * (a - b)).sum() / divisor)
    assert_close(each, smooth(w * (a - b)).sum(1, keepdims=True))


def test_rfcns_gradient_is_not_weighted_a_second_time(random):
    a, b, w = normal(random, (3, *MAPS))
    found = gradients("SmoothL1Loss", FIXED, 2, a=a, b=b, w=w)[0]
    assert_close(found, (w * (a - b)).clip(-1, 1) * 2 / 7)


@pytest.mark.parametrize(("bottoms", "divisor"), [("abc", 8), ("abcd", 2)])
def test_naming_rfcn_leaves_fast_rcnns_four_bottoms_alone(bottoms, divisor):
    text = inputs(**dict.fromkeys(bottoms, MAPS)) + layer("SmoothL1Loss", " ".join(bottoms))
    given = {name: np.full(MAPS, name != "b", np.float32) for name in bottoms}
    assert make_net(text, fork="rfcn").forward(**given)["y"] == math.prod(MAPS) / 2 / divisor


def test_pad_ratio_moves_each_side_out(device, random):
    x, boxes = normal(random, (2, 2, 6, 8)), np.array(BOXES)
    pads = (boxes[:, 3:] - boxes[:, 1:3] + 1) / 4
    grown = boxes + np.hstack([np.zeros((7, 1)), -pads, pads])
    expected = forward("ROIPooling", PADDED.replace("0.25", "0"), x=x, rois=grown)
    assert_close(forward("ROIPooling", PADDED, x=x, rois=boxes), expected)


def test_boxes_declared_with_four_columns_must_be_reshaped_before_a_pass():
    net = make_net(inputs(x=(1, 1, 2, 2), rois=(1, 4)) + layer("ROIPooling", "x rois", "y", PADDED))
    with pytest.raises(ShapeError, match=r"roipooling.*rows of"):
        net.forward()
    net.blobs["rois"].reshape(3, 5)
    assert net.forward()["y"].shape == (3, 1, 2, 4)


@pytest.mark.parametrize(
    ("kind", "bottoms", "options", "error", "message"),
    [
        ("Proposal", [MAPS] * 3, "", DefinitionError, "a ratio and a scale"),
        ("Proposal", [MAPS] * 3, f"proposal_param {{ {ANCHORS} }}", ShapeError, "one image"),
        ("BoxAnnotatorOHEM", [(3, 5)] * 4, "", DefinitionError, "roi_per_img"),
        ("BoxAnnotatorOHEM", [(3, 5)] * 4, MINING, ShapeError, "need the shapes"),
        ("SmoothL1Loss", [MAPS] * 4, FIXED, DefinitionError, "4 bottom blobs"),
        ("SmoothL1Loss", [MAPS] * 2, "loss_param { ignore_label: 1 }", DefinitionError, "ignore"),
    ],
)
def test_what_cannot_be_computed_is_refused(random, kind, bottoms, options, error, message):
    with pytest.raises(error, match=message):
        Case(kind, bottoms, options, tops=2).build(random)
