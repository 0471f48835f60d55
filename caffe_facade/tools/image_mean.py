"""The mean of all the images in a database."""

from pathlib import Path

import numpy as np

from caffe_facade.data.datums import decode_datum
from caffe_facade.data.db.databases import open_database
from caffe_facade.data.images import Colors
from caffe_facade.errors import DataError, located
from caffe_facade.formats.blobs import append_floats
from caffe_facade.formats.files import write_bytes
from caffe_facade.proto.caffe_pb2 import BlobProto
from caffe_facade.util import glog
from caffe_facade.util.progress import progress_bar

_FILES_A_LINE = 10000


def compute_image_mean(source: str, backend: str, mean_file: Path | None) -> None:
    database = open_database(source, backend)
    glog.info("Starting iteration")
    total, count = None, 0
    with progress_bar("Averaging", database.count()) as advance:
        for count, (key, value) in enumerate(database.scan(), 1):
            with located(database.describe(key)):
                image, _ = decode_datum(value, Colors.STORED)
                if total is None:
                    total = np.zeros(image.shape, np.float64)
                if image.shape != total.shape:
                    raise DataError(
                        f"its shape is {image.shape}, but the first record's {total.shape}. "
                        "Resize the images when converting them."
                    )
            total += image
            advance()
            if count % _FILES_A_LINE == 0:
                glog.info(f"Processed {count} files.")
    if total is None:
        raise DataError(f"The database {source} holds no records.")
    if count % _FILES_A_LINE:
        glog.info(f"Processed {count} files.")
    mean = total / count
    channels, height, width = mean.shape
    if mean_file:
        glog.info(f"Write to {mean_file}")
        saved = BlobProto(num=1, channels=channels, height=height, width=width)
        append_floats(saved, BlobProto.DATA_FIELD_NUMBER, mean.astype(np.float32))
        write_bytes(mean_file, saved.SerializeToString())
    glog.info(f"Number of channels: {channels}")
    for channel, plane in enumerate(mean):
        glog.info(f"mean_value channel [{channel}]: {plane.mean():g}")
