"""Finds a layer's class by the type that a definition names."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from caffe_facade.engine.faults import FaultLog
from caffe_facade.formats import unsupported_fields
from caffe_facade.formats.forks import origin
from caffe_facade.formats.names import suggestion
from caffe_facade.formats.unknown_fields import OWN_LAYER
from caffe_facade.formats.unsupported_fields import FieldError
from caffe_facade.layer_types.base import Layer, Source
from caffe_facade.proto.caffe_pb2 import LayerParameter

LayerClass = TypeVar("LayerClass", bound=type[Layer])
_Test = Callable[[LayerParameter], bool]
_classes: dict[str, type[Layer]] = {}
_variants: dict[str, tuple[_Test, type[Layer]]] = {}


def register(layer_class: LayerClass) -> LayerClass:
    """Make a class the layer type of its own name."""
    _classes[layer_class.__name__] = layer_class
    return layer_class


def register_variant(type_name: str, applies: _Test) -> Callable[[LayerClass], LayerClass]:
    """Have a class stand in for a type, in the definitions that mean a fork's layer by its name."""

    def decorate(layer_class: LayerClass) -> LayerClass:
        _variants[type_name] = applies, layer_class
        return layer_class

    return decorate


def layer_type_list() -> list[str]:
    """The layer types that a definition may use."""
    return sorted(_classes)


def layer_class(type_name: str) -> type[Layer] | None:
    return _classes.get(type_name)


def unsupported(spec: LayerParameter) -> Iterator[FieldError]:
    """An unknown type, or the shared options that a known one would not honour.

    A Python layer is handed its whole definition, so it may honour any.
    """
    kind = _classes.get(spec.type)
    if kind is None:
        hint = origin(spec.type) or suggestion(spec.type, _classes)
        remedy = OWN_LAYER.format(f'"{spec.type}"')
        yield FieldError(f"unknown layer type {spec.type!r}. {hint}{remedy}", spec, ("type",))
    elif issubclass(kind, Source):
        yield from unsupported_fields.refused_fields(spec, unsupported_fields.SOURCE_FIELDS)
    elif kind.is_loss:
        yield from unsupported_fields.refused_loss_fields(spec)


def create_layer(spec: LayerParameter, faults: FaultLog) -> Layer:
    for refusal in unsupported(spec):
        raise refusal
    if spec.type in _variants:
        applies, variant = _variants[spec.type]
        if applies(spec):
            return variant(spec, faults)
    return _classes[spec.type](spec, faults)
