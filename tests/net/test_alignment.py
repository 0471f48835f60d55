import re

import numpy as np
import pytest

import caffe_facade as caffe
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
