"""What forks added to Data and ImageData, and the sharding and resuming of their readers."""

from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.data.db.databases import open_database, write_database
from caffe_facade.data.sampler import Shard
from caffe_facade.errors import DataError, DefinitionError
from caffe_facade.proto.caffe_pb2 import Datum
from tests.support import data_layer, layer, make_net, write

COUNT = 7
CROP = "transform_param { crop_h: 2 crop_w: 3 mirror: true }"
SHUFFLED = {
    backend: ("Data", f'data_param {{ source: "{backend}" backend: {backend} BATCH }} {CROP}')
    for backend in ("LMDB", "LEVELDB")
}
SHUFFLED["videos"] = (
    "VideoData",
    'video_data_param { source: "videos" modality: RGB name_pattern: "%d.png" num_segments: 2 '
    "rand_skip: 5 BATCH } transform_param { crop_size: 2 multi_scale: true mirror: true }",
)


def record(*labels, size=2, **fields):
    """Messages that are joined merge, so this gives the label's field once for each."""
    datum = Datum(**{"channels": 1, "height": size, "width": size, "data": bytes(size**2)} | fields)
    return b"".join(d.SerializeToString() for d in [datum, *(Datum(label=n) for n in labels)])


def database(values, name="db", backend="lmdb"):
    records = [(b"%04d" % number, value) for number, value in enumerate(values)]
    write_database(Path(name), backend, records, len(records))


@pytest.fixture
def data_sets(random):
    images = random.integers(256, size=(COUNT, 8, 8), dtype=np.uint8)
    for name in "LMDB", "LEVELDB":
        values = [record(n, size=8, data=image.tobytes()) for n, image in enumerate(images)]
        database(values, name, name.lower())
    for number, image in enumerate(images, 1):
        Image.fromarray(image).save(f"{number}.png")
    write("".join(f". {COUNT} {number}\n" for number in range(COUNT)), "videos")


def shuffled(name, batch):
    kind, options = SHUFFLED[name]
    options = options.replace("BATCH", f"shuffle: true batch_size: {batch}")
    return layer(kind, "", "data label", options)


def read(net, batches, top="data"):
    return np.concatenate([net.forward()[top].copy() for _ in range(batches)])


