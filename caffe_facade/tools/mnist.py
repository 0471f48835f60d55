"""Converts the IDX files of MNIST and its look-alikes to a database."""

import gzip
import zlib
from collections.abc import Iterable
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng
from caffe_facade.data.datums import encode_datum
from caffe_facade.data.db.databases import write_database
from caffe_facade.errors import DataError
from caffe_facade.formats.files import read_bytes
from caffe_facade.formats.sniff import describe
from caffe_facade.util import glog

_GZIP = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\0\0\x08"
_Bytes = NDArray[np.uint8]


def convert_mnist(
    image_file: Path, label_file: Path, database: Path, backend: str = "lmdb"
) -> None:
    images, labels = _read_set(image_file, label_file)
    _write(database, backend, images[:, None], labels.tolist())


def convert_mnist_pairs(image_file: Path, label_file: Path, database: Path, backend: str) -> None:
    """As many random pairs as there are images: two channels, labelled 1 if of the same class."""
    images, labels = _read_set(image_file, label_file)
    pairs = rng.Stream().next().integers(len(images), size=(len(images), 2))
    alike = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    _write(database, backend, (images[pair] for pair in pairs), alike.astype(int).tolist())


def _write(database: Path, backend: str, images: Iterable[_Bytes], labels: list[int]) -> None:
    datums = enumerate(map(encode_datum, images, labels))
    write_database(database, backend, ((b"%08d" % n, datum) for n, datum in datums), len(labels))
    glog.info(f"Processed {len(labels)} files.")


def _read_set(image_file: Path, label_file: Path) -> tuple[_Bytes, _Bytes]:
    images, labels = _read_idx(image_file, 3, "images"), _read_idx(label_file, 1, "labels")
    count, height, width = images.shape
    if count != len(labels) or not count:
        raise DataError(f"{image_file} has {count} images, and {label_file} {len(labels)} labels.")
    if not images.size:
        raise DataError(f"{image_file} has images of {height} x {width}, which hold no pixels.")
    glog.info(f"A total of {count} items.")
    glog.info(f"Rows: {height} Cols: {width}")
    return images, labels


def _read_idx(path: Path, axes: int, what: str) -> _Bytes:
    content = read_bytes(path)
    if content.startswith(_GZIP):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a damaged gzip file: {error}") from None
    header = 4 + 4 * axes
    if not content.startswith(_UNSIGNED_BYTES + bytes([axes])) or len(content) < header:
        if found := describe(content):
            raise DataError(f"{path} is {found}, not an IDX file of {what}.")
        raise DataError(
            f"{path} is not an IDX file of {what}. The images come first, then the labels."
        )
    shape = np.frombuffer(content, ">u4", axes, offset=4).tolist()
    if (held := len(content) - header) < prod(shape):
        raise DataError(f"{path} is cut short: it has {held} of {prod(shape)} bytes of {what}.")
    return np.frombuffer(content, np.uint8, prod(shape), header).reshape(shape)
