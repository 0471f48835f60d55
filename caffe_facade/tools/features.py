"""Saves what a net's blobs hold for each image to databases."""

import os
from collections.abc import Sequence
from pathlib import Path

from caffe_facade.data.datums import encode_datum
from caffe_facade.data.db.databases import new_databases
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.net import Net
from caffe_facade.util import glog
from caffe_facade.util.progress import progress_bar

_IMAGES_A_LINE = 1000


def extract_features(
    net: Net, blobs: Sequence[str], databases: Sequence[str], batches: int, backend: str
) -> None:
    _check_names(net, blobs, databases)
    counts = [0] * len(blobs)
    for path in databases:
        glog.info(f"Opening dataset {path}")
    with (
        new_databases(list(map(Path, databases)), backend) as puts,
        progress_bar("Extracting", batches) as advance,
    ):
        glog.info("Extracting Features")
        for _ in range(batches):
            net.forward()
            for index, (name, put) in enumerate(zip(blobs, puts, strict=True)):
                values = net.blobs[name].values.peek()
                if values.ndim > 4:
                    raise ShapeError(f"Blob {name!r} is {values.shape}, but a Datum has 3 axes.")
                for row in values.reshape(values.shape + (1,) * (4 - values.ndim)):
                    put(b"%010d" % counts[index], encode_datum(row))
                    counts[index] += 1
                    if counts[index] % _IMAGES_A_LINE == 0:
                        _log_count(name, counts[index])
            advance()
    for name, count in zip(blobs, counts, strict=True):
        _log_count(name, count)
    glog.info("Successfully extracted the features!")


def _check_names(net: Net, blobs: Sequence[str], databases: Sequence[str]) -> None:
    if not 0 < len(blobs) == len(databases) == len(set(map(os.path.realpath, databases))):
        raise UsageError(
            f"Each blob needs a database of its own, but {list(blobs)} have {list(databases)}."
        )
    for name in blobs:
        if name not in net.blobs:
            raise UsageError(f"The net has no blob {name!r}. It has: {', '.join(net.blobs)}.")


def _log_count(name: str, count: int) -> None:
    glog.info(f"Extracted features of {count} query images for feature blob {name}")
