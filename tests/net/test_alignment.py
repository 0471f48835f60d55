import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import io
from caffe_facade.errors import ShapeError
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import inputs, layer, make_net

DATA = inputs(data=(1, 1, 32, 32))


def conv(bottom, top, options, kind="Convolution"):
    return layer(kind, bottom, top, f"convolution_param {{ num_output: 1 {options} }}", top)


def pool(bottom, top):
    return layer("Pooling", bottom, top, "pooling_param { kernel_size: 2 stride: 2 }", top)


def crop(bottoms, options="", top="crop"):
    return layer("Crop", bottoms, top, options and f"crop_param {{ {options} }}", top)


def upsampled(bottom, top, factor):
    return conv(bottom, top, f"kernel_size: {2 * factor} stride: {factor}", "Deconvolution")


@pytest.fixture
def shifts(capsys):
    """Builds a net, and gives the shift that each warning states, by its layer's name."""

    def build(text):
        make_net(text, caffe.TEST)
        found = re.findall(
            r"^W.*layer '(\w+)'.* shifted by (.+?)\. ", capsys.readouterr().err, re.M
        )
        return dict(found)

    return build


def test_each_side_output_of_hed_is_told_the_offset_that_its_fork_finds(shifts):
    text = DATA + conv("data", "c0", "kernel_size: 3 pad: 35") + crop("c0 data", top="side0")
    for n in range(1, 5):
        text += pool(f"c{n - 1}", f"p{n}") + conv(f"p{n}", f"c{n}", "kernel_size: 3 pad: 1")
        text += layer("ReLU", f"c{n}", f"c{n}") + upsampled(f"c{n}", f"up{n}", 2**n)
        text += crop(f"up{n} data", top=f"side{n}")
    assert list(shifts(text).values()) == ["34", "35", "36", "38", "42"]


@pytest.mark.parametrize("has_offsets", [False, True])
def test_fcn_16s_is_silent_with_its_published_offsets_and_is_told_them_without(shifts, has_offsets):
    text = DATA + conv("data", "p0", "kernel_size: 3 pad: 100")
    text += "".join(pool(f"p{n}", f"p{n + 1}") for n in range(5))
    text += conv("p5", "fc", "kernel_size: 7") + layer("Dropout", "fc", "fc")
    text += upsampled("fc", "up2", 2) + crop("p4 up2", "offset: 5" * has_offsets, "skip")
    text += layer("Eltwise", "up2 skip", "fused") + upsampled("fused", "up16", 16)
    text += crop("up16 data", "offset: 27" * has_offsets, "score")
    assert shifts(text) == ({} if has_offsets else {"skip": "5", "score": "27"})


@pytest.mark.parametrize(
    "between",
    [
        layer("BatchNorm", "a", "a") + layer("Scale", "a", "a") + layer("PReLU", "a", "b"),
        layer("Concat", "a a", "b"),
        layer("Eltwise", "a a", "b"),
        layer("LRN", "a", "c") + layer("Softmax", "c", "b"),
        conv("a", "b", "kernel_size: 3 dilation: 2 pad: 2"),
    ],
)
def test_a_shift_is_followed_through_layers_that_move_nothing(shifts, between):
    text = DATA + conv("data", "a", "kernel_size: 1 pad: 3") + between
    assert shifts(text + crop("b data", "axis: 2")) == {"crop": "3"}


def test_an_image_and_its_labels_count_as_aligned(shifts):
    text = inputs(data=(1, 3, 8, 8), label=(1, 1, 8, 8))
    text += conv("data", "a", "kernel_size: 1 pad: 2")
    assert shifts(text + crop("a label")) == {"crop": "2"}


def test_the_offsets_that_are_suggested_give_the_input_back(shifts, random):
    text = DATA + conv("data", "a", "kernel_size: 1 pad_h: 2 pad_w: 5 weight_filler { value: 1 }")
    offsets = shifts(text + crop("a data"))["crop"]
    image = random.random((1, 1, 32, 32), np.float32)
    net = make_net(text + crop("a data", f"offset: {offsets}"))
    np.testing.assert_array_equal(net.forward(data=image)["crop"], image)


@pytest.mark.parametrize(
    "text",
    [
        DATA + conv("data", "a", "kernel_size: 3 pad: 1") + crop("a data"),
        DATA + conv("data", "a", "kernel_size: 3 pad: 9") + crop("a data", "offset: 0"),
        DATA + conv("data", "a", "kernel_size: 2 pad: 1") + crop("a data"),
        inputs(data=(1, 1, 7, 7))
        + pool("data", "p")
        + conv("p", "a", "kernel_size: 2 stride: 2", "Deconvolution")
        + crop("a data"),
        inputs(a=(1, 1, 9, 9), size=(1, 1, 4, 4)) + crop("a size"),
        inputs(a=(4, 6), size=(4, 2)) + crop("a size", "axis: 1"),
        DATA + pool("data", "p") + crop("data p"),
    ],
    ids=["aligned", "meant", "half", "rounded up", "unrelated", "matrix", "other scale"],
)
def test_a_crop_that_no_offset_would_improve_is_silent(shifts, text):
    assert shifts(text) == {}


def copy(bottom, top, pads):
    """Pads an image with zeros."""
    return conv(bottom, top, f"kernel_size: 1 {pads} weight_filler {{ value: 1 }}")


