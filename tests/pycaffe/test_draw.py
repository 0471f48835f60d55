import os
from pathlib import Path

import pydot
import pytest
from google.protobuf import text_format

from caffe_facade import TEST, TRAIN, draw
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import inputs, layer, write

pytestmark = pytest.mark.filterwarnings("ignore:::pydot.dot_parser")


def arrows(text, **options):
    """Pairs of the first lines of labels, read back from the Graphviz source."""
    source = draw.draw_net(text_format.Parse(text, NetParameter()), "LR", "dot", **options)
    (graph,) = pydot.graph_from_dot_data(source.decode())
    names = {n.get_name(): n.get("label")[1:-1].split("\\n")[0] for n in graph.get_nodes()}
    return sorted((names[e.get_source()], names[e.get_destination()]) for e in graph.get_edges())


def test_layers_in_place_stand_in_line_and_any_name_is_safe():
    text = 'name: "graph {"' + inputs(x=[1]) + layer("Bias", "x", "a:b", name="a:b")
    text += layer("ReLU", "a:b", "a:b", name=r"<\"|") + layer("Exp", "a:b", "node")
    odd = r"<\"|"
    expected = [("input", "x"), ("x", "a:b"), ("a:b", odd), (odd, "exp"), ("exp", "node")]
    assert arrows(text) == sorted(expected)


def test_a_phase_keeps_the_layers_that_may_run_in_it():
    rules = {
        "a": "include { phase: TRAIN }",
        "b": "exclude { phase: TRAIN }",
        "c": 'include { stage: "s" }',
        "d": 'exclude { phase: TEST stage: "s" }',
    }
    text = "".join(layer("Data", "", "x", rule, name) for name, rule in rules.items())
    for phase, names in (None, "abcd"), (TRAIN, "acd"), (TEST, "bcd"):
        assert arrows(text, phase=phase) == [(name, "x") for name in names]


def test_a_label_gives_the_window_and_the_rates():
    options = "param { lr_mult: 0.01 } convolution_param { kernel_h: 1 kernel_w: 7 stride: 2 }"
    (spec,) = text_format.Parse(layer("Convolution", options=options), NetParameter()).layer
    assert draw.get_layer_label(spec, "TB", display_lrm=True) == (
        r'"convolution\n(Convolution)\nkernel size: 1x7, stride: 2, lr mult: 0.01, 1"'
    )


def test_a_label_tells_the_layers_of_different_stages_apart():
    text = layer("Data", "", "x", 'include { phase: TEST stage: "val" }')
    (spec,) = text_format.Parse(text, NetParameter()).layer
    assert draw.get_layer_label(spec, "LR") == r'"data\n(Data)\nTEST\nstage: val"'


def test_a_file_needs_an_extension():
    with pytest.raises(ValueError, match="net needs an extension"):
        draw.draw_net_to_file(NetParameter(), "net")


def test_graphvizs_warnings_are_passed_on(monkeypatch, capsys):
    os.chmod(write("#!/bin/sh\necho picture; echo 'graph is too large' >&2", "dot"), 0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert draw.draw_net(NetParameter(), "LR") == b"picture\n"
    assert "Graphviz: graph is too large" in capsys.readouterr().err
