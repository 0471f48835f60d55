import io
import os
from contextlib import closing
from pathlib import Path

import lmdb
import numpy as np
import plyvel
import pytest
from google.protobuf import text_format
from PIL import Image

from caffe_facade.cli import main
from caffe_facade.proto.caffe_pb2 import BlobProto, Datum, NetParameter
from tests.support import assert_close, data_layer, layer, make_net, write, write_lmdb


def run(command):
    return main(command.split())


def datums(path, backend="lmdb"):
    if backend == "leveldb":
        with closing(plyvel.DB(path)) as database:
            return {key.decode(): Datum.FromString(value) for key, value in database}
    with lmdb.open(path) as environment, environment.begin() as reading:
        return {key.decode(): Datum.FromString(value) for key, value in reading.cursor()}


@pytest.fixture
def pictures(random):
    rgb = random.integers(256, size=(12, 4, 6, 3), dtype=np.uint8)
    for number, pixels in enumerate(rgb):
        Image.fromarray(pixels).save(f"{number}.png")
    write("".join(f"{number}.png {number}\n" for number in range(12)), "list")
    return rgb[..., ::-1].transpose(0, 3, 1, 2)


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_an_image_set_is_converted_without_its_unreadable_files_and_averaged(
    pictures, backend, capsys
):
    os.remove("0.png")
    assert run(f"convert_imageset ./ list db --backend={backend}") == 0
    assert datums("db", backend) == {
        f"{n:08}_{n}.png": Datum(channels=3, height=4, width=6, data=pictures[n].tobytes(), label=n)
        for n in range(1, 12)
    }
    assert run(f"compute_image_mean db -backend {backend} mean") == 0
    mean, expected = BlobProto.FromString(Path("mean").read_bytes()), pictures[1:].mean(axis=0)
    assert_close(np.reshape(mean.data, (mean.channels, mean.height, mean.width)), expected)
    log = capsys.readouterr().err
    assert "Could not open or find file ./0.png" in log and "Processed 11 files." in log
    assert f"mean_value channel [2]: {expected[2].mean():g}\n" in log


@pytest.mark.parametrize(
    ("flag", "shuffled"),
    [
        ("--shuffle", True),
        ("-shuffle=True", True),
        ("--shuffle=0", False),
        ("-shuffle --noshuffle", False),
        ("", False),
    ],
)
def test_switches_take_gflags_forms(pictures, flag, shuffled):
    assert run(f"convert_imageset {flag} ./ list db") == 0
    labels = [datum.label for datum in datums("db").values()]
    assert sorted(labels) == list(range(12)) and (labels != sorted(labels)) == shuffled


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-encoded", ("PNG", "RGB", (6, 4))),
        ("-encode_type jpg -gray", ("JPEG", "L", (6, 4))),
        ("-encoded -resize_height 2 -resize_width 5 -check_size", ("PNG", "RGB", (5, 2))),
    ],
)
def test_images_may_be_stored_encoded(pictures, flags, expected):
    assert run(f"convert_imageset ./ list db {flags}") == 0
    datum = datums("db")["00000003_3.png"]
    picture = Image.open(io.BytesIO(datum.data))
    assert datum.encoded and (picture.format, picture.mode, picture.size) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "./ list db -check_size",
            "5.png: its shape is (3, 6, 4), but the first image's (3, 4, 6)",
        ),
        (". list db", "must end in a slash"),
        ("./ list db -encode_type text", "'text' is not an image type"),
        ("./ list list", "list: it exists"),
    ],
)
def test_a_failed_conversion_says_why_and_leaves_nothing(pictures, capsys, arguments, message):
    Image.new("RGB", (4, 6)).save("5.png")
    before = set(os.listdir())
    assert run(f"convert_imageset {arguments}") == 1
    assert message in capsys.readouterr().err and set(os.listdir()) == before


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert_imageset ./ list db -backend", "can be read. ./a.png: it is a Git LFS pointer"),
        ("convert_imageset ./ test_batch.bin db -backend", "empty"),
        ("convert_mnist_data no_images labels db -backend", "has 0 images"),
        ("convert_mnist_siamese_data no_pixels labels db -backend", "no pixels"),
        ("convert_cifar_data . .", "test_batch.bin"),
    ],
)
def test_a_conversion_that_reads_no_image_fails(capsys, command, message, backend):
    write("a.png 0\nabsent.png 1\n", "list"), write("", "test_batch.bin")
    write("version https://git-lfs.github.com/spec/v1\n", "a.png")
    headers = {"no_images": [2051, 0, 2, 2], "no_pixels": [2051, 4, 0, 2], "labels": [2049, 4, 0]}
    for name, numbers in headers.items():
        np.array(numbers, ">u4").tofile(name)
    before = set(os.listdir())
    assert run(f"{command} {backend}") == 1
    assert message in capsys.readouterr().err.splitlines()[-1] and set(os.listdir()) == before


