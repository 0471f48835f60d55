import re

import pytest

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError
from caffe_facade.formats import unsupported_fields
from caffe_facade.formats.outline import outline
from caffe_facade.proto import caffe_pb2
from tests.support import data_layer, inputs, layer, lenet_solver, make_net, write

INPUT = inputs(x=(2, 3), label=(2,))


def refusal(text, phase=caffe.TRAIN):
    with pytest.raises(DefinitionError) as caught:
        caffe.Net(write(text, "net.prototxt"), phase)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('layer { name: "a"\n type: "CPMData" }', 3, 'OpenPose register_layer("CPMData")'),
        ('layer { type: "Mystery" bottom: "x" }', 2, "Mystery register_layer"),
        ("layer {\n\n inner_distance_param { a: 1 } }", 4, "caffe-windows -plugin options"),
        ("layer { pooling_param {\n torch_pooling: true } }", 3, "torch_pooling NVCaffe"),
        ("layer { pooling_param { kernel_sise: 2 } }", 2, "mean 'kernel_size'"),
        ("layer { relu_param { engine: MKLDNN } }", 2, "Intel CUDNN"),
        ("default_forward_type: DOUBLE", 2, "default_forward_type NVCaffe"),
        (data_layer(options="\ntransform_param { fix_crop: true }"), 3, "fix_crop yjxiong"),
        (data_layer(options="transform_param { resize_param {} }"), 2, "resize_param"),
        ("quantize: true", 2, "quantize jacinto"),
        *(
            (layer("InfogainLoss", "x label", "y", f"loss_param {{\n{option} }}"), 3, words)
            for option, words in [
                ("class_weighting: [1, 2, 3]", "class_weighting SegNet"),
                ("weight_by_label_freqs: true", "weight_by_label_freqs SegNet"),
                ("normalization: PRE_FIXED", "PRE_FIXED"),
            ]
        ),
    ],
)
def test_a_refusal_gives_the_line_the_fork_and_the_remedy(text, line, words):
    message = refusal(INPUT + text)
    assert re.match(rf"net.prototxt:{line}:\d+: ", message)
    assert [word for word in words.split() if word not in message] == []


def test_a_v1_type_of_a_fork_is_named():
    message = refusal('layers { name: "a"\n type: DENSE_IMAGE_DATA }')
    assert message.startswith("net.prototxt:2:2: layer 'a': unknown layer type DENSE_IMAGE_DATA")
    assert "SegNet" in message


def test_the_line_is_that_of_the_namesake_in_this_phase():
    text = "".join(layer("Odd", "", "x", f"include {{ phase: {p} }}") for p in ("TRAIN", "TEST"))
    assert refusal(text, caffe.TEST).startswith("net.prototxt:2:21: ")


def test_what_changes_no_result_is_accepted():
    net = make_net(
        f"default_forward_type: FLOAT {INPUT}"
        + layer("BatchNorm", options="batch_norm_param { engine: CUDNN, eps: 0.5 }")
        + layer("SoftmaxWithLoss", "y label", "loss", "loss_param { weight_by_label_freqs: false }")
        + layer("Odd", options="include { phase: TEST }")
    )
    assert net.layer_dict["batchnorm"].spec.batch_norm_param.eps == 0.5


def test_nvcaffes_float16_runs_in_the_precision_that_is_set_and_says_so(capfd):
    settings = "default_forward_type: FLOAT16 global_grad_scale: 1000 "
    net = make_net(settings + inputs(x=(1,)) + layer("ReLU", options="backward_math: FLOAT16"))
    assert net.forward(x=[2049.5])["y"] == 2049.5  # Float16 has no such number.
    assert capfd.readouterr().err.count("asks for FLOAT16") == 1


def test_a_malformed_file_keeps_the_parsers_error():
    assert refusal("layer { name: 'a' }\nlayer { top: }").startswith("net.prototxt:2:")


def test_a_solver_is_refused_too():
    with pytest.raises(DefinitionError, match=r"^solver.prototxt:2:1: .*larc.*NVCaffe"):
        lenet_solver("\nlarc: true")


@pytest.mark.parametrize("text", [layer("L1Loss"), layer("Odd", options="focal_loss_param {}")])
def test_a_name_that_many_forks_have_is_put_down_to_none(text):
    assert "probably" not in refusal(INPUT + text)


def test_a_net_inside_a_solver_gets_the_solvers_line():
    path = write(f"net_param {{\n{INPUT}{layer('Odd')}}}", "solver.prototxt")
    with pytest.raises(DefinitionError, match=r"^solver.prototxt:3:21: net_param: layer 'odd'"):
        caffe.get_solver(path)


def test_each_fork_field_of_the_shared_options_is_refused_or_known_to_do_nothing():
    # These concern only boxes or label maps, or adjust what a field that is refused turns on.
    idle = {"emit_constraint", "ignore_label", "pre_fixed_normalizer"}
    idle |= {"scale_ratios", "max_distort", "more_fix_crop"}
    stock = {"normalization"}  # Only one of its values is a fork's.
    for group, refused in (
        unsupported_fields.SOURCE_FIELDS | unsupported_fields.LOSS_FIELDS
    ).items():
        fields = caffe_pb2.LayerParameter.DESCRIPTOR.fields_by_name[group].message_type.fields
        assert {field.name for field in fields if field.number > 52100} - idle == set(
            refused
        ) - stock


def test_an_outline_follows_every_form_of_the_syntax():
    text = """a: "}#\\"" 'b' # c {\nd < e: [1, -2.5e+3]; >,\nf: [{ g: X },\n{ g: Y }] h []"""
    root = outline(text)
    assert root.values("a") == ['}#"b']
    assert root.values("d", "e") == ["1", "-2.5e+3"]
    assert [(entry.line, entry.value) for entry in root.find("f", "g")] == [(3, "X"), (4, "Y")]
    assert all(outline(broken).flaw for broken in ("a {", "a: [1", 'a: "b', "a {" * 5000))
