"""Batches of transformed images and labels from a database of Datum records."""

from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from caffe_facade import rng
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.data.lmdb_store import Database, Record
from caffe_facade.data.transform import Image, Transform
from caffe_facade.errors import DataError
from caffe_facade.proto.caffe_pb2 import Datum


class Position(NamedTuple):
    """All that decides a batch: its first record, and the draw for its crops and mirrors."""

    key: bytes = b""
    batches: int = 0


class Batch(NamedTuple):
    images: HostArray
    labels: HostArray


class BatchReader:
    def __init__(self, database: Database, size: int, transform: Transform) -> None:
        self._database, self._size, self._transform = database, size, transform
        self._stream = rng.Stream()

    def first_shape(self) -> Shape:
        records, _ = self._database.read(Position().key, 1)
        return self._size, *self._decode(records)[2]

    def read(self, position: Position) -> tuple[Batch, Position]:
        """The batch at `position`, and the position after it."""
        records, next_key = self._database.read(position.key, self._size)
        images, labels, shape = self._decode(records)
        transformed = self._transform.apply(images, shape, self._stream.at(position.batches))
        batch = Batch(transformed, np.array(labels, np.float32))
        return batch, Position(next_key, position.batches + 1)

    def _decode(self, records: list[Record]) -> tuple[list[Image], list[int], Shape]:
        images, labels = [], []
        common: Shape = ()
        for key, value in records:
            try:
                image, label = decode_datum(value)
                shape = self._transform.output_shape(image.shape)
                if shape != (common := common or shape):
                    raise DataError(
                        f"its shape is {shape}, but its batch began with {common}. "
                        "Set crop_size, or resize the images."
                    )
            except DataError as error:
                name = key.decode(errors="backslashreplace")
                raise DataError(f"record {name!r} of {self._database.path}: {error}") from None
            images.append(image)
            labels.append(label)
        return images, labels, common


def decode_datum(serialized: bytes) -> tuple[Image, int]:
    try:
        datum = Datum.FromString(serialized)
    except DecodeError:
        raise DataError("it is not a Datum message.") from None
    if datum.encoded:
        raise DataError(
            "it is an encoded image, and this version reads only raw pixels and floats."
        )
    shape, pixels = (datum.channels, datum.height, datum.width), datum.data
    values = np.frombuffer(pixels, np.uint8) if pixels else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != shape[0] * shape[1] * shape[2]:
        raise DataError(f"it gives its shape as {shape}, and holds {values.size} values.")
    return values.reshape(shape), datum.label
