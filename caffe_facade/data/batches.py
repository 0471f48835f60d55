"""Batches of transformed images and labels, from a database or from a list of files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from caffe_facade import rng
from caffe_facade.data.datums import datum_image, parse_datum, stack_datums
from caffe_facade.data.db.records import Database, Record
from caffe_facade.data.image_sizes import Resizer
from caffe_facade.data.images import Colors, read_image
from caffe_facade.data.labels import DatumLabels, Label, ListedImage, read_labelled_images
from caffe_facade.data.parallel import map_images
from caffe_facade.data.sampler import UNSHARDED, BatchSlice, Order, Position, Shard
from caffe_facade.data.transform import Image, Images, Transform
from caffe_facade.errors import DataError, located
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import ImageDataParameter, VideoDataParameter
from caffe_facade.util import glog

Item = TypeVar("Item")
_SMALL_RECORD = 2**14


class Batch(NamedTuple):
    images: HostArray
    labels: HostArray


class BatchReader:
    def __init__(
        self,
        database: Database,
        size: int,
        transform: Transform,
        labels: DatumLabels | None = None,
        shuffle: bool = False,
    ) -> None:
        self._database, self._size, self._colors = database, size, transform.colors
        self._labels = labels or DatumLabels()
        stream, self._order = rng.Stream(), Order(shuffle)
        self.streams, self.order_key = [stream, *self._order.streams], self._order.key
        self._assembler, self._shard = _Assembler[Record](transform, stream), UNSHARDED
        self._keys = _distinct_keys(database) if shuffle else None

    def shard(self, shard: Shard) -> None:
        self._shard = shard
        self._order.follow(shard.key)

    def first_shapes(self) -> list[Shape]:
        """Those of a batch of images and labels like the first record's."""
        records, _ = self._database.read(Position().key, 1)
        return shapes_like(self._batch(records, UNSHARDED.batch_slice(0, 1)), self._size)

    def read(self, position: Position) -> tuple[Batch, Position]:
        """The batch at `position`, and the position after it."""
        shard, size = self._shard, self._size
        batch_slice = shard.batch_slice(position.batches, size)
        if self._keys is None:
            records, next_key = self._database.read(
                position.key, shard.size * size, shard.records(size)
            )
        else:
            keys = list(in_order(self._keys, self._order, batch_slice))
            records, next_key = self._database.look_up(keys), b""
        return self._batch(records, batch_slice), Position(position.batches + 1, next_key)

    def _batch(self, records: list[Record], batch_slice: BatchSlice) -> Batch:
        def describe(record: Record) -> str:
            return self._database.describe(record[0])

        def load(record: Record) -> tuple[Image, Label]:
            datum = parse_datum(record[1])
            return datum_image(datum, self._colors), self._labels.of(datum)

        # Small records cost more to handle one by one than to copy together.
        values = [value for _, value in records]
        is_small = len(values[0]) <= _SMALL_RECORD
        if is_small and self._labels.are_single and (stack := stack_datums(values)):
            self._labels.check_alike(values)
            return self._assembler.transformed(
                *stack, lambda row: describe(records[row]), batch_slice
            )
        return self._assembler.batch(records, load, describe, batch_slice)


def _distinct_keys(database: Database) -> list[bytes]:
    if not (keys := database.keys()):
        raise database.emptiness()
    if any(key == following for key, following in pairwise(keys)):
        raise DataError(f"{database.path} has several records to a key, so it cannot be shuffled.")
    return keys


def in_order(
    items: Sequence[Item], order: Order, batch_slice: BatchSlice, skipped: int = 0
) -> Iterator[Item]:
    """That slice of the endless sequence in which each epoch has every item once."""
    first = skipped + batch_slice.batch * batch_slice.batch_size
    for number in range(first, first + batch_slice.batch_size)[batch_slice.rows]:
        epoch, place = divmod(number, len(items))
        yield items[order.of(epoch, len(items))[place]]


def shapes_like(batch: Sequence[HostArray], size: int) -> list[Shape]:
    return [(size, *array.shape[1:]) for array in batch]


class ListReader(ABC, Generic[Item]):
    """Batches of a list's entries, which may be shuffled, and may start at a random one."""

    def __init__(
        self,
        entries: Sequence[Item],
        options: ImageDataParameter | VideoDataParameter,
        transform: Transform,
    ) -> None:
        self._entries, self._size = entries, options.batch_size
        stream, self._order = rng.Stream(), Order(options.shuffle)
        self._assembler = _Assembler[Item](transform, stream)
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

    def first_shapes(self) -> list[Shape]:
        """Those of a batch of images and labels like the first entry's."""
        return shapes_like(self._batch(UNSHARDED.batch_slice(0, 1)), self._size)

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
        return self._assembler.batch(
            self._items(batch_slice), self._load, self._describe, batch_slice
        )

    def _items(self, batch_slice: BatchSlice) -> list[Item]:
        return list(in_order(self._entries, self._order, batch_slice, self._skipped))

    @abstractmethod
    def _describe(self, entry: Item) -> str: ...

    @abstractmethod
    def _load(self, entry: Item) -> tuple[Image, Label]: ...


class ImageListReader(ListReader[ListedImage]):
    def __init__(
        self, options: ImageDataParameter, transform: Transform, several_labels: bool = False
    ) -> None:
        self._root, self._source = options.root_folder, options.source
        self._colors = Colors.COLOR if options.is_color else Colors.GRAY
        self._resize = Resizer(options)
        glog.info(f"Opening file {options.source}")
        entries = read_labelled_images(options.source, several_labels)
        if options.shuffle:
            glog.info("Shuffling data")
        glog.info(f"A total of {len(entries)} images.")
        super().__init__(entries, options, transform)

    def _describe(self, entry: ListedImage) -> str:
        return f"{entry.name!r} in {self._source}:{entry.line}"

    def _load(self, entry: ListedImage) -> tuple[Image, Label]:
        return self._resize(read_image(self._root + entry.name, self._colors)), entry.label


class _Assembler(Generic[Item]):
    """Loads and transforms the items of a batch."""

    def __init__(self, transform: Transform, stream: rng.Stream) -> None:
        self._transform, self._stream = transform, stream
        self._image_size = 0  # The latest one tells whether threads will pay.

    def batch(
        self,
        items: Sequence[Item],
        load: Callable[[Item], tuple[Image, Label]],
        describe: Callable[[Item], str],
        batch_slice: BatchSlice,
    ) -> Batch:
        def load_or_explain(item: Item) -> tuple[Image, Label]:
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
        labels: Sequence[Label],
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
