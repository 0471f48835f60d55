"""Finds what a prototxt says that the schema has no place for."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from caffe_facade.formats.forks import is_harmless, origin
from caffe_facade.formats.outline import Entry, outline

OWN_LAYER = (
    "To add a type, write a subclass of caffe.Layer, decorate it with @caffe.register_layer({}), "
    "and give it its settings in python_param {{ param_str }}."
)


class Unknown(NamedTuple):
    entry: Entry
    layer: Entry | None
    complaint: str  # Empty if the field is known to change nothing.


def without_unknown_fields(text: str, descriptor: Any) -> tuple[str, list[Unknown]]:
    """They are blanked, so that everything else keeps its line and column."""
    found = list(_search(outline(text), descriptor, None))
    pieces: list[str] = []
    done = 0
    for span in (unknown.entry.span for unknown in found):
        if span.start >= done:
            pieces += text[done : span.start], re.sub(".", " ", text[span])
            done = span.stop
    return "".join([*pieces, text[done:]]), found


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence and a space, or nothing."""
    close = difflib.get_close_matches(name, list(known), 1, cutoff=0.85)
    return f"Did you mean {close[0]!r}? " if close else ""


def _search(parent: Entry, descriptor: Any, layer: Entry | None) -> Iterator[Unknown]:
    place = f"layer {layer.layer_name!r}: " if layer else ""
    seen = set()
    for entry in parent.children:
        field = descriptor.fields_by_name.get(entry.name)
        if field is None:
            harmless = is_harmless(descriptor.name, entry.name, entry.value)
            complaint = "" if harmless else place + _no_field(parent, entry, descriptor)
            yield Unknown(entry, layer, complaint)
        elif entry.name in seen and not _is_repeated(field):
            yield Unknown(entry, layer, f"{place}{entry.name} may be given only once.")
        elif field.message_type:
            inner = layer or (entry if entry.name in ("layer", "layers") else None)
            yield from _search(entry, field.message_type, inner)
        elif (enum := field.enum_type) and _is_unknown_name(entry.value, enum):
            yield Unknown(entry, layer, place + _no_value(entry, enum))
        seen.add(entry.name)


def _is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first, and 4 and 5 only the second.
    return bool(
        field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
    )


def _is_unknown_name(value: str, enum: Any) -> bool:
    return value.isidentifier() and value not in enum.values_by_name


def _no_field(parent: Entry, entry: Entry, descriptor: Any) -> str:
    hint = origin(entry.name, descriptor.name) or suggestion(entry.name, descriptor.fields_by_name)
    if descriptor.name.endswith("LayerParameter") and entry.name.endswith("_param"):
        remedy = OWN_LAYER.format("NAME")
    else:
        remedy = "It could change the results, so it is not ignored: correct it or remove it."
        if parent.name.endswith("_param") and descriptor.name != "NetParameter":
            remedy += " @caffe.register_layer adds a layer type of your own."
    return f"{descriptor.name} has no field named {entry.name!r}. {hint}{remedy}"


def _no_value(entry: Entry, enum: Any) -> str:
    hint = origin(entry.value)
    if enum.name == "LayerType":
        hint = hint or suggestion(entry.value, enum.values_by_name)
        return (
            f"unknown layer type {entry.value}. {hint}"
            "`layers` entries take only the types of 2014. Any other needs the current format, "
            "`layer` with the type in quotes, and @caffe.register_layer adds your own."
        )
    known = ", ".join(enum.values_by_name)
    return f"{entry.name} has no value named {entry.value}. {hint}Use one of: {known}."