def test_images_of_different_shapes_have_no_mean(capsys):
    write_lmdb("db", [np.ones((1, 2, 3), np.uint8), np.ones((1, 3, 2), np.uint8)], [0, 0])
    assert run("compute_image_mean db") == 1
    assert "record '00000001' of db: its shape is (1, 3, 2)" in capsys.readouterr().err


def test_mnist_goes_to_leveldb_singly_or_in_pairs_labelled_by_likeness():
    Path("images").write_bytes(np.array([0x803, 40, 1, 1], ">u4").tobytes() + bytes(range(40)))
    Path("labels").write_bytes(np.array([0x801, 40], ">u4").tobytes() + b"\0\1" * 20)
    assert run("convert_mnist_data images labels single --backend=leveldb") == 0
    assert datums("single", "leveldb")["00000039"].data == bytes([39])
    assert run("convert_mnist_siamese_data images labels pairs") == 0
    pairs = datums("pairs", "leveldb").values()
    assert len(pairs) == 40
    assert {(d.channels, d.label, sum(d.data) % 2) for d in pairs} == {(2, 1, 0), (2, 0, 1)}


def test_cifar_batches_make_two_databases(capsys):
    for label, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        Path(f"{name}.bin").write_bytes(2 * (bytes([label]) + bytes(range(256)) * 12))
    assert run("convert_cifar_data . . lmdb") == 0
    train, test = datums("cifar10_train_lmdb"), datums("cifar10_test_lmdb")
    assert [datum.label for datum in train.values()] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert test["00001"].data == bytes(range(256)) * 12 and test["00001"].height == 32
    os.truncate("data_batch_3.bin", 5000)
    assert run("convert_cifar_data . . leveldb") == 1
    assert "data_batch_3.bin has 5000 bytes" in capsys.readouterr().err


def test_features_are_extracted_for_each_image(device, random, capsys):
    images = random.standard_normal((4, 1, 1, 5)).astype(np.float32)
    write_lmdb("db", images, range(4))
    options = 'inner_product_param { num_output: 3 weight_filler { type: "gaussian" } }'
    text = data_layer(batch=2) + layer("InnerProduct", "data", "y", options, "fc")
    net = make_net(text)
    net.save("weights")
    command = f"extract_features weights {write(text)}"
    assert run(f"{command} y,label ys,labels 2 lmdb {device.upper()} 0") == 0
    features = datums("ys")
    assert list(features) == [f"{n:010}" for n in range(4)]
    assert {(d.channels, d.height, d.width) for d in features.values()} == {(3, 1, 1)}
    expected = images.reshape(4, 5) @ net.params["fc"][0].data.T
    assert_close([list(datum.float_data) for datum in features.values()], expected)
    assert [datum.float_data[0] for datum in datums("labels").values()] == [0, 1, 2, 3]
    assert run(f"{command} z zs 2 lmdb") == 1
    assert "no blob 'z'. It has: data, label, y" in capsys.readouterr().err


def test_old_files_are_written_in_the_current_format():
    old = 'layers { name: "a" type: RELU blobs { data: 0.1 } }'
    current = 'layer { name: "a" type: "ReLU" blobs { data: 0.1 } }'
    expected = text_format.Parse(current, NetParameter())
    assert run(f"upgrade_net_proto_text {write(old, 'net')} net") == 0
    assert text_format.Parse(Path("net").read_text(), NetParameter()) == expected
    Path("old").write_bytes(text_format.Parse(old, NetParameter()).SerializeToString())
    assert run("upgrade_net_proto_binary old new") == 0
    assert NetParameter.FromString(Path("new").read_bytes()) == expected
    assert run(f"upgrade_solver_proto_text {write('solver_type: ADAM base_lr: 0.1')} solver") == 0
    assert Path("solver").read_text() == 'base_lr: 0.1\ntype: "Adam"\n'


def test_an_upgrade_that_loses_an_option_fails_after_writing(capsys):
    write('layers { layer { name: "r" type: "relu" pad: 1 } }', "old")
    assert run("upgrade_net_proto_text old new") == 1
    assert "has no use for pad" in capsys.readouterr().err and "ReLU" in Path("new").read_text()
