"""The `fold` command, which shares its nets with the tests of the exporter's folding."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.deploy.affine import Chain
from caffe_facade.errors import DefinitionError, ExportError, FileError, UsageError
from caffe_facade.folding import writing
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.onnx_export.cases import block
from tests.onnx_export.folding_nets import IMAGES, NETS, conv, norm
from tests.onnx_export.support import run_caffe
from tests.support import assert_close, inputs, layer, with_weights, write

NEW = "new.prototxt", "new.caffemodel"
SIMPLE = conv() + norm()


def folded():
    return text_format.Parse(Path(NEW[0]).read_text(), NetParameter())


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_folds(text, random, shape=(3, 4, 3, 3), **options):
    files, arrays = with_weights(text, random), {"x": random.normal(size=shape)}
    report = caffe.fold(*files, "new", **options)
    caffe.Net(*NEW, caffe.TEST, strict=True)
    expected, found = run_caffe(files, arrays), run_caffe(NEW, arrays)
    assert list(found) == list(expected)
    for name in expected:
        assert_close(found[name], expected[name])
    return report


@pytest.mark.parametrize("name", NETS)
def test_the_new_files_give_the_same_outputs_with_fewer_layers(name, random):
    text, types, _ = NETS[name]
    assert assert_folds(IMAGES + text, random).difference < 1e-5
    assert " ".join(spec.type for spec in folded().layer) == f"Input {types}"


def test_the_command_says_what_it_could_not_fold(random, capfd):
    text = IMAGES + SIMPLE + layer("ReLU", "y", "r") + norm("r")
    text += layer("BatchNorm", "r", "r", block("batch_norm", use_global_stats=False), "live")
    text += layer("Dropout", "r", "r", block("dropout", sample_weights_test=True)) + conv("r", "z")
    model, weights = with_weights(text, random)
    assert main(["fold", "-model", model, "-weights", weights, "-output", "new"]) == 0
    out = capfd.readouterr().out
    assert "Wrote new.prototxt and new.caffemodel\nLayers folded or removed: 3\n" in out
    assert "'norm_r': now a Scale, as it follows no convolution" in out
    assert "'live': kept, as it uses each batch's own statistics" in out
    assert "'dropout': kept, as it drops at random" in out


@pytest.mark.parametrize(
    "head",
    [
        'input: "x"\ninput_dim: 2\ninput_dim: 4\ninput_dim: 3\ninput_dim: 3\n',
        'input: "x"\ninput_shape {\n  dim: 2\n  dim: 4\n  dim: 3\n  dim: 3\n}\n',
    ],
)
def test_input_fields_stay_as_they_were(head, random):
    assert_folds(head + SIMPLE, random)
    assert Path(NEW[0]).read_text().startswith(head + 'layer {\n  name: "conv_y"')


def test_memory_data_stays(random):
    options = block("memory_data", batch_size=2, channels=4, height=3, width=3)
    text = layer("MemoryData", "", "x label", options) + SIMPLE
    caffe.fold(*with_weights(text, random), "new")
    assert folded().layer[0] == text_format.Parse(text, NetParameter()).layer[0]


def test_the_files_hold_the_test_phase_and_nothing_of_ours(random):
    text = IMAGES + conv(top="a", pad=2) + layer("Crop", "a x", "b", 'fork: "hed"')
    text += layer("AutoCrop", "a x", "c", "include { phase: TEST }")
    text += layer("Python", "c", "d", "include { phase: TRAIN }")
    caffe.fold(*with_weights(text, random), "new")
    crops = [(spec.type, spec.crop_param.offset) for spec in folded().layer[2:]]
    assert crops == [("Crop", [2, 2])] * 2
    assert not re.search("fork|phase|include", Path(NEW[0]).read_text())
    saved = NetParameter.FromString(Path(NEW[1]).read_bytes())
    fields = {field.name for spec in saved.layer for field, _ in spec.ListFields()}
    assert fields == {"name", "type", "bottom", "top", "blobs"}


def test_a_forks_own_spelling_is_kept(random):
    text = inputs(x=(1, 2, 3, 4, 4)) + layer(
        "Pooling", options=block("pooling", kernel_size=[1, 2, 2])
    )
    assert_folds(text, random, (1, 2, 3, 4, 4))
    assert re.findall(r"kernel_size: (\d)", Path(NEW[0]).read_text()) == ["1", "2", "2"]


def test_a_meaning_that_only_we_can_state_is_reported(random):
    text = IMAGES + layer("Normalize", options='fork: "windows"')
    ((name, remark),) = assert_folds(text, random).remarks
    assert name == "normalize" and "'windows'" in remark


def test_a_registered_layer_keeps_its_block(random):
    @caffe.register_layer("Times")
    class Times(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            top[0].data[...] = bottom[0].data * self.options["times_param"]["by"]

    options = "times_param { by: 3 mode: FAST }"
    assert_folds(IMAGES + SIMPLE + layer("Times", "y", "z", options), random)
    assert options in Path(NEW[0]).read_text() and "own_options" not in Path(NEW[0]).read_text()


def test_a_layer_that_onnx_lacks_is_no_obstacle(random):
    text = inputs(x=(1, 4, 3, 3), info=(1, 3)) + conv(top="s", num_output=2) + norm("s")
    options = block("proposal", ratio=1, scale=2, min_size=1)
    text += conv(top="d") + layer("Proposal", "s d info", "rois", options)
    report = caffe.fold(*with_weights(text, random), "new")
    assert report.removed == ["norm_s", "scale_s"] and report.difference < 1e-5


def test_an_unknown_layer_can_be_cut_off(random):
    _, weights = with_weights(IMAGES + SIMPLE, random)
    model = write(IMAGES + SIMPLE + layer("Novel", "y", "z", "novel_param { depth: 1 }"))
    with pytest.raises(DefinitionError, match="unknown layer type 'Novel'"):
        caffe.fold(model, weights, "new")
    caffe.fold(model, weights, "new", (1, 4, 5, 6), outputs=["y"])
    assert caffe.Net(*NEW, caffe.TEST).forward()["y"].shape == (1, 4, 5, 6)


def test_names_stay_text(random):
    text = (IMAGES + SIMPLE).replace('"y"', r'"é \" }\n strides: "')
    assert_folds(text, random)


@pytest.mark.parametrize(
    ("output", "error"),
    [("net", UsageError), ("absent/new", FileError), ("./", FileError), ("folder", FileError)],
)
def test_a_bad_output_changes_nothing(output, error, random):
    files = with_weights(IMAGES + SIMPLE, random)
    os.mkdir("folder.caffemodel")
    before = contents()
    with pytest.raises(error):
        caffe.fold(*files, output)
    assert contents() == before


def test_a_wrong_fold_is_not_written(random, monkeypatch):
    files = with_weights(IMAGES + SIMPLE, random)
    write("older", NEW[0])
    before = contents()
    monkeypatch.setattr(Chain, "folded_arrays", lambda _: [np.ones((4, 4, 1, 1)), np.ones(4)])
    with pytest.raises(ExportError, match="folded net's results differ"):
        caffe.fold(*files, "new")
    assert contents() == before
    assert caffe.fold(*files, "new", check=False).difference is None


@pytest.mark.parametrize("older", [NEW, ()])
def test_if_the_second_file_fails_the_first_is_taken_back(older, random, monkeypatch):
    def publish(draft, target):
        if target.suffix == ".caffemodel":
            raise PermissionError(13, "Permission denied")
        draft.replace(target)

    files = with_weights(IMAGES + SIMPLE, random)
    for name in older:
        write("older", name)
    before = contents()
    monkeypatch.setattr(writing, "publish", publish)
    with pytest.raises(FileError, match=r"new\.caffemodel: Permission denied"):
        caffe.fold(*files, "new")
    assert contents() == before


def test_a_fold_never_runs_a_layer_that_writes_a_file():
    output = layer("HDF5Output", "x y", "", 'hdf5_output_param { file_name: "kept.h5" }')
    write("mine", "kept.h5")
    with pytest.raises(ExportError, match="HDF5Output"):
        caffe.fold(write(inputs(x=(1, 1)) + layer("ReLU") + output), None, "folded")
    assert Path("kept.h5").read_text() == "mine"
