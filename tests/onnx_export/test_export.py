import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import ExportError, FileError, UsageError, WeightsError
from caffe_facade.onnx_export import model
from caffe_facade.onnx_export.registry import CONVERTERS
from tests.onnx_export.support import assert_exports, assert_same_results, run_onnx
from tests.support import ROOT, inputs, layer, with_weights, write

SMALL = (
    inputs(data=(2, 3, 8, 8))
    + layer("Convolution", "data", "conv", "convolution_param { num_output: 12 kernel_size: 3 }")
    + layer("BatchNorm", "conv", "conv")
    + layer("ReLU", "conv", "conv")
    + layer("Pooling", "conv", "pool", "pooling_param { pool: AVE global_pooling: true }")
    + layer("InnerProduct", "pool", "fc", "inner_product_param { num_output: 30 }")
    + layer("Dropout", "fc", "fc")
    + layer("Softmax", "fc", "prob")
)


def command(files, *flags):
    return main(["export_onnx", "-model", files[0], "-weights", files[1], *flags])


def test_the_command_writes_a_model_and_reports_two_batch_sizes(random, capfd):
    assert command(with_weights(SMALL, random), "-output", "a.onnx", "-input_shape", "4,3,9,7") == 0
    out = capfd.readouterr().out
    assert "data: batch x 3 x 9 x 7" in out and "prob: batch x 30" in out
    found = re.findall(r"prob from (\d) x 3 x 9 x 7: (\S+)", out)
    assert [batch for batch, difference in found if float(difference) < 1e-5] == ["4", "5"]
    assert run_onnx("a.onnx", {"data": np.ones((7, 3, 9, 7))})["prob"].shape == (7, 30)


def test_a_chain_in_place_ends_in_the_blobs_name(random):
    assert_exports(SMALL, random)
    makers = {node.output[0]: node.op_type for node in onnx.load("net.onnx").graph.node}
    named = [makers[name] for name in ("conv", "pool", "fc", "prob")]
    assert named == ["Relu", "GlobalAveragePool", "Gemm", "Softmax"]


def test_names_stay_apart_when_blobs_look_like_inner_values(random):
    text = inputs(x=(2, 3)) + layer("Swish", "x", "a/Sigmoid", name="a")
    text += layer("Swish", "a/Sigmoid", "a/Mul", name="a") + layer("Dropout", "a/Mul", "y")
    assert_exports(text, random, {"x": random.normal(size=(3, 3))})


@pytest.mark.parametrize("order", [[1, 0], [2, 1, 0]])
def test_channels_are_shuffled_wherever_the_batch_has_gone(random, order):
    text = inputs(x=(4, 6, 3)) + layer("Permute", "x", "p", f"permute_param {{ order: {order} }}")
    text += layer("ShuffleChannel", "p", "y", "shuffle_channel_param { group: 2 }")
    assert_exports(text, random, {"x": random.normal(size=(8, 6, 3))})


def test_an_input_that_is_changed_in_place_gives_an_output_of_another_name():
    caffe.export_onnx(write(inputs(x=(1, 2)) + layer("ReLU", "x", "x")), None, "net.onnx")
    assert run_onnx("net.onnx", {"x": [[-1, 2]]})["x_out"].tolist() == [[0, 2]]


@pytest.mark.parametrize(
    "layers",
    [
        layer("Flatten", "t", "f") + layer("ReLU", "f", "f") + layer("Power", "t", "y"),
        layer("Split", "t", "a b") + layer("ReLU", "a", "a"),
        layer("Exp", "x", "e") + layer("Eltwise", "t e", "t"),
        layer("MVN", "t", "t"),
    ],
    ids=["flatten", "split", "sum", "mvn"],
)
def test_layers_in_place_have_caffes_side_effects(layers, random):
    text = inputs(x=(2, 3, 4)) + layer("TanH", "x", "t") + layers
    assert_exports(text, random, {"x": random.normal(size=(5, 3, 4))})


def test_shared_weights_are_stored_once(random):
    options = 'param { name: "w" } inner_product_param { num_output: 4 bias_term: false }'
    text = inputs(x=(1, 4)) + layer("InnerProduct", "x", "h", options, "first")
    text += layer("InnerProduct", "h", "y", options, "second")
    assert_exports(text, random, {"x": random.normal(size=(2, 4))})
    assert len(onnx.load("net.onnx").graph.initializer) == 1


def test_a_batch_that_the_net_spells_out_stays_fixed_with_a_warning(random, capfd):
    text = inputs(x=(2, 6)) + layer("Reshape", options="reshape_param { shape { dim: [2, 2, 3] } }")
    report = caffe.export_onnx(write(text), None, "net.onnx")
    assert report.inputs == {"x": (2, 6)} and len(report.differences) == 1
    assert re.search("batch size is fixed.*layer 'reshape'", capfd.readouterr().err)


