"""Training nets made from those of models/, and data for them."""

from collections.abc import Iterable
from pathlib import Path

import lmdb
import numpy as np
from google.protobuf import text_format
from recipe import CLASSES

import caffe_facade as caffe
from caffe_facade.proto.caffe_pb2 import Datum, LayerParameter, NetParameter

MODELS = Path(__file__).parents[1] / "models"
# On the CPU, and on a GPU.
BATCHES = {
    "lenet": (64, 64),
    "cifar10_quick": (100, 100),
    "alexnet": (16, 256),
    "nin": (16, 128),
    "googlenet": (8, 128),
    "vgg16": (4, 64),
    "resnet50": (8, 128),
    "mobilenet": (8, 128),
}


def read_net(name: str, file: str) -> NetParameter:
    return text_format.Parse((MODELS / name / file).read_text(), NetParameter())


def training_net(name: str, batch: int) -> NetParameter:
    """The deploy net with a loss. Without Dropout, all runtimes must find the same losses."""
    first, *layers = read_net(name, "deploy.prototxt").layer
    kept = [layer for layer in layers if layer.type not in ("Dropout", "Softmax")]
    for layer in kept:
        layer.ClearField("param")  # All parameters learn at one rate, as in PyTorch.
    return with_loss([batch, *first.input_param.shape[0].dim[1:]], kept)


def with_loss(shape: list[int], layers: list[LayerParameter]) -> NetParameter:
    shapes = {"shape": [{"dim": shape}, {"dim": shape[:1]}]}
    source = LayerParameter(name="data", type="Input", top=["data", "label"], input_param=shapes)
    bottoms = [layers[-1].top[0], "label"]
    loss = LayerParameter(name="loss", type="SoftmaxWithLoss", bottom=bottoms, top=["loss"])
    return NetParameter(layer=[source, *layers, loss])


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
