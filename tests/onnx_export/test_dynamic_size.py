import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import ExportError, ShapeError
from caffe_facade.onnx_export import registry
from tests.onnx_export.cases import Dice, block, draw_arrays
from tests.onnx_export.support import assert_same_results
from tests.onnx_export.test_layers import CASES, ROUNDS
from tests.support import inputs, layer, with_weights, write

ONE_SIZE = "Correlation", "Downsample", "Grid", "Resample", "Unpooling", "Warp"
# The cases of these have no images, or weights that span them. Whole nets below have some.
NO_IMAGES = (
    *("ContinuationIndicator", "CTCGreedyDecoder", "DetectionOutput", "DummyData", "InnerProduct"),
    *("LSTM", "Lstm", "LSTMUnit", "Parameter", "RNN"),
)


def export(text, random, **options):
    files = with_weights(text, random)
    report = caffe.export_onnx(*files, "net.onnx", dynamic_size=True, **{"check": False} | options)
    onnx.checker.check_model("net.onnx", full_check=True)
    return files, report


def assert_takes(text, random, *shapes):
    files, report = export(text, random)
    for shape in shapes:
        assert_same_results(files, {"x": random.normal(size=shape)}, report)
    return report


def conv(bottom, top, **options):
    options = {"num_output": 2, "kernel_size": 3} | options
    return layer("Convolution", bottom, top, block("convolution", **options), top)


def resized(shape, declared, changes):
    """Changes the free ones among the last two axes."""
    moves = [0] * (len(shape) - 2) + changes
    return [
        max(1, n + move) if move and re.search("height|width", str(name)) else n
        for n, name, move in zip(shape, declared, moves[: len(shape)], strict=True)
    ]


@pytest.mark.parametrize("kind", sorted(CASES.keys() - {*ONE_SIZE, *NO_IMAGES}))
def test_a_layer_gives_our_results_at_other_sizes(kind):
    random = np.random.default_rng(list(kind.encode()))
    dice, compared = Dice(random), 0
    wanted = max(1, ROUNDS * CASES[kind](dice, kind).repeats // 3)
    for _ in range(100 * wanted):
        drawn = CASES[kind](dice, kind)
        stated = draw_arrays(drawn, random, 2, 2)
        if all(array.ndim < 4 for array in stated.values()):
            continue
        text = inputs(**{name: array.shape for name, array in stated.items()})
        text += drawn.text or layer(kind, " ".join(stated), drawn.tops, drawn.options)
        print(text)
        try:
            files, report = export(text, random)
        except ExportError as error:
            assert re.search("takes any size, and this one does not|states its top's", str(error))
            continue
        for _ in range(2):
            changes = dice.ints(2, -3, 6)
            shapes = {n: resized(s, report.inputs[n], changes) for n, s in drawn.shapes.items()}
            try:
                arrays = draw_arrays(replace(drawn, shapes=shapes), random, 3, 2)
                assert_same_results(files, arrays, report)
                compared += 1
            except ShapeError:
                pass  # The net itself takes no such size.
        if compared >= 2 * wanted:
            return
    pytest.fail("Too few of its cases take another size.")


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 2, 0), (3, 2, 1), (2, 3, 1), (1, 3, 0)])
def test_pooling_rounds_as_caffe_at_every_remainder(random, method, kernel, stride, pad):
    options = block("pooling", pool=method, kernel_size=kernel, stride=stride, pad=pad)
    text = inputs(x=(1, 2, 3, 3)) + layer("Pooling", options=options)
    assert_takes(text, random, (2, 2, 2, 7), (1, 2, 3, 6), (1, 2, 4, 5))


def test_a_kernel_may_overhang_at_sizes_other_than_the_stated_one(random):
    text = inputs(x=(1, 2, 9, 9)) + conv("x", "y", kernel_size=4, stride=3)
    assert_takes(text, random, (1, 2, 2, 8), (1, 2, 7, 3), (1, 2, 4, 4))


def test_common_layers_need_no_arithmetic_on_sizes(random):
    text = inputs(x=(1, 2, 8, 8)) + conv("x", "a", stride=2, pad=1)
    text += layer("Pooling", "a", "b", block("pooling", kernel_size=3, stride=2))
    text += layer("Pooling", "b", "c", block("pooling", pool="AVE", kernel_size=3, pad=1), "c")
    text += layer("Pooling", "c", "d", block("pooling", pool="AVE", global_pooling=True), "d")
    report = assert_takes(text, random, (3, 2, 21, 14))
    kinds = [node.op_type for node in onnx.load("net.onnx").graph.node]
    assert kinds == ["Conv", "MaxPool", "AveragePool", "GlobalAveragePool"]
    assert report.inputs == {"x": ("batch", 2, "height", "width")}
    assert report.outputs == {"d": ("batch", 2, 1, 1)}


def test_a_map_of_one_pixel_may_grow(random):
    text = inputs(x=(1, 2, 4, 4)) + conv("x", "a", kernel_size=1, stride=32)
    text += layer("Pooling", "a", "y", block("pooling", kernel_size=1))
    assert assert_takes(text, random, (1, 2, 70, 33)).outputs == {"y": ("batch", 2, "?", "?")}


@pytest.mark.parametrize("pads", [{}, {"pad_out_h": True}])
def test_unpooling_follows_the_size(random, pads):
    text = inputs(x=(1, 2, 4 + len(pads), 4))
    text += layer("Pooling", "x", "p mask", block("pooling", kernel_size=2, stride=2))
    text += layer("Upsample", "p mask", "y", block("upsample", scale=2, **pads))
    files, report = export(text, random, check=True)
    assert_same_results(files, {"x": random.normal(size=(2, 2, 6 + len(pads), 10))}, report)


