from pathlib import Path

import pytest
from google.protobuf import text_format

import caffe_facade as caffe
from caffe_facade.errors import DefinitionError, UsageError
from caffe_facade.formats.definitions import read_net
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import inputs, make_net, write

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


def test_names_in_a_legacy_code_page_never_merge():
    text = 'input: "{}"\ninput: "{}"'
    Path("net").write_bytes(text.format("вход", "слой").encode("cp1251"))
    with pytest.raises(DefinitionError, match=r"net:2: .* cannot be told from another in line 1"):
        read_net("net")
