import os
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.errors import DefinitionError, UsageError
from caffe_facade.formats.definitions import read_net
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import data_layer, inputs, layer, make_net, write, write_lmdb

TEXT = '# Größe\nname: "a"\nlayer {\n  top: "é b"  # "it\n}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\r\n\r\n"])
def test_a_prototxt_survives_any_editor(encoding, end):
    Path("net").write_bytes(f"\ufeff{TEXT}".replace("\n", end).replace("  ", "\t").encode(encoding))
    assert read_net("net") == text_format.Parse(TEXT, NetParameter())


def test_joined_files_may_each_have_a_byte_order_mark():
    Path("net").write_bytes(2 * "layer {}\r\n".encode("utf-8-sig") + b"\x1a")
    assert len(read_net("net").layer) == 2


@pytest.mark.parametrize(
    ("comment", "encoding"), [("Größe", "cp1252"), ("表示", "shift_jis"), ("卷积", "gbk")]
)
def test_a_legacy_code_page_matters_only_in_a_string(comment, encoding, capsys):
    Path("net").write_bytes(f'# "{comment}"\nname: "a"'.encode(encoding))
    assert (read_net("net").name, capsys.readouterr().err) == ("a", "")
    Path("net").write_bytes(f'\nname: "{comment}"'.encode(encoding))
    read_net("net")
    assert "net:2: this string is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ('layer { tpo: "a" }', "2:9", "Did you mean 'top'?"),
        ('layer { nmae: "a" }\nlayer {', "2:9", "Did you mean 'name'?"),
        ("layer { pooling_param {\n\tpool: AVG } }", "3:2", "Did you mean 'AVE'?"),
        ("layer { include { phase: train } }", "2:19", "Did you mean 'TRAIN'?"),
        ('layer { include { phase: "TEST" } }', "2:19", "phase: TEST without quotes"),
        ('layer { type: "Relu" }', "2:9", "Did you mean 'ReLU'?"),
        ('layer { type: "Conv" }', "2:9", "Did you mean 'Convolution'?"),
        ("layer { type: ReLU }", "2:15", "double quotes"),
        ('layer { bottom: "data"\n bottom: "dta" }', "3:2", "Did you mean 'data'?"),
        ("layer {\nlayer { }", "3:1", "outside the `layer` of line 2"),
        ("layer { stride: 1 pooling_param {} }", "2:9", "inside pooling_param"),
        ("layer { }}", "2:10", "closes nothing"),
        ('layer { name: "a top: "b" }\nlayer {}', "2:25", "no closing quote"),
        ("layer { name: \u201ca\u201d }", "2:15", "straight"),
        (r'name: "C:\users"', "2:7", "write / instead"),
        ("default_forward_type: FLOAT\nlayer { top: }", "3:14", "top needs a value"),
        ("input_dim: 1.5\nnmae: 1", "2:12", "integer: 1.5"),
    ],
)
def test_an_error_gives_its_place_and_the_likely_fix(text, place, words):
    Path("net").write_text(inputs(data=(1,)) + text, "utf-16", newline="\r\n")
    with pytest.raises(DefinitionError, match=f"^net:{place}: ") as caught:
        caffe.Net("net", caffe.TEST)
    assert words in str(caught.value)


def test_a_name_that_is_like_none_gets_no_suggestion():
    with pytest.raises(DefinitionError) as caught:
        make_net("layer { xyzzy: 1 }")
    assert "Did you mean" not in str(caught.value)


def test_a_script_gets_the_nearest_blob_or_layer():
    net = make_net(inputs(data=(1,)))
    with pytest.raises(UsageError, match="Did you mean 'data'"):
        net.forward(blobs=["Data"])
    with pytest.raises(UsageError, match="Did you mean 'input'"):
        net.forward(end="inptu")


def test_an_error_does_not_quote_a_long_line():
    with pytest.raises(DefinitionError) as caught:
        read_net(write("layer {} " * 500 + "input_dim: " + "x" * 5000))
    assert len(str(caught.value)) < 600


def test_every_spelling_of_a_net_gives_what_protobufs_parser_reads():
    text = r"""
        name: 'a' "\t\"\\\101\x41\303\251" # Strings in a row are joined.
            'é#';
        input_dim: [] input_dim: [1, -2 , 0x1f, # A comment.
            010], input_dim: 5
        layer: [{ top: ["a", 'b' 'c'] }, < phase: 1 propagate_down: [t, False, 1] >] layer: []
        layer { loss_weight: [1.5f, -inf, .5, 2e-3, 1e39] relu_param: {}; include < phase: TEST > }
    """
    assert read_net(write(text)) == text_format.Parse(text, NetParameter())