def detector(options, priors):
    def head(name, outputs):
        text = conv("map", name, num_output=outputs, kernel_size=1)
        text += layer("Permute", name, f"{name}_p", block("permute", order=[0, 2, 3, 1]))
        return text + layer("Flatten", f"{name}_p", f"{name}s")

    text = inputs(x=(1, 2, 8, 8)) + layer("Power", "x", "s", block("power", scale=0.2))
    text += conv("s", "map", stride=4, pad=1) + head("loc", 12) + head("conf", 9)
    text += layer(
        "PriorBox", "map x", "priors", block("prior_box", min_size=5, aspect_ratio=2, **priors)
    )
    options = f"detection_output_param {{ num_classes: 3 code_type: CENTER_SIZE {options} }}"
    return text + layer("DetectionOutput", "locs confs priors", "y", options)


@pytest.mark.parametrize(
    ("options", "priors"),
    [
        ("", {}),
        ("keep_top_k: 30 nms_param { nms_threshold: 0.6 top_k: 20 }", {"step": 4, "clip": True}),
        ("keep_top_k: 30 nms_param { nms_threshold: 0.8 eta: 0.9 }", {"img_h": 20, "img_w": 30}),
    ],
)
def test_a_detectors_priors_and_limits_follow_the_size(random, options, priors):
    assert_takes(detector(options, priors), random, (1, 2, 3, 4), (2, 2, 21, 13))


def test_the_check_tries_odd_and_oblong_sizes(random, capfd):
    files = with_weights(inputs(x=(1, 2, 16, 16)) + conv("x", "y"), random)
    flags = "-model", files[0], "-weights", files[1], "-output", "net.onnx", "-dynamic_size"
    assert main(["export_onnx", *flags]) == 0
    found = re.findall(r"y from \d x 2 x (\d+) x (\d+)", capfd.readouterr().out)
    others = {(int(height), int(width)) for height, width in found} - {(16, 16)}
    assert len(others) == 3 and all(height != width for height, width in others)
    assert {height % 2 + width % 2 for height, width in others} == {0, 2}


def test_the_check_finds_the_sizes_of_a_net_that_needs_multiples(random):
    text = inputs(x=(1, 2, 8, 8), half=(1, 2, 4, 4)) + conv("x", "a", stride=8, pad=1)
    text += layer("Upsample", "a", "b", block("upsample", scale=8)) + layer("Eltwise", "x b", "c")
    text += layer("Upsample", "half", "d", block("upsample", scale=2)) + layer("Concat", "c d", "y")
    _, report = export(text, random, check=True)
    sizes = {difference.input_shapes[0][2:] for difference in report.differences}
    assert len(sizes) == 4 and all(side % 8 == 0 for side in itertools.chain(*sizes))
    assert report.inputs["half"] == ("batch", 2, "half_height", "half_width")


def test_the_check_catches_a_converter_that_keeps_the_size(random, monkeypatch):
    monkeypatch.setitem(registry.CONVERTERS, "ReLU", lambda _, x: x.op("Relu").slice(3, 0, 4))
    with pytest.raises(ExportError, match="differ from the net's"):
        export(inputs(x=(1, 2, 4, 4)) + layer("ReLU"), random, check=True)


@pytest.mark.parametrize("kind", ONE_SIZE)
def test_a_layer_that_is_right_at_one_size_is_refused_by_name(kind, random):
    drawn = CASES[kind](Dice(random), kind)
    stated = draw_arrays(drawn, random, 1, 1)
    text = inputs(**{name: array.shape for name, array in stated.items()})
    text += drawn.text or layer(kind, " ".join(stated), drawn.tops, drawn.options)
    with pytest.raises(ExportError, match=rf"(?s)with -dynamic_size:.*layer '{kind.lower()}'"):
        export(text, random)
    assert not Path("net.onnx").exists()


def test_such_a_layer_is_welcome_once_the_size_is_settled(random):
    text = inputs(x=(1, 2, 5, 5)) + layer("Interp", "x", "a", block("interp", height=4, width=4))
    text += layer("Resample", "a", "y", block("resample", height=3, width=6))
    assert_takes(text, random, (2, 2, 7, 9))


def test_an_inner_product_after_a_map_rules_out_other_sizes(random):
    # It would take 7 x 7 too, which is not enough.
    text = inputs(x=(1, 2, 8, 8)) + conv("x", "a", stride=2, pad=1)
    text += layer("InnerProduct", "a", "y", block("inner_product", num_output=2))
    with pytest.raises(ExportError, match=r"any size.*layer 'innerproduct'.*-outputs"):
        export(text, random)
    assert export(text, random, outputs=["a"])[1].outputs == {"a": ("batch", 2, "?", "?")}
    with pytest.raises(ExportError, match="needs an input with a height and a width"):
        caffe.export_onnx(write(inputs(x=(1, 2)) + layer("ReLU")), None, "a", dynamic_size=True)


def test_a_text_reader_keeps_its_height_and_frees_its_width(random, capfd):
    text = inputs(x=(1, 2, 3, 6)) + layer("Permute", "x", "p", block("permute", order=[3, 0, 1, 2]))
    text += layer("Lstm", "p", "h", block("lstm", num_output=3)) + layer("CTCGreedyDecoder", "h")
    assert assert_takes(text, random, (2, 2, 3, 11)).inputs == {"x": ("batch", 2, 3, "width")}
    assert "The height is fixed" in capfd.readouterr().err
