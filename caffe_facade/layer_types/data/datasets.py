"""Layers that bring a data set into a net."""

import numpy as np

from caffe_facade.data.batches import BatchReader, ImageListReader
from caffe_facade.data.db.databases import open_database
from caffe_facade.data.hdf5_rows import RowReader
from caffe_facade.data.sampler import UNSHARDED, Shard
from caffe_facade.data.transform import Transform
from caffe_facade.data.windows import WindowReader
from caffe_facade.errors import DefinitionError, UsageError
from caffe_facade.formats.files import on_disk
from caffe_facade.layer_types.base import (
    Blobs,
    LayerMark,
    Source,
    require_range,
)
from caffe_facade.layer_types.data.prefetched import Prefetched, fill_tops, with_labels
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Device, HostArray
from caffe_facade.util import glog


class _ArraysError(UsageError, RuntimeError):
    """Scripts written for pycaffe expect a RuntimeError."""


@register
class Data(Prefetched):
    """Images and labels from a database, in key order and round again."""

    top_counts = (1, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.data_param
        require_range("batch_size", [options.batch_size], 1)
        transform = Transform(self.spec.transform_param, self.training)
        database = open_database(on_disk(options.source), options.DB.Name(options.backend).lower())
        reader = BatchReader(database, options.batch_size, transform)
        self.start_reading(tops, with_labels(reader.first_shape()), reader)


@register
class ImageData(Prefetched):
    """Images and labels from a list of files."""

    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.image_data_param
        require_range("batch_size", [options.batch_size], 1)
        if options.new_height or options.new_width:
            require_range("new_height, new_width", [options.new_height, options.new_width], 1)
            tops[0].reshape(1, 1, options.new_height, options.new_width)  # Checks the size.
        reader = ImageListReader(options, Transform(self.spec.transform_param, self.training))
        self.start_reading(tops, with_labels(reader.first_shape()), reader)


@register
class WindowData(Prefetched):
    """Random windows of images: first the background, labelled 0, and then the objects."""

    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        require_range("batch_size", [self.spec.window_data_param.batch_size], 1)
        reader = WindowReader(self.spec.window_data_param, self.spec.transform_param)
        self.start_reading(tops, with_labels(reader.shape), reader)


@register
class HDF5Data(Prefetched):
    """Rows of the datasets that are named like the tops."""

    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        require_range("batch_size", [self.spec.hdf5_data_param.batch_size], 1)
        if self.spec.HasField("transform_param"):
            raise DefinitionError("it does not transform data. Remove its transform_param.")
        reader = RowReader(self.spec.hdf5_data_param, self.spec.top)
        self.start_reading(tops, reader.shapes, reader)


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
        fill_tops(device, tops, [array[rows] for array in self._arrays])
        self._row = (self._row + self._shard.size * size) % count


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
