"""Finds a layer's class by the type that a definition names."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from caffe_facade import user_code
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
_variants: dict[str, list[tuple[_Test, type[Layer]]]] = {}


def register(layer_class: LayerClass) -> LayerClass:
    """Make a class the layer type of its own name."""
    _classes[layer_class.__name__] = layer_class
    return layer_class


def register_variant(type_name: str, applies: _Test) -> Callable[[LayerClass], LayerClass]:
    """Have a class stand in for a type, in the definitions that mean a fork's layer by its name."""

    def decorate(layer_class: LayerClass) -> LayerClass:
        _variants.setdefault(type_name, []).append((applies, layer_class))
        return layer_class

    return decorate


def layer_type_list() -> list[str]:
    """The layer types that a definition may use."""
    user_code.load_plugins()
    return sorted(_classes)


def built_in() -> list[type[Layer]]:
    return [kind for kind in _classes.values() if not kind.runs_user_code]


def layer_class(type_name: str) -> type[Layer] | None:
    return _classes.get(type_name)


def class_for(spec: LayerParameter) -> type[Layer] | None:
    """That of its type, or the variant that stands in for it."""
    kind = _classes.get(spec.type)
    variants = _variants.get(spec.type, ()) if kind and not kind.runs_user_code else ()
    return next((variant for applies, variant in variants if applies(spec)), kind)


def unsupported(spec: LayerParameter) -> Iterator[FieldError]:
    """An unknown type, or the shared options that a known one would not honour.

    A Python layer is handed its whole definition, so it may honour any.
    """
    kind = class_for(spec)
    if kind is None:
        hint = origin(spec.type) or suggestion(spec.type, _classes)
        remedy = OWN_LAYER.format(f'"{spec.type}"')
        if switch := user_code.ban():
            remedy = f"If a plug-in has it, that is forbidden by {switch}."
        yield FieldError(f"unknown layer type {spec.type!r}. {hint}{remedy}", spec, ("type",))
    elif not kind.runs_user_code:
        for fields, applies in (
            (unsupported_fields.SOURCE_FIELDS, issubclass(kind, Source)),
            (unsupported_fields.LOSS_FIELDS, kind.is_loss),
            (unsupported_fields.WINDOW_FIELDS, True),
        ):
            if applies:
                yield from unsupported_fields.refused_fields(spec, fields, kind.obeys)


def create_layer(spec: LayerParameter, faults: FaultLog) -> Layer:
    for refusal in unsupported(spec):
        raise refusal
    return (class_for(spec) or _classes[spec.type])(spec, faults)
