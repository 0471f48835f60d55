"""Finds the function that writes a layer type as ONNX operations, or the reason there is none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from caffe_facade.deploy.axes import Axes
from caffe_facade.deploy.reading import Objection
from caffe_facade.formats.forks import origin
from caffe_facade.layer_types.registry import layer_class
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.onnx_export.builder import Builder, Value
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import LayerParameter


@dataclass(frozen=True)
class Site:
    """A layer that is being converted."""

    builder: Builder
    node: Node
    folded: list[HostArray] | None = None  # Parameters that also do the work of later layers.

    @property
    def spec(self) -> LayerParameter:
        return self.node.spec

    @property
    def layer(self) -> Any:
        return self.node.layer

    @property
    def top_shape(self) -> Shape:
        return self.node.tops[0].shape

    @property
    def arrays(self) -> list[HostArray]:
        """The parameters' values."""
        return self.folded or [blob.values.peek() for blob in self.node.layer.blobs]

    def param(self, index: int, shape: Shape | None = None) -> Value:
        """A parameter as a constant, which the layers that share it share too."""
        if self.folded:
            array = self.folded[index]
            return self.builder.constant(array.reshape(shape or array.shape), f"param{index}")
        values = self.node.layer.blobs[index].values
        array = values.peek() if shape is None else values.peek().reshape(shape)
        return self.builder.constant(array, f"param{index}", (values.storage, array.shape))


# Takes a site and the bottoms, and returns the tops.
Converter = TypeVar("Converter", bound=Callable[..., Value | Sequence[Value]])
CONVERTERS: dict[str, Callable[..., Value | Sequence[Value]]] = {}
_objections: dict[str, Objection] = {}
_any_size: dict[str, bool | Objection] = {}

REFUSED = {
    **dict.fromkeys(
        ["Data", "HDF5Data", "ImageData", "WindowData"],
        "it reads files. Put an Input layer in its place.",
    ),
    **dict.fromkeys(
        """Accuracy ContrastiveLoss EuclideanLoss HingeLoss InfogainLoss MultinomialLogisticLoss
        SigmoidCrossEntropyLoss SmoothL1Loss""".split(),  # noqa: SIM905
        "it scores a net against labels. Remove it.",
    ),
    "SoftmaxWithLoss": "it scores a net against labels. Put a Softmax layer in its place.",
    "HDF5Output": "it writes a file. Remove it.",
    "Python": "it runs Python code.",
}


def converts(
    *types: str, unless: Objection | None = None, any_size: bool | Objection = False
) -> Callable[[Converter], Converter]:
    """`unless` says why a layer's options rule it out, if they do.

    `any_size` vouches that the converter takes the size of no varying axis from the net as it is
    now. Without it, -dynamic_size refuses the layer. A function gives the exceptions, as `unless`.
    """

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(types, converter))
        _any_size.update(dict.fromkeys(types, any_size))
        if unless:
            _objections.update(dict.fromkeys(types, unless))
        return converter

    return register


def refuses(types: str, reason: str) -> None:
    """`types` are names between spaces."""
    REFUSED.update(dict.fromkeys(types.split(), reason))


def objection_to(spec: LayerParameter) -> str | None:
    """Why a layer cannot be exported. It need not be built, so that all can be asked at once."""
    if (kind := layer_class(spec.type)) and kind.runs_user_code:
        return REFUSED["Python"]
    if spec.type in CONVERTERS:
        return _objections[spec.type](spec) if spec.type in _objections else None
    return REFUSED.get(spec.type, f"its type is unknown. {origin(spec.type)}".rstrip())


def bound_to_size(graph: Graph, axes: Axes) -> list[tuple[LayerParameter, str]]:
    """The layers that meet a free height or width, and would be right only at the present one."""
    sized, problems = {blob for blob, _ in axes.sized}, []
    for node in graph.nodes:
        rule = _any_size[node.spec.type]
        if sized.intersection(node.spec.bottom) and rule is not True:
            why = rule(node.spec) if rule else "its converter works for one size only."
            problems += [(node.spec, why)] if why else []
    return problems
