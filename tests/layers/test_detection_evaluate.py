"""The table of true and false detections."""

import copy

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DataError, FileError, ShapeError
from tests.layers.cases import Case, forward
from tests.support import assert_close, inputs, layer, make_net, write

WITHOUT_GRADIENT = ON_THE_HOST = ["DetectionEvaluate"]
FORWARD_CASES = [
    Case(
        "DetectionEvaluate",
        [(1, 1, 1, 7), (1, 1, 1, 8)],
        "detection_evaluate_param { num_classes: 2 }",
    )
]
LEFT, RIGHT = [0, 0, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9]
TRUTH = [[0, 1, 0, *LEFT, 0], [0, 1, 1, *RIGHT, 1], [1, 2, 0, *LEFT, 0]]


def options(text=""):
    return f"detection_evaluate_param {{ num_classes: 3 {text} }}"


@pytest.mark.parametrize(("difficult", "boxes", "verdict"), [(1, 2, [1, 0]), (0, 1, [0, 0])])
def test_only_the_best_detection_on_a_box_is_true(device, difficult, boxes, verdict):
    found = [
        [1, 1, 1, *LEFT],
        [1, 1, 2, *LEFT],
        [0, 1, 5, *LEFT],
        [0, 1, 6, 0, 0, 0.4, 0.3],
        [0, 1, 7, 0, 0, 0.4, 0.1],
        [0, 1, 4, *RIGHT],
        [2, *[-1] * 6],
    ]
    text = options(f"evaluate_difficult_gt: {difficult}")
    assert forward("DetectionEvaluate", text, x=[[found]], truth=[[TRUTH]])[0, 0].tolist() == [
        [-1, 1, boxes, -1, -1],
        [-1, 2, 1, -1, -1],
        [0, 1, 7, 0, 1],
        [0, 1, 6, 1, 0],
        [0, 1, 5, 0, 1],
        [0, 1, 4, *verdict],
        [1, 1, 1, 0, 1],  # With no box of their class, they keep their order.
        [1, 1, 2, 0, 1],
    ]


def sized_net(sizes, text=""):
    """Image 1 has a detection with an overlap of 0.4, which is 0.5 if it is 10 pixels high."""
    text = options(f'name_size_file: "{write(sizes)}" overlap_threshold: 0.49 {text}')
    text = layer("DetectionEvaluate", "x truth", "y", text)
    net = make_net(inputs(x=(1, 1, 1, 7), truth=(1, 1, 1, 8)) + text, caffe.TEST)
    net.blobs["x"].data[...] = [1, 1, 1, 0, 0, 1, 0.2]
    net.blobs["truth"].data[...] = [1, 1, 0, 0, 0, 1, 0.5, 0]
    return net


def is_true(net):
    return net.forward()["y"][0, 0, -1, 3]


def test_sizes_are_taken_in_turn_even_by_an_image_with_no_detection():
    net = sized_net("\ufeffa 900 900\r\nmy image 10 10\r\n\r\nc 900 900\r\n")
    assert [is_true(net) for _ in range(5)] == [1, 0, 0, 1, 0]
    twin = copy.deepcopy(net)
    assert [is_true(twin) for _ in range(2)] == [0, 1]


def test_the_padding_of_a_resized_image_is_cut_off():
    resize = "resize_param { resize_mode: FIT_LARGE_SIZE_AND_PAD height: 30 width: 30 }"
    net = sized_net("a 500 1000", resize)
    net.blobs["x"].data[..., 3:] = 0, 0, 1, 0.4
    net.blobs["truth"].data[..., 3:7] = 0, 0.25, 1, 0.4
    assert_close(net.forward()["y"][0, 0, -1], [1, 1, 1, 1, 0])


def test_a_bad_list_of_sizes_is_refused():
    with pytest.raises(DataError, match=":2: the line is 'b 10', but needs"):
        sized_net("a 1 1\nb 10")
    with pytest.raises(FileError, match="absent"):
        text = options('name_size_file: "absent"')
        forward("DetectionEvaluate", text, x=np.ones((1, 1, 1, 7)), truth=[[TRUTH]])


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ([0, 0, 1, *LEFT], DataError, "background"),
        ([0, 3, 1, *LEFT], DataError, "class 3"),
        ([np.nan, 1, 1, *LEFT], DataError, "image nan"),
        ([0, 1, *LEFT], ShapeError, "rows of"),
    ],
)
def test_bad_detections_are_refused(row, error, message):
    with pytest.raises(error, match=message):
        forward("DetectionEvaluate", options(), x=[[[row]]], truth=[[TRUTH]])
