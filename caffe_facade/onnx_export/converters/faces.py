"""The layers of face and embedding models."""

from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import Site, converts, refuses
from caffe_facade.proto.caffe_pb2 import TRAIN, LayerParameter

refuses(
    "CenterLoss LiftedStructSimilaritySoftmaxLoss", "it scores a net against labels. Remove it."
)
refuses(
    "LargeMarginInnerProduct MarginInnerProduct",
    "its margin is for training, and needs labels. End the net at the features that it takes.",
)


def _is_random(spec: LayerParameter) -> str | None:
    return "its slopes are random, as its phase is TRAIN." if spec.phase == TRAIN else None


@converts("Insanity", unless=_is_random, any_size=True)
def insanity(site: Site, x: Value) -> Value:
    return x.op("LeakyRelu", alpha=site.layer.mean_slope)
