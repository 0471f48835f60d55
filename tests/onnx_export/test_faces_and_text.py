"""The options and meanings that forks add to exported types, and whole readers."""

import pytest

import caffe_facade as caffe
from caffe_facade.errors import ExportError
from tests.onnx_export.support import assert_exports
from tests.support import inputs, layer, with_weights, write

UNIT_ROWS = "inner_product_param { num_output: 4 normalize: true axis: -1 }"
FLAT = "lstm_param { num_output: 3 batch_size: 2 }"


@pytest.mark.parametrize(
    ("kind", "shapes", "tops", "options"),
    [
        ("Normalize", {"x": (2, 3)}, "y norm", ""),
        ("Normalize", {"x": (2, 3, 2, 4)}, "y norm", 'normalize_param { normalize_type: "L1" }'),
        ("InnerProduct", {"x": (2, 3)}, "y", UNIT_ROWS),
        ("InnerProduct", {"x": (2, 5, 3)}, "y", UNIT_ROWS),
        (
            "InnerProduct",
            {"x": (2, 3), "w": (4, 3)},
            "y",
            "inner_product_param { bias_term: false }",
        ),
        ("InnerProduct", {"x": (2, 3), "w": (4, 3, 1)}, "y", ""),
        ("InnerProduct", {"x": (2, 3), "w": (4, 3), "b": (4, 1)}, "y", ""),
        ("Lstm", {"x": (6, 2, 2, 1)}, "y", FLAT),
        ("Lstm", {"x": (6, 4), "cont": (6, 1)}, "y", FLAT),
    ],
)
def test_a_forks_meaning_exports(random, kind, shapes, tops, options):
    text = inputs(**shapes) + layer(kind, " ".join(shapes), tops, options)
    assert_exports(text, random, {name: random.normal(size=s) for name, s in shapes.items()})


def test_normalize_in_place_keeps_its_bottoms_axes(random):
    text = inputs(x=[2, 3]) + layer("TanH") + layer("Normalize", "y", "y", "normalize_param {}")
    report = assert_exports(text, random, {"x": random.normal(size=(2, 3))})
    assert len(report.outputs["y"]) == 2


def test_a_bidirectional_reader_takes_any_batch_and_passes_the_exporters_check(random):
    options = "lstm_param { num_output: 3 }"
    text = (
        inputs(x=[2, 4, 1, 7])
        + layer("Transpose", "x", "steps", "transpose_param { dim: [3, 0, 1, 2] }")
        + layer("Lstm", "steps", "a", options, "a")
        + layer("Reverse", "steps", "back")
        + layer("Lstm", "back", "b", options, "b")
        + layer("Eltwise", "a b", "scores")
        + layer("CTCGreedyDecoder", "scores", "text")
    )
    report = assert_exports(text, random, {"x": random.normal(size=(5, 4, 1, 7))})
    assert report.inputs["x"][0] == "batch"
    caffe.export_onnx(*with_weights(text, random), "checked.onnx")


def test_what_trains_or_scores_is_refused():
    text = inputs(x=[4, 2, 3], label=[2, 2]) + layer("Insanity", options="phase: TRAIN")
    text += layer("CTCGreedyDecoder", "y label", "accuracy")
    with pytest.raises(ExportError, match=r"(?s)slopes are random.*its second bottom"):
        caffe.export_onnx(write(text), None, "net.onnx")