@pytest.mark.parametrize(
    "text",
    [
        *("input_dim 1", "input_dim: [1,]", "input_dim: [1 2]", "input_dim: [1,,2]"),
        *("input_dim: 2147483648", 'input_dim: "1"', "input_dim: {}", "input_dim: 1,,"),
        *('name: ["a"]', 'name: "a" name: "b"', r'name: "\x"', "force_backward: 2"),
        *('reduce_buckets: "3 layer {}', "reduce_buckets: ]"),
        *("layer { >", "layer: 1", "layer [{} {}]", "state {} state {}", "state { phase: 7 }"),
    ],
)
def test_what_protobufs_parser_refuses_is_refused(text):
    with pytest.raises(text_format.ParseError):
        text_format.Parse(text, NetParameter())
    with pytest.raises(DefinitionError, match=r"^net:2:\d+: "):
        read_net(write(f"layer {{}}\n{text}\n", "net"))


def test_an_unknown_escape_keeps_its_backslash():
    assert read_net(write(r'name: "data\lists\8"')).name == r"data\lists\8"


def octal(content):
    return "".join(f"\\{byte:o}" for byte in content)


def dense(name, bottom="x"):
    return layer("InnerProduct", bottom, name, "inner_product_param { num_output: 1 }", name)


FIRST, SECOND = "вход".encode("cp1251"), "слой".encode("cp1251")


def test_a_legacy_name_is_the_same_in_every_spelling_and_differs_from_others(capsys):
    hexadecimal = "".join(f"\\x{byte:x}" for byte in FIRST)
    text = inputs(x=(1, 1)) + dense(octal(FIRST)) + dense(octal(SECOND), hexadecimal)
    Path("net").write_bytes((text + dense("y", "RAW")).encode().replace(b"RAW", SECOND))
    assert len(caffe.Net("net", caffe.TEST).params) == 3
    assert capsys.readouterr().err.count("net:2: this string is not UTF-8") == 1


@pytest.mark.parametrize("is_replaced", [False, True], ids=["from Caffe", "with U+FFFD"])
def test_weights_find_a_layer_with_a_legacy_name(is_replaced):
    name = FIRST.decode(errors="replace").encode() if is_replaced else FIRST
    saved, placeholder = NetParameter(), "?" * len(name)
    blobs = saved.layer.add(name=placeholder).blobs
    blobs.add(shape={"dim": [1, 1]}, data=[3])
    blobs.add(shape={"dim": [1]}, data=[4])
    Path("weights").write_bytes(saved.SerializeToString().replace(placeholder.encode(), name))
    path = write(inputs(x=(1, 1)) + dense(octal(FIRST)))
    net = caffe.Net(path, caffe.TEST)
    net.copy_from("weights", strict=True)
    assert [top.item() for top in net.forward(x=[[2]]).values()] == [10]
    assert main(["check", "-model", path, "-weights", "weights"]) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_legacy_path_finds_its_file():
    os.mkdir(FIRST)
    write_lmdb("db", np.full((1, 1, 1, 1), 7, np.uint8), [0])
    os.rename(b"db", FIRST + b"/db")
    mean = caffe.io.array_to_blobproto(np.full((1, 1, 1, 1), 2.0))
    Path(os.fsdecode(SECOND)).write_bytes(mean.SerializeToString())
    options = f'transform_param {{ mean_file: "{octal(SECOND)}" }}'
    assert make_net(data_layer(f"{octal(FIRST)}/db", 1, options)).forward()["data"].item() == 5


def test_an_upgrade_keeps_the_bytes_of_strings():
    text = f'name: "{octal(FIRST + "é".encode())}' + r'\\xception"' + "\n"
    assert main(["upgrade_net_proto_text", write(text), "new"]) == 0
    assert Path("new").read_text() == text


def test_an_input_with_no_shape_is_named_if_a_layer_needs_it():
    with pytest.raises(DefinitionError, match=r"input 'x' has no shape.*input_shape"):
        make_net('input: "x"' + layer("ReLU"))
    assert make_net('input: "x" input: "idle"' + inputs(x=(2,)) + layer("ReLU")).inputs == ["x"]
