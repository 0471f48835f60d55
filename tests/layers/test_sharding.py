from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.data.db.databases import write_database
from caffe_facade.data.sampler import Shard
from caffe_facade.proto.caffe_pb2 import Datum
from tests.support import inputs, layer, make_net, write

RANKS, RECORDS = 3, 7
CROP = "transform_param { crop_size: 3 mirror: true }"
SOURCES = {
    "lmdb": ("Data", 'data_param { source: "lmdb" backend: LMDB BATCH }' + CROP),
    "leveldb": ("Data", 'data_param { source: "leveldb" backend: LEVELDB BATCH }' + CROP),
    "images": (
        "ImageData",
        'image_data_param { source: "list" shuffle: true rand_skip: 5 BATCH }' + CROP,
    ),
    "skipping": ("ImageData", 'image_data_param { source: "list" rand_skip: 7 BATCH }'),
    "windows": ("WindowData", 'window_data_param { source: "windows" BATCH }' + CROP),
    "hdf5": ("HDF5Data", 'hdf5_data_param { source: "files" shuffle: true BATCH }'),
    "memory": ("MemoryData", "memory_data_param { channels: 1 height: 1 width: 1 BATCH }"),
}


def write_databases(values):
    records = [(b"%d" % number, value) for number, value in enumerate(values)]
    for backend in "lmdb", "leveldb":
        write_database(Path(backend), backend, records, len(records))


def datum(pixels, label):
    record = Datum(channels=1, height=8, width=8, data=pixels.tobytes(), label=label)
    return record.SerializeToString()


@pytest.fixture
def data_sets(random):
    images = random.integers(256, size=(RECORDS, 8, 8), dtype=np.uint8)
    write_databases(map(datum, images, range(RECORDS)))
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"{number}.png")
    write("".join(f"{number}.png {number}\n" for number in range(RECORDS)), "list")
    windows = "".join(f"{n + 1} {n % 2} {n} 0 {n + 2} 2\n" for n in range(6))
    write(f"# 0\n0.png\n1\n8\n8\n6\n{windows}", "windows")
    for number, rows in enumerate(np.split(np.arange(RECORDS), [4, 5])):
        with h5py.File(f"{number}.h5", "w") as file:
            file.update(data=images[rows], label=rows)
    write("0.h5\n1.h5\n2.h5\n", "files")


def source(name, batch, seed=0):
    kind, options = SOURCES[name]
    caffe.set_random_seed(seed)
    net = make_net(layer(kind, "", "data label", options.replace("BATCH", f"batch_size: {batch}")))
    if name == "memory":
        rows = np.arange(30, dtype=np.float32).reshape(-1, 1, 1, 1)
        net.layers[0].set_arrays(-rows, rows)
    return net


def read(net, batches, top="data"):
    return np.concatenate([net.forward()[top].copy() for _ in range(batches)])


@pytest.mark.parametrize("by_batch", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_ranks_together_read_what_one_process_reads(data_sets, name, by_batch):
    alone = source(name, 2 if by_batch else 2 * RANKS)
    whole = read(alone, 6 * RANKS)[: 12 * RANKS]
    for rank in range(RANKS):
        net = source(name, 2)
        net.forward()
        net.layers[0].shard(Shard(rank, RANKS, by_batch, alone.layers[0].order_key))
        turns = np.arange(len(whole)) // (2 if by_batch else 1) % RANKS
        np.testing.assert_array_equal(read(net, 6), whole[turns == rank])


@pytest.mark.parametrize("name", ["images", "skipping", "windows", "hdf5"])
def test_the_key_and_not_the_seed_decides_the_order(data_sets, name):
    def order(seed, key):
        net = source(name, 4, seed)
        net.layers[0].shard(Shard(1, 2, False, key))
        return tuple(read(net, 5, "label"))

    assert order(1, 9) == order(2, 9)
    assert len({order(1, key) for key in range(4)}) > 1


@pytest.mark.parametrize("by_batch", [False, True])
def test_ranks_that_are_seeded_alike_crop_differently(by_batch):
    write_databases([datum(np.arange(64, dtype=np.uint8), 0)])
    nets = [source("lmdb", 8) for _ in range(2)]
    for rank, net in enumerate(nets):
        net.layers[0].shard(Shard(rank, 2, by_batch, 0))
    assert not np.array_equal(*(read(net, 1) for net in nets))


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_the_records_of_other_ranks_are_not_decoded(backend):
    pixels = np.zeros(64, np.uint8)
    write_databases([datum(pixels, 0), b"broken", datum(pixels, 2), b"broken"])
    net = source(backend, 3)
    net.layers[0].shard(Shard(0, 2, False, 0))
    assert read(net, 2, "label").tolist() == [0, 2] * 3


RANDOM_LAYERS = {
    "dropout": layer("Dropout"),
    "pooling": layer("Pooling", options="pooling_param { pool: STOCHASTIC kernel_size: 2 }"),
    "pyramid": layer("SPP", options="spp_param { pool: STOCHASTIC pyramid_height: 2 }"),
    "dummy": layer(
        "DummyData",
        "",
        options='dummy_data_param { shape { dim: 9 } data_filler { type: "gaussian" } }',
    ),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_random_layers_differ_by_rank_under_every_seed(device, name):
    def draws(rank):
        caffe.set_random_seed(1)
        net = make_net(inputs(x=(2, 2, 4, 4)) + RANDOM_LAYERS[name])
        net.blobs["x"].data.flat = np.arange(1, 65)
        net.forward()
        if rank is not None:
            net.layers[1].vary_by_rank(rank)
        first = read(net, 2, "y").tobytes()
        caffe.set_random_seed(2)
        return first, read(net, 2, "y").tobytes()

    assert draws(0) == draws(None)
    assert len({values for rank in range(3) for values in draws(rank)}) == 6
