"""YOLO's detections, against a definition in plain loops."""

import numpy as np
import pytest

from caffe_facade.errors import DefinitionError, ShapeError
from tests.layers.cases import Case, forward, normal
from tests.layers.test_fork_detection import overlap
from tests.support import assert_close

BIASES = np.array([[1, 2], [3, 1], [2, 2], [1.5, 4]])
COMMON = f"num_classes: 3 num_box: 2 confidence_threshold: 0.3 biases: {BIASES.ravel().tolist()}"
V2 = f"yolo_detection_output_param {{ {COMMON} }}"
V3 = f"yolov3_detection_output_param {{ {COMMON} mask: [3, 2, 0, 1] anchors_scale: [4, 2] }}"
SHAPES = (2, 16, 2, 3), (2, 16, 4, 6)
WITHOUT_GRADIENT = ON_THE_HOST = ["YoloDetectionOutput", "Yolov3DetectionOutput"]
FORWARD_CASES = [Case("YoloDetectionOutput", SHAPES, V2), Case("Yolov3DetectionOutput", SHAPES, V3)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def detections(maps, anchors, chances):
    rows = []
    for image in range(2):
        found, kept = [], []
        for grid, own in zip(maps, anchors, strict=True):
            for a, y, x in np.ndindex(2, *grid.shape[2:]):
                t, size = grid[image, 8 * a : 8 * a + 8, y, x], grid.shape[:1:-1]
                centre, half = (
                    np.add([x, y], sigmoid(t[:2])) / size,
                    np.exp(t[2:4]) * own[a] / size / 2,
                )
                for label, score in enumerate(sigmoid(t[4]) * chances(t[5:]), 1):
                    found.append(np.array([image, label, score, *centre - half, *centre + half]))
        for row in sorted(found, key=lambda row: -row[2]):
            if row[2] > 0.3 and all(overlap(row[3:], other[3:]) < 0.45 for other in kept):
                kept.append(row)
        rows += kept
    return rows


@pytest.mark.parametrize(
    ("kind", "options", "anchors", "chances"),
    [
        ("YoloDetectionOutput", V2, [BIASES] * 2, softmax),
        ("Yolov3DetectionOutput", V3, [BIASES[[3, 2]] / 4, BIASES / 2], sigmoid),
    ],
    ids=["v2", "v3"],
)
def test_each_image_gets_its_own_detections(device, random, kind, options, anchors, chances):
    a, b = (normal(random, shape) for shape in SHAPES)
    assert_close(forward(kind, options, a=a, b=b), [[detections([a, b], anchors, chances)]])
    nothing = forward(kind, options, a=a - 99, b=b * np.nan)
    assert nothing.tolist() == [[[[0, *[-1] * 6], [1, *[-1] * 6]]]]


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("num_classes: 3", "num_classes: 4", ShapeError, "18 channels"),
        ("[3, 2, 0, 1]", "[4, 2, 0, 1]", DefinitionError, "mask is"),
        ("[4, 2]", "4", DefinitionError, "anchors_scale each"),
        ("num_box: 2", "num_box: 2 gaussian_box: true", DefinitionError, "gaussian_box"),
        ("num_box: 2", "num_box: 2 biases: 1", DefinitionError, "pairs"),
    ],
)
def test_what_cannot_be_decoded_is_refused(random, old, new, error, message):
    with pytest.raises(error, match=message):
        Case("Yolov3DetectionOutput", SHAPES, V3.replace(old, new)).build(random)
