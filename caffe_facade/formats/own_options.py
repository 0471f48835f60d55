"""The settings of a layer from `register_layer`, which are read without a schema."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf import text_encoding, text_format

from caffe_facade import user_code
from caffe_facade.formats.outline import Entry, outline
from caffe_facade.formats.syntax import GAP, MalformedError, Parser
from caffe_facade.formats.unknown_fields import blanked, own_blocks, unknown_fields
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter

Options = dict[str, Any]
_FIRST_NUMBER_NOT_BVLCS = 52001
_NETS_OF_A_SOLVER = "net_param", "train_net_param", "test_net_param"
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}
_OPENS_LIST = re.compile(rf"\w+{GAP}:?{GAP}\[")
# Protobuf also takes INFINITY and the like for numbers, but those are likelier an enum's names.
_NUMBER = re.compile(r"[-+.\d]|inf$|nan$")


def set_aside(text: str) -> tuple[str, list[str]]:
    """The text without what the schema cannot take of such layers, and each layer's own blocks."""
    if not any(name in text for name in user_code.registered_types):
        return text, []
    root = outline(text)
    if root.flaw:
        return text, []
    spans, options = [], []
    for layer in _layer_entries(root):
        kept = []
        for block in own_blocks(layer):
            field = LayerParameter.DESCRIPTOR.fields_by_name.get(block.name)
            is_stock = field and field.number < _FIRST_NUMBER_NOT_BVLCS
            fits = len(layer.find(block.name)) == 1 and _fits_schema(text[block.span])
            if not (is_stock and fits):
                kept.append(block)
            if field and is_stock:
                spans += [found.entry.span for found in unknown_fields(block, field.message_type)]
            elif not fits:
                spans.append(block.span)
        options.append("\n".join({block.span.start: text[block.span] for block in kept}.values()))
    return blanked(text, sorted(spans, key=lambda span: span.start)), options


def attach(definition: object, options: Sequence[str]) -> None:
    """Keep what `set_aside` gave in the layers themselves, so that every copy of them has it."""
    for layer, own in zip(_layers(definition), options, strict=False):
        if own:
            layer.own_options = own.encode(errors="surrogateescape")


def options_of(spec: LayerParameter) -> Options:
    """A script may have set a fork's block in the message, where there was no text to read."""
    blocks = LayerParameter()
    for field, value in spec.ListFields():
        if field.message_type and field.number >= _FIRST_NUMBER_NOT_BVLCS:
            getattr(blocks, field.name).MergeFrom(value)
            getattr(blocks, field.name).SetInParent()
    known, own = text_format.MessageToString(blocks), _own_text(spec)
    return _as_dict(outline(known).children, known) | _as_dict(outline(own).children, own)


def _own_text(spec: LayerParameter) -> str:
    return spec.own_options.decode(errors="surrogateescape")


def drop_parsed_copies(definition: object) -> None:
    """Before printing, leave each block that is in `own_options` only there."""
    for layer in _layers(definition):
        for name in {block.name for block in outline(_own_text(layer)).children}:
            if name in layer.DESCRIPTOR.fields_by_name:
                layer.ClearField(name)


def add_block(spec: LayerParameter, name: str, fields: Mapping[str, Any]) -> None:
    """For a script that writes a net."""
    spec.own_options += _as_text(name, fields).encode()


def _as_text(name: str, value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers.
    if isinstance(value, Mapping):
        return f"{name} {{ {''.join(_as_text(*field) for field in value.items())}}} "
    if isinstance(value, list | tuple):
        return "".join(_as_text(name, item) for item in value)
    if isinstance(value, str | os.PathLike):
        return f'{name}: "{text_encoding.CEscape(os.fsencode(value), as_utf8=False)}" '
    if not isinstance(value, int | float):
        raise TypeError(f"{name} takes numbers, booleans, strings or dicts, not {value!r}.")
    return f"{name}: {str(value).lower()} "


def _layer_entries(root: Entry) -> list[Entry]:
    nets = [root, *(net for name in _NETS_OF_A_SOLVER for net in root.find(name))]
    return [layer for net in nets for layer in net.find("layer")]


def _layers(definition: object) -> Iterator[LayerParameter]:
    """In the order of `_layer_entries`."""
    if isinstance(definition, NetParameter):
        yield from definition.layer
    elif isinstance(definition, SolverParameter):
        for net in definition.net_param, definition.train_net_param, *definition.test_net_param:
            yield from net.layer


def _fits_schema(block: str) -> bool:
    with suppress(MalformedError):
        Parser(block).read_into(LayerParameter())
        return True
    return False


def _as_dict(fields: Sequence[Entry], text: str) -> Options:
    counts, options = Counter(entry.name for entry in fields), dict[str, Any]()
    for entry in fields:
        if counts[entry.name] > 1 or _OPENS_LIST.match(text, entry.span.start):
            options.setdefault(entry.name, []).append(_value(entry, text))
        else:
            options[entry.name] = _value(entry, text)
    return options


def _value(entry: Entry, text: str) -> Any:
    """An enum's value is its name."""
    if entry.is_quoted:
        return entry.value
    if not entry.value:
        return _as_dict(entry.children, text)
    word = re.sub(GAP, "", entry.value)  # A sign may stand apart from its number.
    if _NUMBER.match(word):
        with suppress(ValueError):
            return text_format.ParseInteger(word, is_signed=True, is_long=True)
        with suppress(ValueError):
            return text_format.ParseFloat(word)
    return _BOOLEANS.get(word, word)
