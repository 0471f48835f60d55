"""The layers of forks that detectors need: regions of interest, priors and detections."""

import math

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, ShapeError
from tests.layers.cases import Bottom, Case, apart, forward, gradients, normal
from tests.support import assert_close, inputs, layer, make_net

# Overlapping, partly outside, tiny, inside out, wholly outside, and on halves that must round up.
BOXES = [
    [0, 0, 0, 15, 11],
    [1, 3.2, 1.7, 12.4, 9.1],
    [0, -5, 2, 9, 30],
    [1, 4, 4, 4, 4],
    [1, 9, 8, 3, 2],
    [0, 40, 40, 50, 50],
    [0, 1, 2.5, 12.5, 9],
]
ROIS = Bottom((7, 5), lambda random, shape: BOXES, differentiable=False)
MAXIMA = "roi_pooling_param { pooled_h: 2 pooled_w: 4 spatial_scale: 0.5 }"
MEANS = "psroi_pooling_param { output_dim: 5 group_size: 2 spatial_scale: 0.5 }"
POOLINGS = [("ROIPooling", MAXIMA), ("PSROIPooling", MEANS)]
CASES = [
    Case("ROIPooling", [Bottom((2, 2, 6, 8), apart), ROIS], MAXIMA),
    Case("PSROIPooling", [(2, 20, 6, 8), ROIS], MEANS),
]
WITHOUT_GRADIENT = ["PriorBox", "DetectionOutput"]
FORWARD_CASES = [
    Case("PriorBox", [(1, 1, 2, 2), (1, 1, 8, 8)], "prior_box_param { min_size: 2 }"),
    Case("DetectionOutput", [(1, 4), (1, 2), (1, 2, 4)], "detection_output_param {num_classes: 2}"),
]


