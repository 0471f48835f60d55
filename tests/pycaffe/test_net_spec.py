import copy
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from caffe_facade.net_spec import NetSpec, to_proto
from caffe_facade.net_spec import layers as L
from caffe_facade.net_spec import params as P
from caffe_facade.proto.caffe_pb2 import NetParameter


def parsed(text):
    return text_format.Parse(text, NetParameter())


def test_options_find_their_messages_and_blobs_their_names():
    n = NetSpec()
    n.data, n["label"] = L.Data(
        source=Path("db"), backend=P.Data.LMDB, transform_param={"mean_value": [1, 2]}, ntop=2
    )
    hidden = L.InnerProduct(n.data, num_output=3, param=[{"lr_mult": 2}, {}], name="fc")
    n.relu = L.ReLU(hidden, in_place=True, include={"phase": "TEST"})
    n.quiet = L.Silence(n.relu, n.label, ntop=0)
    assert n.to_proto() == parsed("""
        layer { name: "data" type: "Data" top: "data" top: "label"
          transform_param { mean_value: [1, 2] } data_param { source: "db" backend: LMDB } }
        layer { name: "fc" type: "InnerProduct" bottom: "data" top: "InnerProduct1"
          param { lr_mult: 2 } param {} inner_product_param { num_output: 3 } }
        layer { name: "relu" type: "ReLU" bottom: "InnerProduct1" top: "InnerProduct1"
          include { phase: TEST } }
        layer { name: "quiet" type: "Silence" bottom: "InnerProduct1" bottom: "label" }""")


def test_unnamed_layers_are_numbered_depth_first():
    data = L.Input()
    total = L.Eltwise(L.TanH(L.ReLU(data)), L.ReLU(data))
    names = [layer.name for layer in to_proto(total, data).layer]
    assert names == ["Input1", "ReLU1", "TanH1", "ReLU2", "Eltwise1"]
    assert total.to_proto() == to_proto(total)


def test_python_2_arithmetic_and_numpy_values_are_taken():
    top = L.Convolution(
        num_output=64 / 2,
        kernel_size=np.array([3, 5]),
        pad=np.int64(1),
        stride=(1, 2.0),
        dilation=[],
        group=True,
        bias_term=np.False_,
        weight_filler={"std": np.float32(0.5)},
    )
    assert top.to_proto() == parsed("""
        layer { name: "Convolution1" type: "Convolution" top: "Convolution1" convolution_param {
          num_output: 32 kernel_size: [3, 5] pad: 1 stride: [1, 2] group: 1 bias_term: false
          weight_filler { std: 0.5 } } }""")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"pad": 1.5}, TypeError),
        ({"pad": "1"}, TypeError),
        ({"pad": -1}, ValueError),
        ({"pool": "MIN"}, ValueError),
        ({"padding": 1}, AttributeError),
        ({"pooling_param": {"padding": 1}}, AttributeError),
    ],
)
def test_a_bad_option_names_its_layer(options, error):
    with pytest.raises(error, match="layer 'Pooling1'"):
        L.Pooling(**options).to_proto()


def test_a_bottom_must_be_a_top():
    with pytest.raises(TypeError, match="Input 0 of ReLU"):
        L.ReLU("data")


def test_a_spec_can_be_listed_edited_and_copied():
    n = NetSpec()
    n.a, n.b, n.c = L.Input(), L.Input(), L.Input()
    n.d = L.ReLU(n.a)
    del n["b"], n.c
    n.update("d", {"negative_slope": 0.5})
    assert (n.keys(), n.vals(), "a" in n, hasattr(n, "b")) == (["a", "d"], [n.a, n.d], True, False)
    assert copy.deepcopy(n).to_proto().layer[1].relu_param.negative_slope == 0.5
    with pytest.raises(KeyError):
        _ = n.b


def test_depth_is_not_limited_by_recursion():
    top = L.Input()
    for _ in range(3000):
        top = L.Eltwise(top, top)
    assert len(top.to_proto().layer) == 3001


def test_a_root_folder_given_as_a_path_keeps_its_slash():
    top = L.ImageData(source=Path("list"), root_folder=Path("images/"))
    options = top.to_proto().layer[0].image_data_param
    assert (options.source, options.root_folder) == ("list", "images/")
