from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import (
    DataError,
    DefinitionError,
    FileError,
    ShapeError,
    UsageError,
    WeightsError,
)
from caffe_facade.net.net import executor_of
from tests.support import inputs, layer, make_net, write

X = inputs(x=(2, 4, 5, 5), label=(3,))


def convolution(options, extra="", top="y"):
    return layer(
        "Convolution", "x", top, f"convolution_param {{ num_output: 2 {options} }} {extra}"
    )


@pytest.mark.parametrize(
    ("definition", "kind", "cause"),
    [
        (layer("ReLU", "z"), DefinitionError, "unknown bottom blob 'z'"),
        (layer("Convoluton"), DefinitionError, "Did you mean 'Convolution'"),
        (layer("ReLU", "x", "label"), DefinitionError, "'label' is already made"),
        (layer("ReLU", "x label"), DefinitionError, "2 bottom blobs, but takes 1"),
        (layer("ReLU", options="loss_weight: [1, 2]"), DefinitionError, "loss_weight 2 times"),
        (layer("ReLU", options="param {}"), DefinitionError, "1 `param` entries for 0"),
        (layer("ReLU", options="include {} exclude {}"), DefinitionError, "not both"),
        (layer("Softmax", options="softmax_param { axis: 4 }"), ShapeError, "axis 4"),
        (layer("SoftmaxWithLoss", "x label"), ShapeError, r"need 50 labels.*\(3,\)"),
        (layer("Pooling"), DefinitionError, "kernel_size is 0"),
        (
            layer("Pooling", options="pooling_param { kernel_size: 2 pad: 2 }"),
            DefinitionError,
            "pad",
        ),
        (layer("Dropout", options="dropout_param { dropout_ratio: 1 }"), DefinitionError, "ratio"),
        (convolution(""), DefinitionError, "needs a kernel_size"),
        (convolution("kernel_size: 6"), ShapeError, r"\(6, 6\).*\(5, 5\)"),
        (convolution("kernel_size: 1 stride: 0"), DefinitionError, "stride is 0"),
        (convolution("kernel_size: 1 group: 3"), ShapeError, "group is 3"),
        (convolution("kernel_size: 1 pad: 1000000"), ShapeError, "too large"),
        (convolution('kernel_size: 1 weight_filler { type: "he" }'), DefinitionError, "'he'"),
    ],
)
def test_a_bad_layer_is_reported_with_its_file_name_and_cause(definition, kind, cause):
    name = definition.split('"')[1]
    with pytest.raises(kind, match=rf"^bad.prototxt(:2:\d+)?: layer '{name}'.*{cause}"):
        caffe.Net(write(X + definition, "bad.prototxt"), caffe.TRAIN)


def test_a_syntax_error_gives_its_line_and_column():
    with pytest.raises(DefinitionError, match=r"^bad.prototxt:3:3: .*'nmae'. Did you mean 'name'"):
        caffe.Net(write('\nlayer {\n  nmae: "a"\n}', "bad.prototxt"), caffe.TEST)


def test_a_missing_file_is_named():
    with pytest.raises(FileError, match=r"Cannot read nowhere\.prototxt: No such file"):
        caffe.Net("nowhere.prototxt", caffe.TEST)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_definition_saved_on_windows_loads(encoding):
    Path("net").write_text("# Größe\n" + X, encoding, newline="\r\n")
    assert caffe.Net("net", caffe.TEST).inputs == ["x", "label"]


def test_a_net_recovers_from_a_reshape_that_does_not_fit(device):
    net = make_net(inputs(x=(1, 4, 5, 5)) + convolution("kernel_size: 5 bias_filler { value: 2 }"))
    net.forward()
    net.blobs["x"].reshape(1, 3, 5, 5)
    with pytest.raises(ShapeError, match=r"layer 'convolution'.*4 channels.*\(1, 3, 5, 5\)"):
        net.forward()
    net.blobs["x"].reshape(1, 4, 5, 5)
    assert net.forward()["y"].ravel().tolist() == [2, 2]


def test_a_shrunken_parameter_is_never_read_past_its_end():
    net = make_net(inputs(x=(1, 4, 5, 5)) + convolution("kernel_size: 5"))
    net.forward()
    net.params["convolution"][0].reshape(1)
    with pytest.raises(WeightsError, match=r"needs \[\(2, 4, 5, 5\)"):
        net.forward()


def test_bad_arguments_to_a_pass_say_what_is_wanted():
    net = make_net(inputs(x=(2, 3)) + layer("ReLU"))
    with pytest.raises(ShapeError, match=r"'x': its shape is \(2, 3\), but it was given \(2, 4\)"):
        net.forward(x=np.zeros((2, 4)))
    with pytest.raises(UsageError, match=r"inputs are \['x'\], not \['data'\]"):
        net.forward(data=np.zeros((2, 3)))
    with pytest.raises(UsageError, match="no layer 'fc7'"):
        net.forward(end="fc7")


def test_a_net_needs_a_phase():
    path = write(X)
    caffe.Net(path, caffe.TEST).save("weights")
    for arguments, keywords in ([], {}), (["weights"], {}), ([], {"weights": "weights"}):
        with pytest.raises(UsageError, match="needs a phase"):
            caffe.Net(path, *arguments, **keywords)


def test_backward_refuses_an_input_reshaped_since_the_forward_pass(device):
    net = make_net("force_backward: true " + inputs(x=[1]) + layer("ReLU"))
    net.forward(x=[1])
    net.blobs["x"].reshape(2)
    net.reshape()
    with pytest.raises(UsageError, match=r"'x'.*from \(1,\) to \(2,\).*forward"):
        net.backward()
    net.forward(x=[-1, 1])
    assert net.backward(y=[3, 3])["x"].tolist() == [0, 3]


@pytest.mark.gpu
def test_copying_a_view_to_the_host_reports_a_bad_label():
    caffe.set_mode_gpu()
    net = make_net(inputs(x=(1, 2), label=[1]) + layer("SoftmaxWithLoss", "x label"))
    view = net.blobs["y"].data_view
    net.blobs["label"].data[...] = 5
    executor_of(net).forward()  # As in a solver's step, which does not wait for the result.
    with pytest.raises(DataError, match="label 5 is out of range"):
        view.to_numpy()
