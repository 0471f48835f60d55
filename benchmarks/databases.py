"""Databases of random images, for the benchmarks that read their input."""

from collections.abc import Iterable
from pathlib import Path

import lmdb
import numpy as np
from nets import BATCHES, read_net
from recipe import CLASSES

import caffe_facade as caffe
from caffe_facade.proto.caffe_pb2 import Datum, LayerParameter


def write_lmdb(path: Path, datums: Iterable[Datum]) -> None:
    with lmdb.open(str(path), 2**30) as database, database.begin(write=True) as transaction:
        for number, datum in enumerate(datums):
            transaction.put(b"%08d" % number, datum.SerializeToString())


def data_layer(name: str, folder: Path, shape: tuple[int, ...]) -> LayerParameter:
    """The model's own, which reads random images of that shape from `folder`."""
    layer = read_net(name, "train_val.prototxt").layer[0]
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    datums = (caffe.io.array_to_datum(image, n % CLASSES) for n, image in enumerate(images))
    write_lmdb(folder / name, datums)
    layer.data_param.source, layer.data_param.batch_size = str(folder / name), BATCHES[name][0]
    layer.transform_param.scale = 1 / 256  # The recipe's weights expect values near 1.
    if layer.transform_param.mean_file:
        mean = caffe.io.array_to_blobproto(images.mean(0, keepdims=True))
        layer.transform_param.mean_file = str(folder / f"{name}.binaryproto")
        Path(layer.transform_param.mean_file).write_bytes(mean.SerializeToString())
    return layer