def test_a_batch_may_be_cut_in_halves(random):
    text = inputs(x=(2, 3)) + layer("Slice", "x", "a b", "slice_param { axis: 0 }")
    report = assert_exports(text, random, {"x": random.normal(size=(6, 3))})
    assert report.inputs == {"x": ("batch", 3)} and report.outputs["a"] == ("?", 3)


def test_layers_after_a_filter_follow_its_count(random):
    text = inputs(x=(2, 3, 2), keep=(2,)) + layer("Filter", "x keep", "kept")
    text += layer("Flatten", "kept", "y", "flatten_param { axis: 0 end_axis: 1 }")
    arrays = {"x": random.normal(size=(4, 3, 2)), "keep": np.array([1, 0, 1, 1])}
    assert assert_exports(text, random, arrays).outputs == {"y": ("?", 2)}


def test_memory_data_becomes_an_input():
    options = "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 2 }"
    text = layer("MemoryData", "", "x label", options) + layer("AbsVal")
    assert caffe.export_onnx(write(text), None, "net.onnx").inputs == {"x": ("batch", 1, 1, 2)}
    assert run_onnx("net.onnx", {"x": [[[[-3, 4]]]]})["y"].tolist() == [[[[3, 4]]]]


def test_the_check_draws_valid_indices_and_restarts_sequences(random):
    text = inputs(words=(3, 3), cont=(3, 3)) + layer("Reshape", "words", "w", SAME_SHAPE)
    text += layer("Embed", "w", "x", "embed_param { input_dim: 5 num_output: 2 }")
    text += layer("LSTM", "x cont", "y", "recurrent_param { num_output: 4 }")
    report = caffe.export_onnx(*with_weights(text, random), "net.onnx", tolerance=1e-5)
    assert report.outputs == {"y": ("steps", "batch", 4)}
    assert report.differences[1].input_shapes == ((4, 4), (4, 4))


SAME_SHAPE = "reshape_param { shape { dim: [0, 0] } }"


def test_regions_are_counted_apart_from_images():
    options = "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.25 }"
    text = inputs(x=(1, 2, 6, 6), rois=(1, 5)) + layer("ROIPooling", "x rois", "y", options)
    report = caffe.export_onnx(write(text), None, "net.onnx")
    assert report.outputs == {"y": ("rois_batch", 2, 2, 2)} and report.difference == 0


def test_a_rounding_error_before_a_choice_does_not_fail_the_check(monkeypatch):
    text = inputs(x=(1, 4)) + layer("Power", "x", "one", "power_param { scale: 0 shift: 1 }")
    text += layer("Threshold", "one", "y", "threshold_param { threshold: 1 }")
    monkeypatch.setitem(CONVERTERS, "Power", lambda site, x: x * 0.0 + 1.000001)
    assert 0 < caffe.export_onnx(write(text), None, "net.onnx").difference < 2e-6
    monkeypatch.setitem(CONVERTERS, "Power", lambda site, x: x * 0.0 + 1.1)
    with pytest.raises(ExportError, match=r"one from 1 x 4: 1\.0e-01"):
        caffe.export_onnx(write(text), None, "net.onnx")


@pytest.mark.parametrize("max_inside", [model.MAX_INSIDE, 0], ids=["small", "large"])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda site, x: x.op("Softmax") * 1.01, r"by more than 0\.001.*\n  prob from 2 x 3 x 8"),
        (lambda site, x: x.op("Log"), "prob from 2 x 3 x 8 x 8: inf"),
        (lambda site, x: x.op("Softmax").slice(0, 0, 2), r":\n  prob from 3 x 3 x 8 x 8: inf"),
        (lambda site, x: x.op("Unheard"), "ONNX Runtime cannot run the model"),
    ],
    ids=["values", "nan", "other-batch", "invalid"],
)
def test_a_wrong_model_is_not_written(wrong, message, max_inside, random, monkeypatch):
    files = with_weights(SMALL, random)
    write("older", "net.onnx")
    before = set(os.listdir())
    monkeypatch.setitem(CONVERTERS, "Softmax", wrong)
    monkeypatch.setattr(model, "MAX_INSIDE", max_inside)
    with pytest.raises(ExportError, match=message):
        caffe.export_onnx(*files, "net.onnx")
    assert set(os.listdir()) == before and Path("net.onnx").read_text() == "older"


def test_an_output_with_no_finite_value_does_not_count_as_agreement():
    text = inputs(x=(1, 3)) + layer("Log", options="log_param { shift: -5 }")
    report = caffe.export_onnx(write(text), None, "net.onnx")
    assert np.isnan(report.difference) and "y from 1 x 3: not compared" in str(report)


