import re

import numpy as np
import onnx
import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import DefinitionError, ExportError, UsageError
from tests.onnx_export.support import run_onnx
from tests.support import assert_close, inputs, layer, make_net, with_weights, write

X = np.array([[-1.0, 2.0]])
DOUBLE = inputs(x=(1, 2)) + layer("Power", "x", "a", "power_param { scale: 2 }", "double")


def exported(text, outputs, arrays=None, **options):
    caffe.export_onnx(write(text), None, "net.onnx", outputs=outputs, **options)
    onnx.checker.check_model("net.onnx", full_check=True)
    return {name: y.tolist() for name, y in run_onnx("net.onnx", arrays or {"x": X}).items()}


def test_outputs_come_in_the_given_order_though_others_read_them():
    text = (
        DOUBLE + layer("AbsVal", "a", "b") + layer("ReLU", "a", "c") + layer("Silence", "b c", "")
    )
    flags = "-model", write(text), "-output", "net.onnx", "-outputs", "c,a,b,a"
    assert main(["export_onnx", *flags]) == 0
    results = [(name, y.tolist()) for name, y in run_onnx("net.onnx", {"x": X}).items()]
    assert results == [("c", [[0, 4]]), ("a", [[-2, 4]]), ("b", [[2, 4]])]
    with pytest.raises(ExportError, match=r"no output.*-outputs"):
        exported(text, None)


def test_a_blob_is_what_a_forward_pass_leaves_in_it():
    assert exported(DOUBLE + layer("ReLU", "a", "a") + layer("Exp", "a"), "a") == {"a": [[0, 4]]}
    # A Flatten shares its bottom's memory.
    text = DOUBLE + layer("Flatten", "a", "f") + layer("ReLU", "f", "f") + layer("Power", "a", "y")
    assert exported(text, ["y", "a"]) == {"y": [[0, 4]], "a": [[0, 4]]}


def test_an_input_can_be_an_output():
    assert exported(DOUBLE, ["x", "a"]) == {"x_out": [[-1, 2]], "a": [[-2, 4]]}
    assert exported(DOUBLE, ["x"]) == {"x_out": [[-1, 2]]}


def test_inputs_that_are_not_needed_go_and_do_not_pass_their_shapes_on():
    text = inputs(unused=(1, 5), x=(1, 2)) + layer("Input", "", "shapeless") + layer("ReLU")
    assert exported(text, ["y"], input_shape=(1, 7)) == {"y": [[0, 2]]}


def test_later_layers_may_be_unknown_in_type_or_in_fields():
    text = DOUBLE + layer("Novel", "a", "b", "novel_param { depth: 3 }") + layer("Python", "b", "c")
    assert exported(text + layer("ReLU", "a", "d", "relu_param { odd: 1 }"), "a") == {
        "a": [[-2, 4]]
    }
    with pytest.raises(DefinitionError, match="no field named 'odd'"):
        exported(text + layer("ReLU", "a", "d", "relu_param { odd: 1 }"), "d")


def test_a_refusal_names_outputs_that_work():
    text = DOUBLE + layer("Novel", "a x", "b", "novel_param { depth: 3 }") + layer("ReLU", "b", "c")
    text += layer("AbsVal", "x", "d")
    with pytest.raises(ExportError, match=r"'novel'.*unknown") as caught:
        exported(text, None)
    names = re.search(r"-outputs (\S+)", str(caught.value))[1].split(",")
    assert exported(text, names) == {"a": [[-2, 4]], "d": [[1, 2]]}


@pytest.mark.parametrize(("name", "hint"), [("aa", "'aa'"), ("double", r"a layer.*\['a'\]")])
def test_a_name_that_is_no_blob_is_explained(name, hint):
    with pytest.raises(UsageError, match=hint):
        exported(DOUBLE, [name])


def test_an_output_is_not_folded_away(random, capfd):
    text = inputs(x=(1, 2)) + layer(
        "InnerProduct", "x", "a", "inner_product_param { num_output: 3 }"
    )
    files = with_weights(text + layer("BatchNorm", "a", "b") + layer("Scale", "b", "c"), random)
    caffe.export_onnx(*files, "net.onnx", outputs=["a", "b"])
    assert "no layer of" not in capfd.readouterr().err
    expected = caffe.Net(*files, caffe.TEST).forward(["a", "b"], x=X)
    for name, values in run_onnx("net.onnx", {"x": X}).items():
        assert_close(values, expected[name])


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_a_kept_layer_gets_a_parameter_that_was_saved_under_a_layer_left_out(save):
    options = 'param { name: "w" } inner_product_param { num_output: 1 bias_term: false }'
    owner = inputs(x=(1, 1)) + layer("InnerProduct", "x", "a", options, "a")
    both = owner + layer("InnerProduct", "x", "b", options, "b")
    net = make_net(owner if save == "save" else both)
    net.params["a"][0].data[...] = 3
    getattr(net, save)("weights")
    caffe.export_onnx(write(both), "weights", "net.onnx", outputs=["b"])
    assert run_onnx("net.onnx", {"x": [[2]]})["b"] == 6


def test_a_kept_layer_gets_its_own_weights_though_one_left_out_has_its_name():
    options = "inner_product_param { num_output: 1 bias_term: false }"
    text = inputs(x=(1, 1)) + layer("InnerProduct", "x", "a", options)
    text += layer("InnerProduct", "a", "b", options)
    net = make_net(text)
    net.layers[1].blobs[0].data[...], net.layers[2].blobs[0].data[...] = 3, 5
    net.save("weights")
    caffe.export_onnx(write(text), "weights", "net.onnx", outputs=["a"])
    assert run_onnx("net.onnx", {"x": [[2]]})["a"] == 6


def test_a_blob_with_no_name_can_be_inside_a_model_but_not_an_output():
    text = inputs(x=(1, 1)) + 'layer { name: "r" type: "ReLU" bottom: "x" top: "" }'
    with pytest.raises(ExportError, match="has no name"):
        caffe.export_onnx(write(text), None, "net.onnx")
    text += 'layer { name: "t" type: "AbsVal" bottom: "" top: "y\\033" }'
    assert "\033" not in str(caffe.export_onnx(write(text), None, "net.onnx"))
