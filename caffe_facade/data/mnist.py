"""Converts the IDX files of MNIST and its look-alikes to a database."""

import gzip
import zlib
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe_facade import glog
from caffe_facade.data.lmdb_store import write_database
from caffe_facade.errors import DataError
from caffe_facade.formats.files import read_bytes
from caffe_facade.proto.caffe_pb2 import Datum

_GZIP = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\0\0\x08"


def convert_mnist(image_file: Path, label_file: Path, database: Path) -> None:
    images, labels = _read_idx(image_file, 3, "images"), _read_idx(label_file, 1, "labels")
    count, height, width = images.shape
    if count != len(labels) or not count:
        raise DataError(f"{image_file} has {count} images, and {label_file} {len(labels)} labels.")
    glog.info(f"A total of {count} items.")
    glog.info(f"Rows: {height} Cols: {width}")
    datums = (
        Datum(channels=1, height=height, width=width, data=image.tobytes(), label=label)
        for image, label in zip(images, labels.tolist(), strict=True)
    )
    write_database(database, ((b"%08d" % n, d.SerializeToString()) for n, d in enumerate(datums)))
    glog.info(f"Processed {count} files.")


def _read_idx(path: Path, axes: int, what: str) -> NDArray[np.uint8]:
    content = read_bytes(path)
    if content.startswith(_GZIP):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a damaged gzip file: {error}") from None
    header = 4 + 4 * axes
    if not content.startswith(_UNSIGNED_BYTES + bytes([axes])) or len(content) < header:
        raise DataError(
            f"{path} is not an IDX file of {what}. The images come first, then the labels."
        )
    shape = np.frombuffer(content, ">u4", axes, offset=4).tolist()
    if (held := len(content) - header) < prod(shape):
        raise DataError(f"{path} is cut short: it has {held} of {prod(shape)} bytes of {what}.")
    return np.frombuffer(content, np.uint8, prod(shape), header).reshape(shape)
