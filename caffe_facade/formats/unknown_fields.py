"""Finds what a prototxt says that the schema has no place for."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from caffe_facade import user_code
from caffe_facade.formats.forks import is_harmless, origin
from caffe_facade.formats.names import suggestion
from caffe_facade.formats.outline import Entry, outline
from caffe_facade.formats.syntax import LISTS_OF_FORKS, is_repeated

OWN_LAYER = (
    "To add a type, write a subclass of caffe.Layer, decorate it with @caffe.register_layer({}), "
    "and load its module with -plugin. Its own blocks reach it as self.options."
)


class Unknown(NamedTuple):
    entry: Entry
    layer: Entry | None
    complaint: str  # Empty if the field is known to change nothing.


def without_unknown_fields(text: str, descriptor: Any) -> tuple[str, list[Unknown]]:
    """A malformed text is left as it is, since one missing brace makes all that follows unknown."""
    root = outline(text)
    found = [] if root.flaw else list(unknown_fields(root, descriptor))
    return blanked(text, (unknown.entry.span for unknown in found)), found


def blanked(text: str, spans: Iterable[slice]) -> str:
    """Everything else keeps its line and column."""
    pieces: list[str] = []
    done = 0
    for span in spans:
        if span.start >= done:
            gap = "\n".join(" " * len(line) for line in text[span].split("\n"))
            pieces += text[done : span.start], gap
            done = span.stop
    return "".join([*pieces, text[done:]])


def unknown_fields(
    parent: Entry, descriptor: Any, layer: Entry | None = None, outer: Sequence[Any] = ()
) -> Iterator[Unknown]:
    """In the order of the text. `outer` are the descriptors of the messages around `parent`."""
    seen = set()
    own = {id(block) for block in own_blocks(parent)} if parent is layer else set()
    for entry in parent.children:
        if id(entry) in own:
            continue
        field, complaint = descriptor.fields_by_name.get(entry.name), ""
        if field is None and is_harmless(descriptor.name, entry.name, entry.value):
            yield Unknown(entry, layer, "")
        elif field is None:
            complaint = _no_field(parent, entry, descriptor, outer)
        elif entry.name in seen and not _may_repeat(descriptor, field):
            complaint = f"{entry.name} may be given only once."
        elif field.message_type:
            inner = layer or (entry if entry.name in ("layer", "layers") else None)
            yield from unknown_fields(entry, field.message_type, inner, [*outer, descriptor])
        elif (enum := field.enum_type) and _is_unknown_name(entry, enum):
            complaint = _no_value(entry, enum)
        if complaint:
            place = f"layer {layer.layer_name!r}: " if layer else ""
            yield Unknown(entry, layer, place + complaint)
        seen.add(entry.name)


def own_blocks(layer: Entry) -> list[Entry]:
    """The blocks of a layer from `register_layer`, which need not fit the schema."""
    if layer.name != "layer" or user_code.registered_types.isdisjoint(layer.values("type")):
        return []
    blocks = (entry for entry in layer.children if not (entry.value or entry.is_quoted))
    return [b for b in blocks if b.name.endswith("_param") and b.name != "python_param"]


def _may_repeat(descriptor: Any, field: Any) -> bool:
    return is_repeated(field) or (descriptor.name, field.name) in LISTS_OF_FORKS


def _is_unknown_name(entry: Entry, enum: Any) -> bool:
    return entry.is_quoted or (
        entry.value.isidentifier() and entry.value not in enum.values_by_name
    )


def _no_field(parent: Entry, entry: Entry, descriptor: Any, outer: Sequence[Any]) -> str:
    start, hint = (
        f"{descriptor.name} has no field named {entry.name!r}.",
        origin(entry.name, descriptor.name),
    )
    if not hint and any(entry.name in around.fields_by_name for around in outer):
        block = f"the `{parent.name}` of line {parent.line}"
        return f"{start} It belongs outside {block}: is a closing brace missing?"
    hint = hint or _home(parent, entry, descriptor) or _alike(entry.name, descriptor.fields_by_name)
    if descriptor.name.endswith("LayerParameter") and entry.name.endswith("_param"):
        remedy = OWN_LAYER.format("NAME")
    else:
        remedy = "It could change the results, so it is not ignored: correct it or remove it."
        if parent.name.endswith("_param") and descriptor.name != "NetParameter":
            remedy += " @caffe.register_layer adds a layer type of your own."
    return f"{start} {hint}{remedy}"


def _alike(name: str, known: Iterable[str]) -> str:
    """Blocks are compared without their common ending, which would make any two look alike."""
    if not name.endswith("_param"):
        return suggestion(name, known)
    stems = [other.removesuffix("_param") for other in known if other.endswith("_param")]
    close = get_close_matches(name.removesuffix("_param"), stems, n=1, cutoff=0.8)
    return suggestion(name, [f"{stem}_param" for stem in close])


def _home(parent: Entry, entry: Entry, descriptor: Any) -> str:
    """Names the block beside a field that has a place for it."""
    for block in parent.children:
        field = descriptor.fields_by_name.get(block.name)
        is_options = field and field.message_type and block.name.endswith("_param")
        if is_options and entry.name in field.message_type.fields_by_name:
            return f"It belongs inside {block.name}. "
    return ""


def _no_value(entry: Entry, enum: Any) -> str:
    if entry.value in enum.values_by_name:
        return f"write {entry.name}: {entry.value} without quotes."
    hint = origin(entry.value) or suggestion(entry.value, enum.values_by_name)
    if enum.name == "LayerType":
        if entry.is_quoted:
            return "a type in quotes needs the current format: write `layer`, not `layers`."
        return (
            f"unknown layer type {entry.value}. {hint}"
            "`layers` entries take only the types of 2014. Any other needs the current format, "
            "`layer` with the type in quotes, and @caffe.register_layer adds your own."
        )
    known = ", ".join(enum.values_by_name)
    return f"{entry.name} has no value named {entry.value}. {hint}Use one of: {known}."
