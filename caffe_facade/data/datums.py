"""Images to and from Datum records."""

from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError

from caffe_facade.data import images
from caffe_facade.data.transform import Image
from caffe_facade.errors import DataError
from caffe_facade.formats.blobs import append_floats
from caffe_facade.proto.caffe_pb2 import DESCRIPTOR, Datum

_kind = attrgetter("encoded", "channels", "height", "width")


def _with_repeated_label() -> Any:
    """caffe_ocr's Datum. A stock one reads the same records, but sees only their last label."""
    file = FileDescriptorProto(name="labels.proto", package="labels")
    Datum.DESCRIPTOR.CopyToProto(message := file.message_type.add())
    label = next(field for field in message.field if field.name == "label")
    label.label = FieldDescriptorProto.LABEL_REPEATED
    added = DESCRIPTOR.pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name["Datum"])


_DatumWithLabels = _with_repeated_label()


def parse_datum(serialized: bytes) -> Any:
    """As a Datum, but its `label` is a list."""
    try:
        return _DatumWithLabels.FromString(serialized)
    except DecodeError:
        raise DataError("it is not a Datum message.") from None


def decode_datum(serialized: bytes, colors: images.Colors) -> tuple[Image, int]:
    """`colors` applies to encoded images alone."""
    datum = parse_datum(serialized)
    return datum_image(datum, colors), last_label(datum)


def last_label(datum: Any) -> int:
    return int(labels[-1]) if (labels := datum.label) else 0


def datum_image(datum: Any, colors: images.Colors) -> Image:
    if datum.encoded:
        return images.decode(datum.data, colors)
    shape, pixels = (datum.channels, datum.height, datum.width), datum.data
    values = np.frombuffer(pixels, np.uint8) if pixels else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != shape[0] * shape[1] * shape[2]:
        raise DataError(f"it gives its shape as {shape}, and holds {values.size} values.")
    return values.reshape(shape)


def stack_datums(serialized: Sequence[bytes]) -> tuple[images.Pixels, list[int]] | None:
    """The images and labels all at once, if the records are sound and hold bytes of one shape."""
    try:
        datums = list(map(Datum.FromString, serialized))
    except DecodeError:
        return None
    (encoded, *shape), *others = set(map(_kind, datums))
    if encoded or others or min(shape) < 1:
        return None
    pixels = [datum.data for datum in datums]
    if set(map(len, pixels)) != {prod(shape)}:
        return None
    stack = np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, *shape)
    return stack, [datum.label for datum in datums]


def encode_datum(image: Image, label: int | None = None) -> bytes:
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, label=label)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
    else:
        append_floats(datum, Datum.FLOAT_DATA_FIELD_NUMBER, image)
    return datum.SerializeToString()
