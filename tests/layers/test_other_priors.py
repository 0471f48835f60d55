"""The priors of FaceBoxes, TextBoxes and OpenVINO's models, and the polygons of TextBoxes++."""

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, ExportError, ShapeError
from tests.layers.cases import Case, forward
from tests.layers.test_fork_detection import boxes_around
from tests.support import assert_close, inputs, layer, make_net, write

PAIRS = "width: [10, 30] height: [20, 4.5]"
WITHOUT_GRADIENT = ["PriorBoxClustered"]
FORWARD_CASES = [Case("PriorBoxClustered", [(1, 1, 2, 2)] * 2, f"prior_box_param {{ {PAIRS} }}")]
IMAGE = 100, 200
SOURCE = inputs(x=(1, 1, 2, 1), image=(1, 1, *IMAGE))


def priors(options, kind="PriorBox", **arguments):
    text = SOURCE + layer(kind, "x image", "y", f"prior_box_param {{ {options} }}")
    return make_net(text, **arguments).forward()["y"][0, 0].reshape(-1, 4)


def test_faceboxes_repeats_its_small_priors():
    expected = []
    for y in 25, 75:
        for side, shifts in (31, [-16, -8, 0, 8]), (63, [-16, 0]), (127, [0]):
            expected += boxes_around(np.add(y, shifts), np.add(100, shifts), [(side, side)], IMAGE)
    assert_close(priors("min_size: [32, 64, 128]", fork="faceboxes"), expected)


def lowered(sizes, centres):
    return [box for ys in centres for s in sizes for box in boxes_around(ys, [100], [s], IMAGE)]


def test_textboxes_adds_lower_copies_keeps_fractions_and_clips():
    expected = lowered([(10.5, 10.5), (21, 5.25)], [(25, 50), (75, 100)])
    found = priors("min_size: 10.5 aspect_ratio: 4 flip: false", fork="textboxes")
    assert_close(found, np.clip(expected, 0, 1))


@pytest.mark.parametrize("fork", [None, "textboxes"])
def test_denser_priors_lie_on_the_cells_lower_edge_whatever_the_offset(fork):
    found = priors(
        "min_size: 10.5 offset: 0.2 denser_prior_boxes: true step_h: 50 step_w: 500", fork=fork
    )
    assert_close(found, lowered([(10, 10)], [(10, 50), (60, 100)]))


@pytest.mark.parametrize("kind", ["PriorBox", "PriorBoxClustered"])
def test_width_and_height_give_a_prior_for_each_pair(device, kind):
    assert_close(priors(PAIRS, kind), boxes_around([25, 75], [100], [(10, 20), (30, 4.5)], IMAGE))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("PriorBox", f"{PAIRS} min_size: 2", "remove min_size"),
        ("PriorBox", "width: 2", "has 1 and 0"),
        ("PriorBoxClustered", "min_size: 2", "has 0 and 0"),
        ("PriorBoxClustered", "width: 0 height: 1", "positive"),
    ],
)
def test_sizes_that_do_not_add_up_are_refused(kind, options, message):
    with pytest.raises(DefinitionError, match=message):
        priors(options, kind)


def detector(counts):
    """Two heads, which predict for so many priors a cell."""
    text = SOURCE
    for head, (sizes, count) in enumerate(zip(["[32, 64, 128]", "256"], counts, strict=True)):
        text += layer("PriorBox", "x image", f"p{head}", f"prior_box_param {{ min_size: {sizes} }}")
        for name, each in ("loc", 4), ("conf", 2):
            options = f"convolution_param {{ num_output: {count * each} kernel_size: 1 }}"
            text += layer("Convolution", "x", f"{name}_map{head}", options, f"{name}{head}")
            text += layer("Flatten", f"{name}_map{head}", f"{name}{head}")
    text += layer("Concat", "loc0 loc1", "loc") + layer("Concat", "conf0 conf1", "conf")
    text += layer("Concat", "p0 p1", "p", "concat_param { axis: 2 }")
    options = "detection_output_param { num_classes: 2 }"
    return text + layer("DetectionOutput", "loc conf p", "y", options)


@pytest.mark.parametrize(("counts", "side"), [((3, 1), 256), ((21, 1), 255), ((6, 2), 200)])
def test_the_location_convolutions_tell_the_fork_of_every_head(capfd, counts, side):
    x1, _, x2, _ = make_net(detector(counts)).forward(blobs=["p1"])["p1"][0, 0, :4]
    assert (x2 - x1) * IMAGE[1] == pytest.approx(side)
    assert ("has its meaning in the fork" in capfd.readouterr().err) == (counts != (3, 1))


def test_priors_that_do_not_fit_name_the_forks():
    with pytest.raises(ShapeError, match="-fork faceboxes or -fork textboxes"):
        make_net(detector((21, 1)), fork="ssd")


POLYGONS = """detection_output_param {
  num_classes: 2 use_polygon: true code_type: CENTER_SIZE confidence_threshold: 0.1 }"""


def test_each_detection_carries_the_polygon_of_its_prior(random):
    corners = np.array([[0, 0, 0.4, 0.2], [0, 0, 0.4, 0.21], [0.5, 0.5, 0.6, 0.9]])
    offsets = random.uniform(-0.3, 0.3, (3, 12))
    given = {"conf": [[0, 0.5, 0, 0.7, 0, 0.9]], "p": [[corners.ravel(), [0.1, 0.3, 0.2, 0.2] * 3]]}
    y = forward("DetectionOutput", POLYGONS, loc=offsets.reshape(1, -1), **given)
    plain = POLYGONS.replace("true", "false")
    boxes = forward("DetectionOutput", plain, loc=offsets[:, :4].reshape(1, -1), **given)
    assert_close(y[..., :7], boxes)
    for row, prior in zip(y[0, 0], [2, 1], strict=True):
        x1, y1, x2, y2 = corners[prior]
        moves = offsets[prior, 4:].reshape(4, 2) * [0.1 * (x2 - x1), 0.3 * (y2 - y1)]
        assert_close(row[7:].reshape(4, 2), np.add([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], moves))
    given["conf"] = np.zeros((1, 6))
    none = forward("DetectionOutput", POLYGONS, loc=offsets.reshape(1, -1), **given)
    assert none.tolist() == [[[[0] + [-1] * 14]]]


def test_polygons_are_refused_where_they_are_not_defined():
    text = inputs(loc=(1, 12), conf=(1, 2), p=(1, 2, 4))
    text += layer("DetectionOutput", "loc conf p", "y", POLYGONS)
    with pytest.raises(DefinitionError, match="use_polygon needs"):
        make_net(text.replace("CENTER_SIZE", "CORNER"))
    with pytest.raises(ExportError, match="use_polygon"):
        caffe.export_onnx(write(text), None, "net.onnx")