PADDED = DATA + copy("data", "a", "pad_h: 2 pad_w: 5")
V1_PADDED = """
input: "data" input_dim: [1, 1, 32, 32]
layers { name: "a" type: CONVOLUTION bottom: "data" top: "a"
  convolution_param { num_output: 1 kernel_size: 1 pad: 3 weight_filler { value: 1 } } }
layers { name: "crop" type: CROP bottom: "a" bottom: "data" top: "crop" }
"""


def auto_crop(bottoms, top="crop"):
    return layer("AutoCrop", bottoms, top, name=top)


def crop_center(bottom, top, margins):
    return layer("CropCenter", bottom, top, f"crop_center_param {{ crop_size: {margins} }}")


@pytest.mark.parametrize(
    ("text", "fork"),
    [
        (PADDED + crop("a data"), "hed"),
        (PADDED + crop("a data", "axis: 1"), "rcf"),
        (PADDED + auto_crop("a data"), None),
        (V1_PADDED, None),
        (PADDED + crop_center("a", "b", [0, 0, 1, 3]) + auto_crop("b data"), None),
        (PADDED + copy("a", "b", "pad: 4") + crop("b a", top="c") + crop("c data"), "hed"),
    ],
    ids=["hed", "rcf", "AutoCrop", "V1", "after CropCenter", "after another"],
)
def test_a_crop_that_aligns_itself_gives_the_input_back(capsys, random, text, fork):
    net = make_net(text, caffe.TEST, fork=fork)
    assert "shifted by" not in capsys.readouterr().err
    for each in net, pickle.loads(pickle.dumps(net)):
        for shape in (1, 1, 32, 32), (2, 1, 5, 7):
            image = random.random(shape, np.float32)
            each.blobs["data"].reshape(*shape)
            np.testing.assert_array_equal(each.forward(data=image)["crop"], image)


def test_the_side_outputs_of_rcf_get_the_offsets_that_its_authors_state():
    text = DATA + conv("data", "p0", "kernel_size: 3 pad: 1")
    for n in 1, 2, 3:
        text += pool(f"p{n - 1}", f"p{n}") + upsampled(f"p{n}", f"up{n}", 2**n)
    text += layer("Pooling", "p3", "p4", "pooling_param { kernel_size: 2 }")
    text += conv("p4", "c4", "kernel_size: 3 pad: 2 dilation: 2") + upsampled("c4", "up4", 8)
    net = make_net(text + "".join(auto_crop(f"up{n} data", f"side{n}") for n in range(1, 5)))
    assert [net.layer_dict[f"side{n}"].offsets for n in range(1, 5)] == [
        [n, n] for n in (1, 2, 4, 0)
    ]


def test_only_the_first_bottom_of_a_layer_is_followed():
    text = DATA + copy("data", "a", "pad: 3") + copy("a", "b", "") + copy("b", "c", "")
    text += conv("data", "other", "kernel_size: 1 pad: 4") + layer(
        "Input", "", "size", "input_param { shape { dim: [1, 1, 38, 38] } }", "size"
    )
    text += crop("other size", "offset: 0", "d") + layer("Eltwise", "c d", "e")
    assert make_net(text + auto_crop("e data")).layer_dict["crop"].offsets == [3, 3]


def test_a_stated_offset_holds_in_a_fork():
    net = make_net(PADDED + crop("a data", "offset: 0"), fork="hed")
    top = net.forward(data=np.ones((1, 1, 32, 32)))["crop"][0, 0]
    np.testing.assert_array_equal(top, np.pad(np.ones((30, 27)), [(2, 0), (5, 0)]))


def test_weights_that_were_trained_by_hed_make_a_crop_align_itself(capsys):
    saved = NetParameter()
    saved.layer.add(name="reader", type="ImageLabelmapData")
    weights = saved.layer.add(name="a", type="Convolution").blobs
    weights.extend(io.array_to_blobproto(x) for x in (np.ones((1, 1, 1, 1)), np.zeros(1)))
    Path("hed.caffemodel").write_bytes(saved.SerializeToString())
    net = make_net(PADDED + crop("a data"), caffe.TEST, weights="hed.caffemodel")
    assert net.forward(data=np.ones((1, 1, 32, 32)))["crop"].all()
    assert "'hed', as the weights hold" in capsys.readouterr().err


def test_the_warning_names_the_fork(capsys):
    make_net(PADDED + crop("a data"))
    assert "-fork hed" in capsys.readouterr().err


def test_a_crop_of_bare_inputs_has_its_shape():
    net = make_net(inputs(a=(2, 3, 9, 9), size=(1, 1, 4, 5)) + auto_crop("a size"))
    assert net.blobs["crop"].shape == (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (upsampled("data", "a", 2), "equal scales"),
        (layer("Interp", "data", "a", "interp_param { height: 40 width: 40 }"), "one blob"),
        (conv("data", "a", "kernel_size: 2 pad: 1"), r"\[0.5, 0.5\], which must be whole"),
        (
            copy("data", "p", "pad: 3")
            + layer("Input", "", "size", "input_param { shape { dim: [1, 1, 33, 33] } }", "size")
            + crop("p size", "offset: 4", "a"),
            r"\[-1.0, -1.0\], which must be",
        ),
    ],
)
def test_a_crop_that_cannot_align_itself_says_why(between, cause):
    with pytest.raises(ShapeError, match=f"layer 'crop'.*{cause}.*offset: N"):
        make_net(DATA + between + auto_crop("a data"))
