"""Converts the binary batch files of CIFAR-10 to a training and a test database."""

from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe_facade.data.datums import encode_datum
from caffe_facade.data.db.databases import Put, new_databases, put_all
from caffe_facade.errors import DataError
from caffe_facade.formats.files import read_bytes
from caffe_facade.formats.sniff import describe
from caffe_facade.util import glog

_SHAPE = 3, 32, 32
_ROW_BYTES = 1 + prod(_SHAPE)  # The label comes first.
_TRAINING_BATCHES = 5


def convert_cifar(source: Path, folder: Path, backend: str) -> None:
    train, test = (folder / f"cifar10_{part}_{backend}" for part in ("train", "test"))
    test_rows, batches = _read_batch(source / "test_batch.bin"), []
    glog.info("Writing Training data")
    for number in range(1, _TRAINING_BATCHES + 1):
        glog.info(f"Training Batch {number}")
        batches.append(_read_batch(source / f"data_batch_{number}.bin"))
    with new_databases([train, test], backend) as (put_train, put_test):
        _write(put_train, [row for batch in batches for row in batch])
        glog.info("Writing Testing data")
        _write(put_test, list(test_rows))


def _read_batch(path: Path) -> NDArray[np.uint8]:
    content = read_bytes(path)
    if not content or len(content) % _ROW_BYTES:
        hint = f" It is {found}." if (found := describe(content)) else ""
        raise DataError(
            f"{path} has {len(content)} bytes, but a batch of CIFAR-10's binary version has "
            f"{_ROW_BYTES} for each image.{hint}"
        )
    return np.frombuffer(content, np.uint8).reshape(-1, _ROW_BYTES)


def _write(put: Put, rows: list[NDArray[np.uint8]]) -> None:
    digits = max(5, len(str(len(rows) - 1)))
    records = (
        (b"%0*d" % (digits, number), encode_datum(row[1:].reshape(_SHAPE), int(row[0])))
        for number, row in enumerate(rows)
    )
    put_all(put, records, len(rows))
