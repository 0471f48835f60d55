import gc
import os
import threading
from pathlib import Path

import lmdb
import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DataError, FileError
from caffe_facade.proto.caffe_pb2 import BlobProto, Datum
from tests.support import assert_close, data_layer, layer, make_net, write_lmdb

WITHOUT_GRADIENT = ["Input", "DummyData", "Data"]


@pytest.fixture
def images(random):
    images = random.integers(256, size=(5, 3, 6, 7), dtype=np.uint8)
    write_lmdb("db", images, range(5))
    return images


@pytest.mark.parametrize("batch", [2, 12])
def test_data_goes_round_the_database_in_key_order(device, images, batch):
    net = make_net(data_layer(batch=batch))
    for number in range(9):
        outputs, expected = net.forward(), (np.arange(batch) + number * batch) % 5
        np.testing.assert_array_equal(outputs["label"], expected)
        np.testing.assert_array_equal(outputs["data"], images[expected])


def test_two_nets_read_one_database_independently(images):
    first, second = make_net(data_layer(batch=2)), make_net(data_layer("./db/", batch=2))
    first.forward()
    assert first.forward()["label"].tolist() == [2, 3]
    assert second.forward()["label"].tolist() == [0, 1]


def test_float_records_and_mean_values(random):
    floats = random.standard_normal((2, 3, 2, 2)).astype(np.float32)
    write_lmdb("db", floats, [0, 1])
    net = make_net(
        data_layer(batch=2, options="transform_param { mean_value: [1, 2, 3] scale: 0.5 }")
    )
    assert_close(net.forward()["data"], (floats - np.reshape([1, 2, 3], (3, 1, 1))) / 2)


def test_testing_crops_the_centre_of_image_and_mean(images, random):
    mean = random.uniform(0, 255, (1, 3, 6, 7))
    saved = BlobProto(num=1, channels=3, height=6, width=7, data=mean.ravel())
    Path("mean").write_bytes(saved.SerializeToString())
    net = make_net(
        data_layer(batch=5, options='transform_param { crop_size: 4 mean_file: "mean" }'),
        caffe.TEST,
    )
    assert_close(net.forward()["data"], (images - mean)[:, :, 1:5, 1:5])


def test_training_takes_every_crop_and_mirror(images):
    net = make_net(data_layer(batch=500, options="transform_param { crop_size: 5 mirror: true }"))
    crops = [images[0, :, r : r + 5, c : c + 5] for r in range(2) for c in range(3)]
    expected = {crop[:, :, ::way].astype(np.float32).tobytes() for crop in crops for way in (1, -1)}
    assert {image.tobytes() for _ in range(3) for image in net.forward()["data"][::5]} == expected


def test_a_mean_file_is_cropped_and_mirrored_with_its_image(images):
    mean = images[0].astype(np.float32) - 1
    saved = BlobProto(num=1, channels=3, height=6, width=7, data=mean.ravel())
    Path("mean").write_bytes(saved.SerializeToString())
    options = 'transform_param { crop_size: 5 mirror: true mean_file: "mean" }'
    assert (make_net(data_layer(batch=200, options=options)).forward()["data"][::5] == 1).all()


def test_each_batch_takes_the_shape_of_its_records(device):
    write_lmdb("db", [np.ones((1, side, side), np.uint8) for side in (2, 5, 3)], [0, 0, 0])
    pool = layer("Pooling", "data", "y", "pooling_param { kernel_size: 2 }")
    net = make_net(data_layer(batch=1) + pool)
    assert [net.forward()["y"].sum() for _ in range(4)] == [1, 16, 4, 1]


def test_a_bad_record_reaches_the_caller_with_its_key(images):
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"00000003", b"\xff\xff")
    net = make_net(data_layer(batch=2))
    assert net.forward()["label"].tolist() == [0, 1]
    for _ in range(2):
        with pytest.raises(DataError, match=r"layer 'data' .* record '00000003' of db"):
            net.forward()


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"height": 7, "width": 6}, "its batch began with"), ({"height": 6, "width": 8}, "holds 126")],
)
def test_a_record_as_long_as_the_others_may_still_not_fit(images, fields, message):
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        odd = Datum(channels=3, data=bytes(126), **fields)
        transaction.put(b"00000003", odd.SerializeToString())
    with pytest.raises(DataError, match=f"record '00000003' of db: .*{message}"):
        make_net(data_layer(batch=5)).forward()


def test_a_missing_empty_or_truncated_database_is_named(images):
    with pytest.raises(FileError, match="LMDB nowhere"):
        make_net(data_layer("nowhere"))
    lmdb.open("empty").close()
    with pytest.raises(DataError, match="empty holds no records"):
        make_net(data_layer("empty"))
    os.truncate("db/data.mdb", os.path.getsize("db/data.mdb") - 4096)
    with pytest.raises(DataError, match="db is cut short"):
        make_net(data_layer())


def test_dropping_a_net_ends_its_reader_at_once(images):
    def readers():
        return sum(thread.name == "caffe_facade-data" for thread in threading.enumerate())

    gc.collect()
    before, net = readers(), make_net(data_layer())
    net.forward()
    assert readers() == before + 1
    del net
    assert readers() == before


def test_dummy_data_redraws_all_but_constants(device):
    options = 'shape { dim: 50 } data_filler { value: 3 } data_filler { type: "uniform" }'
    net = make_net(layer("DummyData", "", "fixed drawn", f"dummy_data_param {{ {options} }}"))
    first = net.forward()["drawn"].copy()
    net.blobs["fixed"].data[0] = 7
    outputs = net.forward()
    assert outputs["fixed"].tolist() == [7] + [3] * 49
    assert not np.isin(outputs["drawn"], first).any()
