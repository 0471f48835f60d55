"""Reads the files that give one image's objects: PASCAL VOC's XML, COCO's JSON, or plain text."""

import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from xml.etree import ElementTree

from caffe_facade.data.lists import read_lines
from caffe_facade.errors import DataError, DefinitionError, located
from caffe_facade.formats.files import AnyPath, read_bytes
from caffe_facade.formats.names import suggestion
from caffe_facade.formats.prototxt import parse_text, read_text
from caffe_facade.formats.sniff import Kind, as_lines, with_replacements
from caffe_facade.proto.caffe_pb2 import LabelMap

LABEL_TYPES = ("xml", "json", "txt")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!(?i:utf))([\w-]+)""")
_LABEL_TYPE_HINT = "For another format, set -label_type."


class Object(NamedTuple):
    label: int
    corners: list[float]  # xmin, ymin, xmax and ymax, in pixels.
    difficult: bool


class Annotations(NamedTuple):
    objects: list[Object]
    size: tuple[float, float] | None  # The image's height and width, if the file states them.


def read_label_map(path: AnyPath, refuse_repeats: bool) -> dict[str, int]:
    """The label of each class name. Unless they are refused, the last of repeated names holds."""
    file_name, labels = os.fsdecode(path), dict[str, int]()
    for item in parse_text(read_text(path, Kind.TEXT), LabelMap, file_name).item:
        if not (item.HasField("name") and item.HasField("label")):
            raise DefinitionError(f"{file_name}: each item needs a name and a label.")
        if refuse_repeats and item.name in labels:
            raise DefinitionError(f"{file_name}: the name {item.name!r} is given more than once.")
        labels[item.name] = item.label
    return labels


def read_annotations(path: str, label_type: str, labels: Mapping[str, int]) -> Annotations:
    content = read_bytes(path)
    if label_type == "txt":
        is_blank = not as_lines(content).strip()
        return Annotations([] if is_blank else _text_objects(path), None)
    with located(path):
        return _from_xml(content, labels) if label_type == "xml" else _from_json(content, labels)


def _from_xml(content: bytes, labels: Mapping[str, int]) -> Annotations:
    try:
        # Expat knows no East Asian encodings, and stops at a stray byte in an unread element.
        declared = _DECLARED_ENCODING.match(content)
        text = content.decode(declared[1].decode(), "replace") if declared else as_lines(content)
        root = ElementTree.fromstring(with_replacements(text).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # Two are for encodings.
        raise DataError(f"it cannot be read as XML ({error}). {_LABEL_TYPE_HINT}") from None
    if root.tag != "annotation":
        raise DataError(f"its outermost element is <{root.tag}>, but must be <annotation>.")
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        with located(f"object {number}"):
            label = _label_of(element.findtext("name", "").strip(), labels)
            corners = [_number(element.findtext(f"bndbox/{name}"), name) for name in _CORNERS]
            is_difficult = _is_set(element.findtext("difficult", "").strip() or 0, "difficult")
            objects.append(Object(label, corners, is_difficult))
    return Annotations(objects, _size(root.findtext("size/height"), root.findtext("size/width")))


def _from_json(content: bytes, labels: Mapping[str, int]) -> Annotations:
    try:
        root = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it cannot be read as JSON ({error}). {_LABEL_TYPE_HINT}") from None
    if not isinstance(entries := _member(root, "annotation"), list):
        raise DataError(
            'it has no list named "annotation". Each image needs a file of its own, with its '
            'entries of COCO\'s "annotations" under that name.'
        )
    objects = []
    for number, entry in enumerate(entries, 1):
        with located(f"annotation {number}"):
            box = _member(entry, "bbox")
            if not isinstance(box, list) or len(box) != 4:
                raise DataError(f"bbox is {box!r}, but must be [x, y, width, height].")
            x, y, width, height = (_number(value, "a value of bbox") for value in box)
            label = _label_of(str(entry.get("category_id", "")), labels)
            is_crowd = _is_set(entry.get("iscrowd", 0), "iscrowd")
            objects.append(Object(label, [x, y, x + width, y + height], is_crowd))
    image = _member(root, "image")
    return Annotations(objects, _size(_member(image, "height"), _member(image, "width")))


def _text_objects(path: str) -> list[Object]:
    objects = []
    for number, line in read_lines(path):
        with located(f"{path}:{number}"):
            if len(words := line.split()) != 5:
                raise DataError(
                    f'{line[:80]!r} is not "label xmin ymin xmax ymax". {_LABEL_TYPE_HINT}'
                )
            label, *corners = map(_number, words, ("the label", *_CORNERS))
            if not label.is_integer():
                raise DataError(f"the label is {words[0]}, but must be an integer.")
            if max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
                raise DataError(
                    f"{line!r} has fractions of the image, as YOLO's labels do, but needs "
                    "xmin, ymin, xmax and ymax in pixels."
                )
            objects.append(Object(int(label), corners, False))
    return objects


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 2**31:
        found = "missing" if value is None else repr(value)
        raise DataError(f"{name} is {found}, but must be a number (below 2^31).")
    return number


def _is_set(value: Any, name: str) -> bool:
    # Some labelling tools write "Unspecified" in every field that they have no use for.
    word = str(value).lower()
    if word not in ("0", "false", "unspecified", "1", "true"):
        raise DataError(f"{name} is {value!r}, but must be 0 or 1.")
    return word in ("1", "true")


def _size(height: Any, width: Any) -> tuple[float, float] | None:
    """Labelling tools write 0 or nothing where they could not tell."""
    size = _number(height or 0, "the height"), _number(width or 0, "the width")
    return size if min(size) >= 1 else None


def _label_of(name: str, labels: Mapping[str, int]) -> int:
    if name not in labels:
        hint = suggestion(name, labels)
        raise DataError(f"its class {name!r} is not a name in the label map. {hint}".rstrip())
    return labels[name]