@pytest.mark.parametrize("name", SHUFFLED)
def test_each_epoch_has_every_record_in_a_new_order(data_sets, name):
    net = make_net(shuffled(name, 3).replace("rand_skip: 5", ""))
    epochs = read(net, COUNT, "label").reshape(3, COUNT)
    assert np.sort(epochs).tolist() == [list(range(COUNT))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("by_batch", [False, True])
@pytest.mark.parametrize("name", SHUFFLED)
def test_ranks_together_read_what_one_process_reads(data_sets, name, by_batch):
    def source(batch):
        caffe.set_random_seed(1)
        return make_net(shuffled(name, batch))

    alone = source(2 if by_batch else 6)
    whole = read(alone, 12)[:24]
    for rank in range(3):
        net = source(2)
        net.layers[0].shard(Shard(rank, 3, by_batch, alone.layers[0].order_key))
        turns = np.arange(24) // (2 if by_batch else 1) % 3
        np.testing.assert_array_equal(read(net, 4), whole[turns == rank])


@pytest.mark.parametrize("name", SHUFFLED)
def test_a_resumed_run_reads_on_under_any_seed(data_sets, name):
    def start(seed):
        options = f'base_lr: 1 lr_policy: "fixed" snapshot_prefix: "run" random_seed: {seed}'
        return caffe.get_solver(write(f"net_param {{ {shuffled(name, 3)} }} {options}"))

    first = start(1)
    first.step(3)
    first.snapshot()
    second = start(2)
    second.restore("run_iter_3.solverstate")
    np.testing.assert_array_equal(read(second.net, 5), read(first.net, 5))


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_records_are_found_by_key_across_many_pages(random, backend):
    values = [random.bytes(size) for size in random.choice([10, 900, 5000], 600)]
    database(values, backend=backend)
    opened = open_database("db", backend)
    assert opened.keys() == [b"%04d" % number for number in range(600)]
    records = [(b"%04d" % number, values[number]) for number in random.permutation(600)]
    assert opened.look_up([key for key, _ in records]) == records
    with pytest.raises(DataError, match="record '0003x' of db has been removed"):
        opened.look_up([b"0001", b"0003x"])


def test_an_empty_database_cannot_be_shuffled():
    lmdb.open("LMDB").close()
    with pytest.raises(DataError, match="holds no records"):
        make_net(shuffled("LMDB", 2))


def image_data(pixels, options="", transform="", batch=1):
    """A batch from one image of (channels, height, width)."""
    Image.fromarray(np.uint8(pixels[::-1].transpose(1, 2, 0))).save("image.png")
    options = f'source: "{write("image.png 0")}" batch_size: {batch} {options}'
    options = f"image_data_param {{ {options} }} transform_param {{ {transform} }}"
    return make_net(layer("ImageData", "", "data label", options), caffe.TEST).forward()["data"]


@pytest.mark.parametrize(
    ("transform", "window"),
    [
        ("crop_h: 2 crop_w: 5", np.s_[:, 2:4, 1:6]),
        ("crop_height: 4 crop_width: 1", np.s_[:, 1:5, 3:4]),
        ("crop_h: 2 crop_w: 5 crop_size: 3", np.s_[:, 1:4, 2:5]),
    ],
)
def test_a_crop_need_not_be_square(random, transform, window):
    pixels = random.integers(256, size=(3, 6, 7))
    np.testing.assert_array_equal(image_data(pixels, transform=transform)[0], pixels[window])


def test_with_flow_a_mirror_reverses_the_third_channel():
    pixels = np.arange(6).reshape(3, 1, 2)
    data = image_data(pixels, transform="mirror: true flow: true mean_value: 1", batch=16)
    rows = {tuple(image.ravel() + 1) for image in data}
    assert rows == {(0, 1, 2, 3, 4, 5), (1, 0, 3, 2, 250, 251)}


@pytest.mark.parametrize(
    ("options", "size", "method"),
    [
        ("new_dim: 8", (8, 11), "INTER_LINEAR"),
        ("new_dim: 8 bicubic: true", (8, 11), "INTER_CUBIC"),
        ("min_height: 9 min_width: 9", (9, 12), "INTER_LINEAR"),
        ("min_height: 7 min_width: 14", (11, 14), "INTER_LINEAR"),
        ("min_height: 6 min_width: 2", (6, 8), "INTER_LINEAR"),
    ],
)
def test_resizing_keeps_the_aspect(random, options, size, method):
    import cv2

    pixels = random.integers(256, size=(3, 6, 8), dtype=np.uint8)
    expected = [cv2.resize(p, size[::-1], interpolation=getattr(cv2, method)) for p in pixels]
    np.testing.assert_allclose(image_data(pixels, options)[0], expected, atol=1)


@pytest.mark.parametrize(
    ("options", "transform", "message"),
    [
        ("", "crop_h: 2", "both crop_h and crop_w"),
        ("", "crop_h: 2 crop_w: 2 crop_height: 1 crop_width: 1", "or else crop_height"),
        ("", "crop_h: 2 crop_w: 9", "too small for crop_h 2 and crop_w 9"),
        ("", "multi_scale: true", "not implemented in this type"),
        ("min_height: 3", "", "min_width is 3, 0"),
        ("new_dim: 3 new_height: 2 new_width: 2", "", "either new_dim, or new_height"),
    ],
)
def test_sizes_that_contradict_are_refused(options, transform, message):
    with pytest.raises((DefinitionError, DataError), match=message):
        image_data(np.zeros((3, 4, 4)), options, transform)


def labelled(fork, size=2):
    """Two records, with the labels (1, 2, 3) and (4, 5, 6) as that fork stores them."""
    rows = [1, 2, 3], [4, 5, 6]
    if fork == "posenet":
        return [record(size=size, float_data=row) for row in rows]
    return [record(*row, size=size) for row in rows]


@pytest.mark.parametrize(
    ("fork", "hint"),
    [
        ("posenet", layer("Slice", "label", "a b", "slice_param { slice_dim: 1 }")),
        ("caffe_ocr", layer("WarpCTCLoss", "data label", "loss")),
    ],
)
def test_a_fork_that_is_stated_or_guessed_gives_several_labels(fork, hint):
    database(labelled(fork))
    hint = hint.replace("bottom:", 'include { stage: "never" } bottom:', 1)
    for net in make_net(data_layer(batch=2), fork=fork), make_net(data_layer(batch=2) + hint):
        assert net.blobs["label"].shape == (2, 3, 1, 1)
        assert net.forward()["label"].ravel().tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("size", [2, 200])
@pytest.mark.parametrize("fork", ["posenet", "caffe_ocr"])
def test_the_stock_layer_names_the_fork_once_if_any_record_has_more(fork, size, capfd):
    database([record(9, size=size), *labelled(fork, size), record(8, size=size)])
    for stated, warnings in (None, 1), ("bvlc", 0):
        labels = read(make_net(data_layer(batch=4), fork=stated), 2, "label")
        assert labels[:4].tolist() == ([9, 0, 0, 8] if fork == "posenet" else [9, 3, 6, 8])
        assert capfd.readouterr().err.count(f"-fork {fork}") == warnings


def test_labels_of_another_length_are_refused():
    database([record(1, 2), record(3)])
    with pytest.raises(DataError, match=r"'0001' of db: its label has 1 values, but .* has 2"):
        make_net(data_layer(batch=2), fork="caffe_ocr").forward()


def test_caffe_ocrs_image_list_has_several_labels_to_a_line():
    Image.new("L", (2, 2)).save("a word.png")
    text = layer("ImageData", "", "data label", 'image_data_param { source: "l" batch_size: 2 }')
    write("a word.png 1 2\na word.png 3 0\n", "l")
    labels = make_net(text, fork="caffe_ocr").forward()["label"]
    assert labels.tolist() == [[[[1]], [[2]]], [[[3]], [[0]]]]
    write("a word.png 1 2\na word.png 3\n", "l")
    with pytest.raises(DataError, match="l:2: the line ends in 1 integer labels, but needs 2"):
        make_net(text, fork="caffe_ocr")
