"""Batches of transformed images and labels, from a database or from a list of files."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from caffe_facade import rng
from caffe_facade.data.datums import decode_datum, stack_datums
from caffe_facade.data.db.records import Database, Record
from caffe_facade.data.images import Colors, read_image
from caffe_facade.data.lists import Entry, read_image_list
from caffe_facade.data.parallel import map_images
from caffe_facade.data.sampler import UNSHARDED, BatchSlice, Order, Position, Shard
from caffe_facade.data.transform import Image, Images, Transform
from caffe_facade.errors import DataError, located
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import ImageDataParameter
from caffe_facade.util import glog

Item = TypeVar("Item")
_SMALL_RECORD = 2**14


class Batch(NamedTuple):
    images: HostArray
    labels: HostArray


class BatchReader:
    order_key = 0

    def __init__(self, database: Database, size: int, transform: Transform) -> None:
        self._database, self._size, self._colors = database, size, transform.colors
        self.streams = [rng.Stream()]
        self._assembler, self._shard = _Assembler[Record](transform, self.streams[0]), UNSHARDED

    def shard(self, shard: Shard) -> None:
        self._shard = shard

    def first_shape(self) -> Shape:
        records, _ = self._database.read(Position().key, 1)
        return self._size, *self._batch(records, UNSHARDED.batch_slice(0, 1)).images.shape[1:]

    def read(self, position: Position) -> tuple[Batch, Position]:
        """The batch at `position`, and the position after it."""
        shard, size = self._shard, self._size
        records, next_key = self._database.read(
            position.key, shard.size * size, shard.records(size)
        )
        batch = self._batch(records, shard.batch_slice(position.batches, size))
        return batch, Position(position.batches + 1, next_key)

    def _batch(self, records: list[Record], batch_slice: BatchSlice) -> Batch:
        def describe(record: Record) -> str:
            return self._database.describe(record[0])

        def load(record: Record) -> tuple[Image, int]:
            return decode_datum(record[1], self._colors)

        # Small records cost more to handle one by one than to copy together.
        is_small = len(records[0][1]) <= _SMALL_RECORD
        if is_small and (stack := stack_datums([value for _, value in records])):
            return self._assembler.transformed(
                *stack, lambda row: describe(records[row]), batch_slice
            )
        return self._assembler.batch(records, load, describe, batch_slice)


class ImageListReader:
    def __init__(self, options: ImageDataParameter, transform: Transform) -> None:
        self._size, self._root = options.batch_size, options.root_folder
        self._source = options.source
        self._colors = Colors.COLOR if options.is_color else Colors.GRAY
        self._new_size = (options.new_height, options.new_width) if options.new_height else None
        glog.info(f"Opening file {options.source}")
        self._entries = read_image_list(options.source)
        if options.shuffle:
            glog.info("Shuffling data")
        glog.info(f"A total of {len(self._entries)} images.")
        stream, self._order = rng.Stream(), Order(options.shuffle)
        self._assembler = _Assembler[Entry](transform, stream)
        self._skip_stream = rng.Stream() if options.rand_skip else None
        self._shuffles, self._rand_skip = options.shuffle, options.rand_skip
        self._shard, self.order_key = UNSHARDED, stream.name + 1
        self.streams = [stream, *self._order.streams, *filter(None, [self._skip_stream])]
        self._log_skip()

    def shard(self, shard: Shard) -> None:
        self._shard = shard
        self._order.follow(shard.key)
        if self._skip_stream:
            self._skip_stream.rename(shard.key + self._shuffles)
        self._log_skip()

    def first_shape(self) -> Shape:
        return self._size, *self._batch(UNSHARDED.batch_slice(0, 1)).images.shape[1:]

    def read(self, position: Position) -> tuple[Batch, Position]:
        batch = self._batch(self._shard.batch_slice(position.batches, self._size))
        return batch, Position(position.batches + 1)

    @property
    def _skipped(self) -> int:
        return int(self._skip_stream.at(0).integers(self._rand_skip)) if self._skip_stream else 0

    def _log_skip(self) -> None:
        if self._skip_stream:
            glog.info(f"Skipping first {self._skipped} data points.")

    def _batch(self, batch_slice: BatchSlice) -> Batch:
        first, count = (
            self._skipped + batch_slice.batch * batch_slice.batch_size,
            len(self._entries),
        )
        numbers = range(first, first + batch_slice.batch_size)[batch_slice.rows]
        places = (divmod(number, count) for number in numbers)
        entries = [self._entries[self._order.of(epoch, count)[place]] for epoch, place in places]
        return self._assembler.batch(entries, self._load, self._describe, batch_slice)

    def _describe(self, entry: Entry) -> str:
        return f"{entry.name!r} in {self._source}:{entry.line}"

    def _load(self, entry: Entry) -> tuple[Image, int]:
        return read_image(self._root + entry.name, self._colors, self._new_size), entry.label


class _Assembler(Generic[Item]):
    """Loads and transforms the items of a batch."""

    def __init__(self, transform: Transform, stream: rng.Stream) -> None:
        self._transform, self._stream = transform, stream
        self._image_size = 0  # The latest one tells whether threads will pay.

    def batch(
        self,
        items: Sequence[Item],
        load: Callable[[Item], tuple[Image, int]],
        describe: Callable[[Item], str],
        batch_slice: BatchSlice,
    ) -> Batch:
        def load_or_explain(item: Item) -> tuple[Image, int]:
            try:
                return load(item)
            except Exception:  # Most records are sound, and need no description.
                with located(describe(item)):
                    raise

        images, labels = zip(*map_images(load_or_explain, items, self._image_size), strict=True)
        self._image_size = images[0].size
        return self.transformed(images, labels, lambda row: describe(items[row]), batch_slice)

    def transformed(
        self,
        images: Images,
        labels: Sequence[int],
        describe: Callable[[int], str],
        batch_slice: BatchSlice,
    ) -> Batch:
        common: Shape = ()
        for row, image in enumerate(images[:1] if isinstance(images, np.ndarray) else images):
            try:
                shape = self._transform.output_shape(image.shape)
                if shape != (common := common or shape):
                    remedy = "force_color" if shape[0] != common[0] else "crop_size"
                    raise DataError(
                        f"its shape is {shape}, but its batch began with {common}. "
                        f"Set {remedy}, or make the images alike."
                    )
            except DataError as error:
                raise DataError(f"{describe(row)}: {error}") from None
        values = self._transform.apply(images, common, self._stream, batch_slice)
        return Batch(values, np.array(labels, np.float32))
