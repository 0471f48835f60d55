"""Finds the function that writes a layer type as PyTorch code, or the reason there is none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from caffe_facade.blob.storage import Storage
from caffe_facade.deploy.reading import Objection
from caffe_facade.layer_types.registry import layer_class
from caffe_facade.net.node import Node
from caffe_facade.net.parameters import Parameter
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import LayerParameter
from caffe_facade.torch_export.module import Attributes, Weight


@dataclass
class Site:
    """A layer that is being converted.

    `follower` is the next layer, if nothing else needs this one's top. A converter that writes
    both as one sets `has_absorbed`. The variables in `tops` are for the results.
    """

    node: Node
    tops: list[str]
    attributes: Attributes
    parameters: Mapping[Storage, Parameter]
    follower: "Site | None" = None
    has_absorbed: bool = False
    modules: list[str] = field(default_factory=list)  # The attributes that it has added.
    afterwards: list[str] = field(default_factory=list)  # Statements to follow its own.

    @property
    def spec(self) -> LayerParameter:
        return self.node.spec

    @property
    def layer(self) -> Any:
        return self.node.layer

    @property
    def shape(self) -> Shape:
        """The first bottom's. Only its rank and its channels hold for every input."""
        return self.node.bottoms[0].shape

    @property
    def added_axes(self) -> int:
        """How many more the first top has than the first bottom."""
        return len(self.node.tops[0].shape) - len(self.shape)

    @property
    def shares_weights(self) -> bool:
        return any(self.parameters[blob.values.storage].uses[1:] for blob in self.layer.blobs)

    def weight(self, index: int, shape: Shape | None = None) -> Weight:
        tensor = self.layer.blobs[index].values
        values = tensor.peek() if shape is None else tensor.peek().reshape(shape)
        is_frozen = not self.parameters[tensor.storage].options.lr_mult
        return Weight(values, (tensor.storage,), is_frozen=is_frozen)

    def weights(self, *fields: str) -> dict[str, Weight]:
        """The layer's blobs under these names, as far as it has blobs."""
        return {name: self.weight(i) for i, name in enumerate(fields[: len(self.layer.blobs)])}

    def module(self, constructor: str, **weights: Weight) -> str:
        """Add an attribute under the layer's name, and return the code that refers to it."""
        self.modules.append(self.attributes.add(self.spec.name, constructor, weights))
        return f"self.{self.modules[-1]}"

    def apply(self, constructor: str, *inputs: str, **weights: Weight) -> str:
        """As `module`, but returns a call of it."""
        return f"{self.module(constructor, **weights)}({', '.join(inputs)})"


# Takes a site and the bottoms' variables. Returns an expression for each top, or one for all.
Converter = TypeVar("Converter", bound=Callable[..., str | list[str]])
CONVERTERS: dict[str, Callable[..., str | list[str]]] = {}
_objections: dict[str, Objection] = {}

_REASONS = {
    "it reads files. Put an Input layer in its place.": """AnnotatedData Data DenseImageData
        HDF5Data ImageData ImageLabelmapData ImageSegData VideoData WindowData""",
    "it writes a file.": "HDF5Output",
    "it scores a net against labels.": """Accuracy BoxAnnotatorOHEM CenterLoss ContrastiveLoss
        CtcLoss DetectionEvaluate EuclideanLoss HingeLoss InfogainLoss LabelsequenceAccuracy
        LiftedStructSimilaritySoftmaxLoss MultiBoxLoss MultinomialLogisticLoss SegAccuracy
        SigmoidCrossEntropyLoss SmoothL1Loss SmoothL1LossOHEM SoftmaxWithLoss SoftmaxWithLossOHEM
        WarpCTCLoss""",
    "its margin is for training, and needs labels.": "LargeMarginInnerProduct MarginInnerProduct",
    "its decoding of boxes has no converter.": "Proposal YoloDetectionOutput Yolov3DetectionOutput",
    "its filters differ from PyTorch's, and have no converter.": "Downsample Resample",
    "it runs Python code.": "Python",
}
REFUSED = {kind: reason for reason, kinds in _REASONS.items() for kind in kinds.split()}


def converts(*types: str, unless: Objection | None = None) -> Callable[[Converter], Converter]:
    """`unless` says why a layer's options rule it out, if they do."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(types, converter))
        if unless:
            _objections.update(dict.fromkeys(types, unless))
        return converter

    return register


def objection_to(spec: LayerParameter) -> str | None:
    """Why a layer cannot be exported. It need not be built, so that all can be asked at once."""
    if (kind := layer_class(spec.type)) and kind.runs_user_code:
        return REFUSED["Python"]
    if spec.type in CONVERTERS:
        return _objections[spec.type](spec) if spec.type in _objections else None
    return REFUSED.get(spec.type, "its type is unknown.")
