from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from caffe_facade.errors import DefinitionError
from caffe_facade.formats.definitions import read_net
from caffe_facade.proto.caffe_pb2 import NetParameter
from tests.support import inputs, layer, make_net, write


def assert_reads_as(old, current):
    assert read_net(write(old)) == text_format.Parse(current, NetParameter())


def test_v1_layers_get_named_types_and_a_param_for_each_blob():
    assert_reads_as(
        """layers { name: "d" type: DATA top: "x" include { phase: TEST }
             data_param { source: "db" scale: 0.5 mirror: true } }
           layers { type: INNER_PRODUCT bottom: "x" top: "y" param: "w" blobs_lr: [1, 2]
             weight_decay: 0 blob_share_mode: PERMISSIVE inner_product_param { num_output: 3 } }
           layers { type: SOFTMAX_LOSS loss_weight: 2 loss_param {} }""",
        """layer { name: "d" type: "Data" top: "x" include { phase: TEST }
             data_param { source: "db" } transform_param { scale: 0.5 mirror: true } }
           layer { type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 }
             param { name: "w" lr_mult: 1 decay_mult: 0 share_mode: PERMISSIVE }
             param { lr_mult: 2 } }
           layer { type: "SoftmaxWithLoss" loss_weight: 2 loss_param {} }""",
    )


def test_v0_options_are_sorted_into_messages_and_padding_layers_absorbed():
    assert_reads_as(
        """layers { layer { type: "images" source: "l" cropsize: 9 shuffle_images: true } top: "x" }
           layers { layer { type: "padding" pad: 2 } bottom: "x" top: "p" }
           layers { layer { name: "c" type: "conv" kernelsize: 5 biasterm: false blobs_lr: 3
             weight_filler { std: 2 } } bottom: "p" top: "p" }
           layers { layer { type: "pool" pool: AVE stride: 2 } bottom: "p" top: "y" }""",
        """layer { type: "ImageData" top: "x" image_data_param { source: "l" shuffle: true }
             transform_param { crop_size: 9 } }
           layer { name: "c" type: "Convolution" bottom: "x" top: "p" param { lr_mult: 3 }
             convolution_param { kernel_size: 5 pad: 2 bias_term: false weight_filler { std: 2 } } }
           layer { type: "Pooling" bottom: "p" top: "y" pooling_param { pool: AVE stride: 2 } }""",
    )


def test_a_v0_option_that_the_type_lacks_is_dropped_with_a_warning(capsys):
    old = 'layers { layer { name: "r" type: "relu" stride: 2 } }'
    assert_reads_as(old, 'layer { name: "r" type: "ReLU" }')
    assert "layer 'r' (relu) has no use for stride" in capsys.readouterr().err


@pytest.mark.parametrize("given", [2, 3])
def test_exactly_three_batch_norm_params_are_frozen(given):
    net = read_net(write(layer("BatchNorm", options="param { lr_mult: 2 }" * given)))
    assert {spec.lr_mult for spec in net.layer[0].param} == {0 if given == 3 else 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('layer { name: "new" } layers { type: RELU }', "mixes `layer` entries .'new'"),
        ('input: "x" input_dim: [1, 2]', "four input_dim"),
        (
            'layers { layer { name: "pad" type: "padding" } bottom: "x" top: "p" }'
            'layers { layer { name: "r" type: "relu" } bottom: "p" }',
            "padding layer 'pad' feeds layer 'r'",
        ),
    ],
)
def test_a_definition_that_cannot_be_upgraded_is_refused(text, message):
    with pytest.raises(DefinitionError, match=f"old: .*{message}"):
        read_net(write(text, "old"))


@pytest.mark.parametrize(
    ("theirs", "plain"),
    [
        ("layer { loss_weight: - # note\n .5f }", "layer { loss_weight: -0.5 }"),
        ("force_backward: 0x1 state { phase: 01 }", "force_backward: true state { phase: TEST }"),
        (r'name: "a\? - 01 \\? \ud83d\ude00"', 'name: "a? - 01 \\\\? \U0001f600"'),
        (
            "layer { loss_weight: [1e-05, 1.05] } # it's - \n",
            "layer { loss_weight: [.00001, 1.05] }",
        ),
    ],
)
def test_spellings_of_the_cpp_parser_are_taken(theirs, plain):
    assert_reads_as(theirs, plain)


@pytest.mark.parametrize("version", [0, 1])
def test_old_caffemodels_load_whatever_other_layers_they_hold(version):
    saved = NetParameter()
    saved.layers.add().layer.type = "of_a_fork"
    entry = saved.layers.add()
    old = entry if version else entry.layer
    old.name = "fc"
    old.blobs.add(num=1, channels=1, height=1, width=2, data=[1, 2])
    old.blobs.add(num=1, channels=1, height=1, width=1, data=[3])
    Path("old").write_bytes(saved.SerializeToString())
    product = layer("InnerProduct", options="inner_product_param { num_output: 1 }", name="fc")
    net = make_net(inputs(x=(1, 2)) + product, weights="old")
    assert net.forward(x=np.array([[10, 100]]))["y"].item() == 213
