"""The files are put together byte by byte, since our schema cannot say what a fork's does."""

from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import WeightsError
from caffe_facade.proto.caffe_pb2 import BlobProto, NetParameter
from tests.support import assert_close, inputs, layer, make_net

PRODUCT = inputs(x=(1, 2)) + layer(
    "InnerProduct", options="inner_product_param { num_output: 1 bias_term: false }", name="ip"
)
NORM = inputs(x=(1, 2, 1, 1)) + layer(
    "BatchNorm", options="batch_norm_param { scale_bias: true eps: 1 }", name="bn"
)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def blob(values):
    return caffe.io.array_to_blobproto(np.array(values)).SerializeToString()


def raw_blob(code, content):
    return field(7, field(1, bytes([1, 2]))) + field(10, code) + field(12, content)


def save(name, kind, *blobs, settings=b""):
    content = field(1, name) + field(2, kind) + b"".join(field(7, b) for b in blobs) + settings
    Path("weights").write_bytes(field(100, content))
    return "weights"


def loaded(definition=PRODUCT, name="ip"):
    return [b.data.tolist() for b in make_net(definition, weights="weights").params[name]]


NOT_A_MESSAGE = b"\xff\xff\xff"


@pytest.mark.parametrize(
    "settings",
    [
        field(145, 1) + field(148, 2),  # NVCaffe's enums, where master has messages.
        field(145, field(1, b"out/features_")),  # A string, where master has a BlobShape.
        field(143, NOT_A_MESSAGE),
    ],
)
def test_a_forks_settings_are_not_read(settings):
    save(b"ip", b"InnerProduct", blob([[2, 3]]), settings=settings)
    assert loaded() == [[[2, 3]]]


@pytest.mark.parametrize(
    "entry",
    [
        field(4, b"ip") + field(5, 99) + field(6, blob([[2, 3]])) + field(41, NOT_A_MESSAGE),
        field(1, field(1, b"ip") + field(5, NOT_A_MESSAGE) + field(50, blob([[2, 3]]))),
    ],
    ids=["V1", "V0"],
)
def test_nor_are_they_in_the_old_formats(entry):
    Path("weights").write_bytes(field(2, entry) + field(2, field(4, b"\xe9") + field(5, 98)))
    assert loaded() == [[[2, 3]]]


@pytest.mark.parametrize(("code", "kind"), [(0, "<f8"), (1, "<f4"), (2, "<f2")])
def test_nvcaffes_raw_blobs_load(code, kind):
    content = raw_blob(code, np.array([1.5, -0.25], kind).tobytes())
    save(b"ip", b"InnerProduct", content)
    assert loaded() == [[[1.5, -0.25]]]
    assert caffe.io.blobproto_to_array(BlobProto.FromString(content)).tolist() == [[1.5, -0.25]]


@pytest.mark.parametrize(
    ("code", "size", "cause"), [(3, 8, "raw_data_type"), (1, 7, "cut short"), (1, 12, "3 values")]
)
def test_a_malformed_raw_blob_is_refused(code, size, cause):
    save(b"ip", b"InnerProduct", raw_blob(code, bytes(size)))
    with pytest.raises(WeightsError, match=f"weights: blob 0 of layer 'ip'.*{cause}"):
        loaded()


MEAN, VARIANCE, SCALE, SHIFT = [1, 2], [3, 15], [10, 20], [0.5, 0.25]


@pytest.mark.parametrize(
    "blobs",
    [
        [MEAN, VARIANCE, [1], SCALE, SHIFT],
        [*(np.reshape(v, (1, 2, 1, 1)) for v in (SCALE, SHIFT, MEAN, VARIANCE)), [0]],
    ],
    ids=["0.17", "0.15"],
)
def test_nvcaffes_batch_norm_loads_in_either_order(device, blobs):
    net = make_net(NORM, caffe.TEST, weights=save(b"bn", b"BatchNorm", *map(blob, blobs)))
    assert_close(net.forward(x=np.full((1, 2, 1, 1), 5))["y"].ravel(), [20.5, 15.25])


def test_five_blobs_for_a_stock_batch_norm_are_refused_with_the_remedy():
    save(b"bn", b"BatchNorm", *map(blob, [MEAN, VARIANCE, [1], SCALE, SHIFT]))
    with pytest.raises(WeightsError, match=r"5 blobs.*needs 3.*scale_bias: true"):
        loaded(NORM.replace("scale_bias: true", ""), "bn")


def test_a_bn_is_saved_in_the_shapes_that_its_fork_had():
    save(b"bn", b"BN", *(blob([values]) for values in (SCALE, SHIFT, MEAN, VARIANCE)))
    definition = inputs(x=(1, 2, 1, 1)) + layer("BN", options="bn_param { eps: 1 }", name="bn")
    make_net(definition, weights="weights").save("again")
    blobs = NetParameter.FromString(Path("again").read_bytes()).layer[1].blobs
    assert [caffe.io.blobproto_to_array(b).tolist() for b in blobs[2:]] == [[MEAN], [VARIANCE]]
    with pytest.raises(WeightsError, match="PSPNet's BN"):
        loaded(definition.replace("eps: 1", ""), "bn")


def test_only_layers_of_vectors_may_differ_in_their_axes():
    save(b"ip", b"InnerProduct", blob([[2], [3]]))
    with pytest.raises(WeightsError, match=r"\(2, 1\).*\(1, 2\)"):
        loaded()


def test_what_we_save_uses_no_number_that_a_fork_has_taken():
    make_net(NORM).save("weights")
    saved = NetParameter.FromString(Path("weights").read_bytes()).layer[1]
    assert [f.number for f, _ in saved.batch_norm_param.ListFields() if f.number < 50000] == [3]
    numbers = {f.number for b in saved.blobs for f, _ in b.ListFields()}
    assert numbers == {BlobProto.DATA_FIELD_NUMBER, BlobProto.SHAPE_FIELD_NUMBER}
