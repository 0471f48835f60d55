"""The weights in a caffemodel of any age, from any fork.

Forks give the same field numbers different meanings, so one's settings can be malformed by
another's schema. They all agree on a layer's name, type and blobs, and nothing else is decoded.
"""

import os
from math import prod
from typing import Any, NamedTuple

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from caffe_facade.errors import WeightsError
from caffe_facade.formats.blobs import read_shape
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.messages import read_binary_message
from caffe_facade.formats.names import as_text
from caffe_facade.proto.caffe_pb2 import DESCRIPTOR, BlobProto

# Each field's number, and its message if it is not a string. A V1 type is an enum, and is left out.
_BLOB = f".{BlobProto.DESCRIPTOR.full_name}"
_MESSAGES = {
    "NetParameter": {"old": (2, "V1Layer"), "current": (100, "Layer")},
    "Layer": {"name": (1, ""), "type": (2, ""), "blobs": (7, _BLOB)},
    "V1Layer": {"nested": (1, "V0Layer"), "name": (4, ""), "blobs": (6, _BLOB)},
    "V0Layer": {"name": (1, ""), "type": (2, ""), "blobs": (50, _BLOB)},
}


class SavedLayer(NamedTuple):
    name: str
    type: str
    blobs: list[BlobProto]


def _net_class() -> Any:
    file = FileDescriptorProto(
        name="weights.proto", package="weights", dependency=[DESCRIPTOR.name]
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            if kind:
                field.label, field.type = field.LABEL_REPEATED, FieldDescriptorProto.TYPE_MESSAGE
                field.type_name = kind if kind == _BLOB else f".weights.{kind}"
            else:
                field.label, field.type = field.LABEL_OPTIONAL, FieldDescriptorProto.TYPE_BYTES
    added = DESCRIPTOR.pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name["NetParameter"])


_Net = _net_class()


def read_weights(path: AnyPath) -> list[SavedLayer]:
    net = read_binary_message(path, _Net, "a caffemodel", WeightsError)
    entries = [*net.current, *(old.nested[0] if old.nested else old for old in net.old)]
    if not entries:
        raise WeightsError(f"{os.fsdecode(path)}: it holds no layers, so it is not a caffemodel.")
    layers = [
        SavedLayer(as_text(entry.name), as_text(getattr(entry, "type", b"")), list(entry.blobs))
        for entry in entries
    ]
    _move_statistics_first(layers)
    return layers


def _move_statistics_first(layers: list[SavedLayer]) -> None:
    """Up to 0.15, NVCaffe's BatchNorm kept its scale and shift first, and its one number last."""
    norms = [layer.blobs for layer in layers if layer.type == "BatchNorm" and len(layer.blobs) == 5]
    # A layer of one channel looks the same in both orders, so the whole file decides.
    if any(prod(read_shape(blobs[4])) == 1 < prod(read_shape(blobs[2])) for blobs in norms):
        for blobs in norms:
            blobs[:] = blobs[2:] + blobs[:2]