def rounded(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


def stretch(start, length, parts, number):
    low, high = (start + length * n / parts for n in (number, number + 1))
    return slice(max(math.floor(low), 0), max(math.ceil(high), 0))


def test_roi_pooling_takes_each_bins_maximum(device, random):
    x, expected = normal(random, (2, 19, 6, 8)), np.zeros((7, 19, 2, 4))
    for roi, i, j in np.ndindex(7, 2, 4):
        x1, y1, x2, y2 = (rounded(corner / 2) for corner in BOXES[roi][1:])
        down, across = (
            stretch(y1, max(y2 - y1 + 1, 1), 2, i),
            stretch(x1, max(x2 - x1 + 1, 1), 4, j),
        )
        if (window := x[BOXES[roi][0], :, down, across]).size:
            expected[roi, :, i, j] = window.max((1, 2))
    assert_close(forward("ROIPooling", MAXIMA, x=x, rois=BOXES), expected)


def test_psroi_pooling_averages_a_channel_for_each_bin(device, random):
    x, expected = normal(random, (2, 20, 6, 8)), np.zeros((7, 5, 2, 2))
    for roi, c, i, j in np.ndindex(expected.shape):
        x1, y1, x2, y2 = (np.array([*map(rounded, BOXES[roi][1:])]) + np.array([0, 0, 1, 1])) / 2
        down, across = stretch(y1, max(y2 - y1, 0.1), 2, i), stretch(x1, max(x2 - x1, 0.1), 2, j)
        if (window := x[BOXES[roi][0], (c * 2 + i) * 2 + j, down, across]).size:
            expected[roi, c, i, j] = window.mean()
    assert_close(forward("PSROIPooling", MEANS, x=x, rois=BOXES), expected)


@pytest.mark.parametrize(("kind", "options"), POOLINGS)
@pytest.mark.parametrize("image", [-1, 2, 1e20, np.nan])
def test_a_box_on_an_image_that_is_not_there_is_an_error(device, kind, options, image):
    with pytest.raises(DataError, match="the batch has 2 images"):
        forward(kind, options, x=np.ones((2, 20, 3, 3)), rois=[[image, 0, 0, 2, 2]])


@pytest.mark.parametrize(("kind", "options"), POOLINGS)
def test_boxes_that_are_not_finite_or_far_away_cover_nothing(device, kind, options):
    rois = [[0, np.nan, 0, 2, 2], [0, 0, 0, np.inf, 2], [0, 1e30, 1e30, 2e30, 2e30]]
    arrays = {"x": np.ones((1, 20, 3, 3)), "rois": rois}
    assert not forward(kind, options, **arrays).any()
    assert not gradients(kind, options, 1, **arrays)[0].any()


@pytest.mark.parametrize(("kind", "options"), POOLINGS)
def test_no_boxes_give_no_gradient(device, kind, options):
    assert not gradients(kind, options, 1, x=np.ones((1, 20, 3, 3)), rois=np.ones((0, 5)))[0].any()


def boxes_around(rows, columns, sizes, image):
    height, width = image
    return [
        [(x - w / 2) / width, (y - h / 2) / height, (x + w / 2) / width, (y + h / 2) / height]
        for y in rows
        for x in columns
        for w, h in sizes
    ]


def test_priors_come_in_ssds_order_and_follow_the_images_size(device):
    options = "min_size: [4.9, 8] max_size: [9, 18] aspect_ratio: [4, 1, 0.25] variance: [1,2,3,4]"
    prior = layer("PriorBox", "x image", "y", f"prior_box_param {{ {options} }}")
    net = make_net(inputs(x=(2, 1, 2, 3), image=(2, 3, 20, 60)) + prior)
    sizes = [(4, 4), (6, 6), (8, 2), (2, 8), (8, 8), (12, 12), (16, 4), (4, 16)]
    for height in 20, 40:
        net.blobs["image"].reshape(2, 3, height, 60)
        boxes = boxes_around([height / 4, height * 3 / 4], [10, 30, 50], sizes, (height, 60))
        assert_close(net.forward()["y"], [[np.ravel(boxes), [1, 2, 3, 4] * 48]])


def test_priors_with_a_stated_image_step_and_offset(device):
    options = "min_size: 4 aspect_ratio: 4 flip: false clip: true offset: 0.25"
    options = f"prior_box_param {{ {options} img_h: 10 img_w: 12 step_h: 4 step_w: 8 }}"
    y = forward("PriorBox", options, x=np.zeros((1, 1, 2, 2)), image=np.zeros((1, 1, 5, 5)))
    boxes = np.clip(boxes_around([1, 5], [2, 10], [(4, 4), (8, 2)], (10, 12)), 0, 1)
    assert_close(y, [[boxes.ravel(), [0.1] * 32]])


def decode(offsets, prior, code):
    size = prior[2:] - prior[:2]
    if code == "CENTER_SIZE":
        centre, half = prior[:2] + size * (0.5 + offsets[:2]), size * np.exp(offsets[2:]) / 2
        return np.append(centre - half, centre + half)
    return prior + offsets * (1 if code == "CORNER" else np.tile(size, 2))


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared and shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def detections(offsets, scores, priors, o):
    rows = []
    for image in range(len(scores)):
        found = []
        for label in sorted(set(range(scores.shape[2])) - {o["background_label_id"]}):
            own, kept, limit = scores[image, :, label], [], o["nms_threshold"]
            best = [p for p in np.argsort(-own, kind="stable") if own[p] > o.get("threshold", -9)]
            for p in best[: o.get("top_k")]:
                shift = offsets[image, p, 0 if o["share_location"] else label]
                variances = 1 if o["variance_encoded_in_target"] else priors[1, p]
                box = decode(shift * variances, priors[0, p], o["code_type"])
                box = box.clip(0, 1) if o.get("clip") else box
                if all(overlap(box, other) <= limit for other in kept):
                    kept.append(box)
                    found.append([image, label, own[p], *box])
                    limit *= o["eta"] if limit > 0.5 else 1
        found = sorted(found, key=lambda row: -row[2])[: o.get("keep_top_k")]
        rows += sorted(found, key=lambda row: row[1])
    return rows


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"threshold": 0.25, "top_k": 20, "keep_top_k": 15},
        {"code_type": "CORNER", "share_location": False, "background_label_id": 2},
        {"code_type": "CORNER_SIZE", "variance_encoded_in_target": True, "keep_top_k": 3},
        {"clip": 1, "variance_encoded_in_target": True},  # As OpenCV's face detector writes it.
        {"nms_threshold": 0.8, "eta": 0.9, "background_label_id": -1},
    ],
    ids=str,
)
def test_detections_match_a_plain_definition(device, random, changes):
    o = {"code_type": "CENTER_SIZE", "share_location": True, "background_label_id": 0}
    o |= {"variance_encoded_in_target": False, "nms_threshold": 0.3, "eta": 1} | changes
    nms = " ".join(f"{k}: {o[k]}" for k in ("nms_threshold", "top_k", "eta") if k in o)
    text = " ".join(f"{k}: {v}" for k, v in o.items() if f" {k}:" not in f" {nms}")
    text = text.replace("threshold", "confidence_threshold")
    corners = random.uniform(0, 0.6, (50, 2))
    boxes = np.hstack([corners, corners + random.uniform(0.2, 0.4, (50, 2))])
    priors = np.array([boxes, random.uniform(0.1, 0.3, (50, 4))])
    offsets = normal(random, (2, 50, 1 if o["share_location"] else 3, 4)) / 3
    scores = random.integers(-8, 16, (2, 50, 3)) / 16  # With many ties.
    y = forward(
        "DetectionOutput",
        f"detection_output_param {{ num_classes: 3 {text} nms_param {{ {nms} }} }}",
        locations=offsets.reshape(2, -1),
        confidences=scores.reshape(2, -1),
        priors=priors.reshape(1, 2, -1),
    )
    assert_close(y, [[detections(offsets, scores, priors, o)]])


