"""Batches of transformed images and labels, from a database or from a list of files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from caffe_facade import glog, rng
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.data.datums import decode_datum
from caffe_facade.data.images import Colors, read_image
from caffe_facade.data.lists import Entry, read_image_list
from caffe_facade.data.orders import Order
from caffe_facade.data.records import Database, Record
from caffe_facade.data.sharing import EVERYTHING, Portion, Share
from caffe_facade.data.transform import Image, Transform
from caffe_facade.errors import DataError
from caffe_facade.proto.caffe_pb2 import ImageDataParameter

Item = TypeVar("Item")


class Position(NamedTuple):
    """All that decides a batch: its first record, and the draw for its crops and mirrors."""

    key: bytes = b""
    batches: int = 0


class Batch(NamedTuple):
    images: HostArray
    labels: HostArray


class BatchReader:
    order_key = 0

    def __init__(self, database: Database, size: int, transform: Transform) -> None:
        self._database, self._size, self._transform = database, size, transform
        self._stream, self._share = rng.Stream(), EVERYTHING

    def share(self, share: Share) -> None:
        self._share = share

    def first_shape(self) -> Shape:
        records, _ = self._database.read(Position().key, 1)
        return self._size, *self._batch(records, EVERYTHING.portion(0, 1)).images.shape[1:]

    def read(self, position: Position) -> tuple[Batch, Position]:
        """The batch at `position`, and the position after it."""
        share, size = self._share, self._size
        records, next_key = self._database.read(
            position.key, share.size * size, share.records(size)
        )
        batch = self._batch(records, share.portion(position.batches, size))
        return batch, Position(next_key, position.batches + 1)

    def _batch(self, records: list[Record], portion: Portion) -> Batch:
        return _assemble(
            records,
            lambda record: decode_datum(record[1], self._transform.colors),
            lambda record: self._database.describe(record[0]),
            self._transform,
            self._stream,
            portion,
        )


class ImageListReader:
    """Its position is the number of batches before it."""

    def __init__(self, options: ImageDataParameter, transform: Transform) -> None:
        self._size, self._root, self._transform = options.batch_size, options.root_folder, transform
        self._source = options.source
        self._colors = Colors.COLOR if options.is_color else Colors.GRAY
        self._new_size = (options.new_height, options.new_width) if options.new_height else None
        glog.info(f"Opening file {options.source}")
        self._entries = read_image_list(options.source)
        if options.shuffle:
            glog.info("Shuffling data")
        glog.info(f"A total of {len(self._entries)} images.")
        self._stream, self._order = rng.Stream(), Order(options.shuffle)
        self._skip_stream = rng.Stream() if options.rand_skip else None
        self._shuffles, self._rand_skip = options.shuffle, options.rand_skip
        self._share, self._skipped = EVERYTHING, 0
        self.order_key = self._stream.name + 1
        self._draw_skip()

    def share(self, share: Share) -> None:
        self._share = share
        self._order.follow(share.key)
        if self._skip_stream:
            self._skip_stream.rename(share.key + self._shuffles)
        self._draw_skip()

    def first_shape(self) -> Shape:
        return self._size, *self._batch(EVERYTHING.portion(0, 1)).images.shape[1:]

    def read(self, position: int) -> tuple[Batch, int]:
        return self._batch(self._share.portion(position, self._size)), position + 1

    def _draw_skip(self) -> None:
        if self._skip_stream:
            self._skipped = int(self._skip_stream.at(0).integers(self._rand_skip))
            glog.info(f"Skipping first {self._skipped} data points.")

    def _batch(self, portion: Portion) -> Batch:
        first, count = self._skipped + portion.batch * portion.batch_size, len(self._entries)
        numbers = range(first, first + portion.batch_size)[portion.rows]
        places = (divmod(number, count) for number in numbers)
        entries = [self._entries[self._order.of(epoch, count)[place]] for epoch, place in places]
        return _assemble(
            entries,
            self._load,
            lambda entry: f"{entry.name!r} in {self._source}",
            self._transform,
            self._stream,
            portion,
        )

    def _load(self, entry: Entry) -> tuple[Image, int]:
        return read_image(self._root + entry.name, self._colors, self._new_size), entry.label


def _assemble(
    items: Sequence[Item],
    load: Callable[[Item], tuple[Image, int]],
    describe: Callable[[Item], str],
    transform: Transform,
    stream: rng.Stream,
    portion: Portion,
) -> Batch:
    images, labels = [], []
    common: Shape = ()
    for item in items:
        try:
            image, label = load(item)
            shape = transform.output_shape(image.shape)
            if shape != (common := common or shape):
                remedy = "force_color" if shape[0] != common[0] else "crop_size"
                raise DataError(
                    f"its shape is {shape}, but its batch began with {common}. "
                    f"Set {remedy}, or make the images alike."
                )
        except DataError as error:
            raise DataError(f"{describe(item)}: {error}") from None
        images.append(image)
        labels.append(label)
    return Batch(transform.apply(images, common, stream, portion), np.array(labels, np.float32))
