"""Arrays to and from BlobProto messages."""

from collections.abc import Iterable
from math import prod

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from caffe_facade.errors import WeightsError
from caffe_facade.formats.wire import Pieces, as_field
from caffe_facade.ops.geometry import Shape, require_blob_shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import BlobProto, BlobShape

_LEGACY_AXES = ("num", "channels", "height", "width")
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_LARGEST_MESSAGE = 2**31 - 1  # In bytes. Protobuf counts them in a signed 32-bit integer.
_BLOB_FRAMING = 256  # More than the tags, lengths and shape around a blob's values can take.


def read_shape(saved: BlobProto) -> Shape:
    if _is_legacy(saved):
        return tuple(getattr(saved, axis) for axis in _LEGACY_AXES)
    return tuple(saved.shape.dim)


def read_data(saved: BlobProto) -> HostArray:
    shape = read_shape(saved)
    require_blob_shape(shape, WeightsError)
    listed = saved.double_data or saved.data
    values = np.array(read_raw(saved) if not listed and saved.raw_data else listed, np.float32)
    if values.size != prod(shape):
        raise WeightsError(f"it has shape {shape}, but holds {values.size} values.")
    return values.reshape(shape)


def read_data_as(saved: BlobProto, needed: Shape) -> HostArray:
    """Old files give every blob four axes, padded on the left: a bias is (1, 1, 1, N)."""
    shape = read_shape(saved)
    require_blob_shape(shape, WeightsError)
    if shape != ((1,) * (4 - len(needed)) + needed if _is_legacy(saved) else needed):
        raise WeightsError(f"it has shape {shape}, but this net needs {needed}.")
    return read_data(saved).reshape(needed)


def read_diff(saved: BlobProto) -> HostArray:
    """Flat, and empty unless the blob was saved with its diff."""
    return np.array(saved.double_diff or saved.diff, np.float32)


def blobs_fit(counts: Iterable[int], besides: int = 0) -> bool:
    """Whether one message can hold blobs of so many floats, and `besides` other bytes."""
    return besides + sum(4 * count + _BLOB_FRAMING for count in counts) <= _LARGEST_MESSAGE


def write_blob(out: BlobProto, data: HostArray, diff: HostArray | None = None) -> None:
    out.MergeFromString(b"".join(blob_pieces(data, diff)))


def blob_pieces(data: HostArray, diff: HostArray | None = None) -> Pieces:
    """A BlobProto that points into the arrays, so that saving a net takes no more memory."""
    pieces = _packed(BlobProto.DATA_FIELD_NUMBER, data)
    if diff is not None:
        pieces += _packed(BlobProto.DIFF_FIELD_NUMBER, diff)
    return [*pieces, BlobProto(shape=BlobShape(dim=data.shape)).SerializeToString()]


def append_floats(out: Message, field: int, values: HostArray) -> None:
    """`extend` would make a Python float of each value."""
    out.MergeFromString(b"".join(_packed(field, values)))


def _packed(field: int, values: HostArray) -> Pieces:
    return as_field(field, [values.astype("<f4", copy=False).ravel().view(np.uint8).data])


def read_raw(saved: BlobProto) -> NDArray[np.floating]:
    """NVCaffe's bytes, as a flat view in their own precision."""
    if not saved.HasField("raw_data_type") or saved.raw_data_type not in _RAW_TYPES:
        raise WeightsError("its raw_data_type is not DOUBLE, FLOAT or FLOAT16.")
    content, kind = saved.raw_data, np.dtype(_RAW_TYPES[saved.raw_data_type])
    if len(content) % kind.itemsize:
        raise WeightsError(f"its raw_data is {len(content)} bytes of {kind.name}, so is cut short.")
    return np.frombuffer(content, kind)


def _is_legacy(saved: BlobProto) -> bool:
    return any(saved.HasField(axis) for axis in _LEGACY_AXES)
