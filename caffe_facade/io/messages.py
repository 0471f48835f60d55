"""Arrays to and from Caffe's messages, as pycaffe converts them."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe_facade.errors import ShapeError, located
from caffe_facade.formats.blobs import read_raw, read_shape, write_blob
from caffe_facade.ops.geometry import require_blob_shape
from caffe_facade.proto import caffe_pb2


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> NDArray[np.float64]:
    """The data or the diff of a message, such as a mean file's."""
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    is_raw = not (values or return_diff) and blob.raw_data
    array = np.array(read_raw(blob) if is_raw else values, np.float64)
    return _shaped(array, read_shape(blob), "blob")


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> caffe_pb2.BlobProto:
    """A message of the array's shape, with its values as float32."""
    blob = caffe_pb2.BlobProto()
    write_blob(blob, np.asarray(arr), None if diff is None else np.asarray(diff))
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    """Serialize arrays as one BlobProtoVector."""
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[NDArray[np.float64]]:
    """The arrays of a serialized BlobProtoVector."""
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: NDArray[Any], label: int | None = None) -> caffe_pb2.Datum:
    """A database record of a (channels, height, width) array: bytes if uint8, else floats."""
    if arr.ndim != 3:
        raise ShapeError(f"A datum is (channels, height, width), but the array is {arr.shape}.")
    datum = caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2])
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.astype(float).ravel().tolist())
    if label is not None:
        if int(label) != label:
            raise TypeError(f"A datum's label is a whole number, not {label!r}.")
        datum.label = int(label)
    return datum


def datum_to_array(datum: caffe_pb2.Datum) -> NDArray[Any]:
    """A record's (channels, height, width) array, of uint8 or float64."""
    shape = (datum.channels, datum.height, datum.width)
    if datum.data:
        pixels = np.frombuffer(datum.data, np.uint8).copy()
        return _shaped(pixels, shape, "encoded datum" if datum.encoded else "datum")
    return _shaped(np.array(datum.float_data, np.float64), shape, "datum")


def _shaped(values: NDArray[Any], shape: tuple[int, ...], kind: str) -> NDArray[Any]:
    with located(f"The {kind}"):
        require_blob_shape(shape)
    if values.size != prod(shape):
        raise ShapeError(f"The {kind} has shape {shape}, but holds {values.size} values.")
    return values.reshape(shape)
