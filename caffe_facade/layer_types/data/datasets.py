"""Layers that bring a data set into a net."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from caffe_facade import rng
from caffe_facade.backends.cpu.memory import require_room
from caffe_facade.data.batches import BatchReader, ImageListReader
from caffe_facade.data.db.databases import open_database
from caffe_facade.data.hdf5_rows import RowReader
from caffe_facade.data.prefetch import Prefetcher
from caffe_facade.data.sampler import UNSHARDED, Position, Shard
from caffe_facade.data.transform import Transform
from caffe_facade.data.windows import WindowReader
from caffe_facade.errors import DefinitionError, UsageError, located
from caffe_facade.formats.files import on_disk
from caffe_facade.layer_types.base import (
    Blobs,
    LayerMark,
    Source,
    load_streams,
    require_range,
    save_streams,
)
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import FLOAT_BYTES, Device, HostArray
from caffe_facade.util import glog

_BURST_VALUES, _LONGEST_BURST = 2**19, 8
# More would only fill the memory, and the depth changes no result.
_DEEPEST_PREFETCH, _PREFETCH_BYTES = 256, 2**30
_ITEM_BYTES = 100


class _ArraysError(UsageError, RuntimeError):
    """Scripts written for pycaffe expect a RuntimeError."""


class _Reader(Protocol):
    order_key: int
    streams: list[rng.Stream]

    def shard(self, shard: Shard) -> None: ...

    def read(self, position: Position) -> tuple[Sequence[HostArray], Position]: ...


class _Prefetched(Source):
    def _start(self, tops: Blobs, shapes: Sequence[Shape], reader: _Reader) -> None:
        self._reader, self.order_key = reader, reader.order_key
        self._batch_size = self._records_per_batch = shapes[0][0]
        for top, shape in zip(tops, shapes, strict=False):
            top.reshape(*shape)
        # Caffe takes the depth from data_param for every type.
        depth = min(max(1, self.spec.data_param.prefetch), _DEEPEST_PREFETCH)
        # While it is read, each item is a few Python objects too.
        self._batch_bytes = FLOAT_BYTES * sum(map(math.prod, shapes)) + _ITEM_BYTES * shapes[0][0]
        depth = min(depth, max(1, _PREFETCH_BYTES // self._batch_bytes))
        self._has_room = False
        # Waking the thread, with cold caches, costs more than reading a small batch.
        burst = _BURST_VALUES // max(1, sum(map(math.prod, shapes)))
        burst = min(max(1, burst), _LONGEST_BURST)
        self._batches = Prefetcher(reader.read, Position(), depth, burst)

    def shard(self, shard: Shard) -> None:
        self._batches.move_to(Position())
        self._reader.shard(shard)
        self._records_per_batch = self._batch_size * shard.size

    def save_state(self, saved_state: LayerMark) -> None:
        saved_state.batches, saved_state.key, saved_state.files, saved_state.row = (
            self._batches.position
        )
        saved_state.records_per_batch = self._records_per_batch
        save_streams(self._reader.streams, saved_state)

    def load_state(self, saved_state: LayerMark) -> None:
        # With another batch size, or other workers, a list goes on near the same record.
        batches = saved_state.batches * saved_state.records_per_batch // self._records_per_batch
        self._batches.move_to(
            Position(batches, saved_state.key, saved_state.files, saved_state.row)
        )
        load_streams(self._reader.streams, saved_state)

    def produce(self, device: Device, tops: Blobs) -> None:
        if not self._has_room:  # For the tops, the batch that is taken, and the next.
            with located(f"a batch of {self._batch_size}"):
                require_room(3 * self._batch_bytes)
            self._has_room = True
        _fill(device, tops, self._batches.take())

    def stage(self, device: Device, tops: Blobs) -> None:
        for top, values in zip(tops, self._batches.peek() or (), strict=False):
            top.values.storage.stage(device, values)


@register
class Data(_Prefetched):
    """Images and labels from a database, in key order and round again."""

    top_counts = (1, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.data_param
        require_range("batch_size", [options.batch_size], 1)
        transform = Transform(self.spec.transform_param, self.training)
        database = open_database(on_disk(options.source), options.DB.Name(options.backend).lower())
        reader = BatchReader(database, options.batch_size, transform)
        self._start(tops, _with_labels(reader.first_shape()), reader)


@register
class ImageData(_Prefetched):
    """Images and labels from a list of files."""

    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.image_data_param
        require_range("batch_size", [options.batch_size], 1)
        if options.new_height or options.new_width:
            require_range("new_height, new_width", [options.new_height, options.new_width], 1)
            tops[0].reshape(1, 1, options.new_height, options.new_width)  # Checks the size.
        reader = ImageListReader(options, Transform(self.spec.transform_param, self.training))
        self._start(tops, _with_labels(reader.first_shape()), reader)


@register
class WindowData(_Prefetched):
    """Random windows of images: first the background, labelled 0, and then the objects."""

    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        require_range("batch_size", [self.spec.window_data_param.batch_size], 1)
        reader = WindowReader(self.spec.window_data_param, self.spec.transform_param)
        self._start(tops, _with_labels(reader.shape), reader)


@register
class HDF5Data(_Prefetched):
    """Rows of the datasets that are named like the tops."""

    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        require_range("batch_size", [self.spec.hdf5_data_param.batch_size], 1)
        if self.spec.HasField("transform_param"):
            raise DefinitionError("it does not transform data. Remove its transform_param.")
        reader = RowReader(self.spec.hdf5_data_param, self.spec.top)
        self._start(tops, reader.shapes, reader)


@register
class MemoryData(Source):
    """Batches of the user's own arrays, read as they are at each pass, and round again."""

    takes_arrays = True
    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.memory_data_param
        self._shape = options.batch_size, options.channels, options.height, options.width
        require_range("batch_size, channels, height, width", self._shape, 1)
        tops[0].reshape(*self._shape)
        tops[1].reshape(options.batch_size)
        self._arrays: list[HostArray] = []
        self._shard, self._row = UNSHARDED, 0

    def shard(self, shard: Shard) -> None:
        self._shard, self._row = shard, 0

    def save_state(self, saved_state: LayerMark) -> None:
        saved_state.row = self._row

    def load_state(self, saved_state: LayerMark) -> None:
        self._row = saved_state.row - saved_state.row % self._shape[0]

    def set_arrays(self, data: HostArray, labels: HostArray) -> None:
        """Start on these arrays without copying them. `transform_param` does not apply."""
        if isinstance(labels, np.ndarray) and labels.ndim == 1:
            labels = np.ascontiguousarray(labels).reshape(-1, 1, 1, 1)
        _check_array("data", data, self._shape[1:])
        _check_array("labels", labels, (1, 1, 1))
        if len(data) != len(labels):
            raise _ArraysError(
                "data and labels must have the same first dimension, "
                f"but have {len(data)} and {len(labels)}."
            )
        if not len(data) or len(data) % self._shape[0]:
            raise _ArraysError(
                f"The first dimension must be a multiple of batch size {self._shape[0]}, "
                f"but is {len(data)}."
            )
        if self.spec.HasField("transform_param"):
            glog.warning(f"Layer {self.spec.name} does not apply its transform_param to arrays.")
        self._arrays, self._row = [data.view(), labels.view()], 0  # Views keep their shapes.

    def produce(self, device: Device, tops: Blobs) -> None:
        if not self._arrays:
            raise UsageError("it has no data yet. Call net.set_input_arrays(data, labels) first.")
        size, count = self._shape[0], len(self._arrays[0])
        records = self._shard.records(size)
        first = (self._row + records.start) % count
        # A run of rows needs no copy, and never wraps, as the arrays hold whole batches.
        rows = (
            slice(first, first + size) if records.step == 1 else np.add(records, self._row) % count
        )
        _fill(device, tops, [array[rows] for array in self._arrays])
        self._row = (self._row + self._shard.size * size) % count


def _with_labels(images: Shape) -> tuple[Shape, Shape]:
    glog.info(f"output data size: {','.join(map(str, images))}")
    return images, images[:1]


def _fill(device: Device, tops: Blobs, batch: Sequence[HostArray]) -> None:
    for top, values in zip(tops, batch, strict=False):
        top.reshape(*values.shape)
        top.values.storage.write(device, values)


def _check_array(name: str, array: object, row: Shape) -> None:
    if not isinstance(array, np.ndarray):
        needed, found = "a NumPy array", type(array).__name__
    elif not array.flags.c_contiguous:
        needed, found = "C contiguous", "strided. Use numpy.ascontiguousarray"
    elif array.dtype != np.float32:
        needed, found = "float32", str(array.dtype)
    elif array.shape[1:] != row:
        needed, found = f"4-d, with channels, height and width {row}", str(array.shape)
    else:
        return
    raise _ArraysError(f"The {name} array must be {needed}, but is {found}.")