def test_the_check_can_be_loosened_or_left_out(random, monkeypatch, capfd):
    files = with_weights(SMALL, random)
    monkeypatch.setitem(CONVERTERS, "Softmax", lambda site, x: x.op("Softmax") * 1.01)
    assert command(files, "-output", "a.onnx") == 1
    assert command(files, "-output", "a.onnx", "-tolerance", "0.02") == 0
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert command(files, "-output", "b.onnx") == 1
    assert "pip install 'caffe_facade[onnx]'" in capfd.readouterr().err
    assert command(files, "-output", "b.onnx", "-nocheck") == 0
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_weights_that_do_not_fit_go_to_a_file_beside_the_model(random, monkeypatch):
    files = with_weights(SMALL, random)
    monkeypatch.setattr(model, "MAX_INSIDE", 1000)
    os.mkdir("out")
    report = caffe.export_onnx(*files, "out/net.onnx")
    assert report.files == sorted(Path("out").iterdir()) and report.difference < 1e-5
    assert report.files[0].stat().st_size < 4 * (12 * 27 + 12 * 30)
    os.rename("out", "moved")
    arrays = {"data": random.normal(size=(3, 3, 8, 8))}
    assert_same_results(files, arrays, report, "moved/net.onnx")


def test_layers_that_the_weights_miss_are_named(random, capfd):
    _, weights = with_weights(SMALL, random)
    caffe.export_onnx(write(SMALL.replace('"innerproduct"', '"new"')), weights, "net.onnx")
    assert "net.caffemodel has no weights for 'new'. " in capfd.readouterr().err
    with pytest.raises(WeightsError, match="belongs to another net"):
        caffe.export_onnx(write(inputs(x=(1, 2)) + layer("Scale")), weights, "net.onnx")


def test_all_that_cannot_be_exported_is_named_at_once():
    text = layer("Data", "", "x label", 'data_param { source: "absent" }') + layer("Novel")
    text += layer("Dropout", "y", "y", "phase: TRAIN") + layer("ReLU", "y", "y")
    text += layer("Dropout", "y", "y", "dropout_param { sample_weights_test: true }", "bayes")
    text += layer("Python", "y", "z") + layer("SoftmaxWithLoss", "z label", "loss")
    text += layer("DummyData", "", "d", 'dummy_data_param { data_filler { type: "gaussian" } }')
    text += layer("Accuracy", "z label", "a", "include { phase: TRAIN }")
    with pytest.raises(ExportError) as caught:
        caffe.export_onnx(write(text), None, "net.onnx")
    named = re.findall(r"layer '(\w+)'", str(caught.value))
    assert named == ["data", "novel", "dropout", "bayes", "python", "softmaxwithloss", "dummydata"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"output": "net.caffemodel"}, UsageError, "a file that the export reads"),
        ({"output": "absent/net.onnx"}, FileError, "Cannot write absent"),
        ({"output": "."}, FileError, "Cannot write"),
        ({"weights": "absent"}, FileError, "Cannot read absent"),
        ({"input_shape": {"x": (1, 2)}}, UsageError, r"'x', but the inputs are \['data'\]"),
        ({"input_shape": (1, 3, -8, 8)}, UsageError, "positive integers"),
        ({"input_shape": "1,3,8,8"}, UsageError, "positive integers"),
        ({"tolerance": float("nan")}, UsageError, "tolerance is nan"),
        ({"model": "shapeless"}, UsageError, "-input_shape x="),
        ({"model": "idle"}, ExportError, "computes no output"),
    ],
)
def test_a_bad_argument_is_explained_and_changes_nothing(arguments, error, message, random):
    model, weights = with_weights(SMALL, random)
    write(layer("Input", "", "x") + layer("ReLU"), "shapeless")
    write(inputs(x=(1,)), "idle")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(error, match=message):
        caffe.export_onnx(**{"model": model, "weights": weights, "output": "net.onnx"} | arguments)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["lenet", "cifar10_full", "googlenet"])
def test_a_bundled_model_exports(name):
    text = (ROOT / "models" / name / "deploy.prototxt").read_text().replace("dim: 224", "dim: 80")
    assert caffe.export_onnx(write(text), None, "net.onnx").difference < 1e-4


def test_an_input_with_no_shape_takes_the_one_that_is_given():
    net = write('input: "x"' + layer("ReLU"))
    with pytest.raises(UsageError, match="-input_shape x="):
        caffe.export_onnx(net, None, "net.onnx")
    caffe.export_onnx(net, None, "net.onnx", (1, 2))
    assert run_onnx("net.onnx", {"x": np.array([[-1, 2]])})["y"].tolist() == [[0, 2]]