def small_detector(options=""):
    options = f"detection_output_param {{ num_classes: 2 confidence_threshold: 0.5 {options} }}"
    text = inputs(loc=(2, 8), conf=(2, 4), priors=(1, 2, 8))
    text += layer("DetectionOutput", "loc conf priors", "found", options)
    net = make_net(text + layer("Power", "found", "y"), caffe.TEST)
    net.blobs["priors"].data[0] = [[0, 0, 1, 1, 2, 2, 3, 3], [1] * 8]
    return net


def test_the_top_has_a_row_for_each_detection_or_else_for_each_image(device):
    net = small_detector()
    assert net.blobs["y"].shape == (1, 1, 1, 7)
    three = [[0, 1, 1, 0, 0, 1, 1], [1, 1, 2, 2, 2, 3, 3], [1, 1, 1, 0, 0, 1, 1]]
    for conf, rows in [
        ([[0, 1, 0, 0], [0, 1, 0, 2]], three),
        ([[1, 0.5, 1, 0]] * 2, [[0, *[-1] * 6], [1, *[-1] * 6]]),
        ([[0, 1, 0, 0], [0] * 4], three[:1]),
    ]:
        net.blobs["conf"].data[...] = conf
        assert net.forward()["y"].tolist() == [[rows]]


def test_scores_and_boxes_that_are_not_numbers_are_left_out(device):
    net = small_detector()
    net.blobs["conf"].data[...] = [[0, np.nan, 0, 1], [0, 1, 0, 1]]
    net.blobs["loc"].data[1] = [np.nan, 0, 0, 0, 0, 0, np.inf, 0]
    assert net.forward()["y"].tolist() == [[[[0, 1, 1, 2, 2, 3, 3]]]]


def test_saving_detections_is_warned_of(capfd):
    small_detector('save_output_param { output_directory: "results" }').forward()
    assert "saves nothing" in capfd.readouterr().err


MAPS, PREDICTIONS = [(1, 1, 2, 2), (1, 1, 8, 8)], [(1, 8), (1, 4), (1, 2, 8)]
FIELDS = {
    "PriorBox": "prior_box_param",
    "DetectionOutput": "detection_output_param",
    "ROIPooling": "roi_pooling_param",
    "PSROIPooling": "psroi_pooling_param",
}


@pytest.mark.parametrize(
    ("kind", "bottoms", "options", "error", "message"),
    [
        ("PriorBox", MAPS, "", DefinitionError, "min_size"),
        ("PriorBox", MAPS, "min_size: 2 max_size: 2", DefinitionError, "must exceed"),
        ("PriorBox", MAPS, "min_size: 2 aspect_ratio: 0", DefinitionError, "positive"),
        ("PriorBox", MAPS, "min_size: 2 variance: [1, 2]", DefinitionError, "once or 4"),
        ("PriorBox", MAPS, "min_size: 2 step_h: 2", DefinitionError, "both step_h"),
        ("PriorBox", MAPS, "min_size: 2 reduce_boxes: true", DefinitionError, "reduce_boxes"),
        ("DetectionOutput", PREDICTIONS, "num_classes: 3", ShapeError, "2 priors and 3 classes"),
        ("DetectionOutput", [(1, 8), (1, 4), (8,)], "num_classes: 2", ShapeError, "priors must"),
        ("DetectionOutput", [*PREDICTIONS, (1, 4)], "num_classes: 2", DefinitionError, "RefineDet"),
        (
            "DetectionOutput",
            PREDICTIONS,
            "num_classes: 2 nms_param {eta: 2}",
            DefinitionError,
            "eta",
        ),
        ("ROIPooling", [MAPS[0], (1, 5)], "", DefinitionError, "pooled_h"),
        ("ROIPooling", [MAPS[0], (1, 3)], "pooled_h: 1 pooled_w: 1", ShapeError, "rows of"),
        (
            "ROIPooling",
            [(0, 1, 2, 2), (1, 5)],
            "pooled_h: 1 pooled_w: 1",
            ShapeError,
            "need images",
        ),
        (
            "PSROIPooling",
            [MAPS[0], (1, 5)],
            "output_dim: 1 group_size: 1",
            DefinitionError,
            "scale",
        ),
        (
            "PSROIPooling",
            [MAPS[0], (1, 5)],
            "output_dim: 1 group_size: 2 spatial_scale: 1",
            ShapeError,
            "4 channels",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused(random, kind, bottoms, options, error, message):
    with pytest.raises(error, match=message):
        Case(kind, bottoms, f"{FIELDS[kind]} {{ {options} }}").build(random)
