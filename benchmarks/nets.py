"""Training nets made from those of models/."""

from pathlib import Path

from google.protobuf import text_format

from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter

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
