"""Finds a layer's class by the type that a definition names."""

import difflib
from typing import TypeVar

from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Layer
from caffe_facade.layer_types.faults import FaultLog
from caffe_facade.proto.caffe_pb2 import LayerParameter

LayerClass = TypeVar("LayerClass", bound=type[Layer])
_classes: dict[str, type[Layer]] = {}


def register(layer_class: LayerClass) -> LayerClass:
    """Make a class the layer type of its own name."""
    _classes[layer_class.__name__] = layer_class
    return layer_class


def layer_type_list() -> list[str]:
    """The layer types that a definition may use."""
    return sorted(_classes)


def layer_class(type_name: str) -> type[Layer] | None:
    return _classes.get(type_name)


def create_layer(spec: LayerParameter, faults: FaultLog) -> Layer:
    if spec.type not in _classes:
        close = difflib.get_close_matches(spec.type, _classes, 1, cutoff=0.85)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise DefinitionError(
            f"unknown layer type {spec.type!r}. {hint}"
            "layer_type_list() gives the known ones, and register_layer() adds your own."
        )
    return _classes[spec.type](spec, faults)
