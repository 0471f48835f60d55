"""Layers that bring a data set into a net."""

import numpy as np

from caffe_facade.data.batches import BatchReader, ImageListReader
from caffe_facade.data.db.databases import open_database
from caffe_facade.data.hdf5_rows import RowReader
from caffe_facade.data.labels import DatumLabels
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
from caffe_facade.layer_types.data.prefetched import Prefetched, fill_tops, logged
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Device, HostArray
from caffe_facade.proto.caffe_pb2 import LayerParameter
from caffe_facade.util import glog


class _ArraysError(UsageError, RuntimeError):
    """Scripts written for pycaffe expect a RuntimeError."""


_FORK_TRANSFORMS = frozenset(
    f"transform_param.{name}" for name in ("crop_h", "crop_w", "crop_height", "crop_width", "flow")
)


def _guess_ocr(evidence: Evidence) -> Guess | None:
    found = evidence.types & {"WarpCTCLoss", "CTCGreedyDecoder"}
    return Guess("caffe_ocr", f"the net has a {max(found)} layer") if found else None


def _slices_labels(spec: LayerParameter, layer: LayerParameter) -> bool:
    """Whether a layer cuts the labels along their second axis, which stock ones do not have."""
    options = layer.slice_param
    axis = options.slice_dim if options.HasField("slice_dim") else options.axis
    return layer.type == "Slice" and axis == 1 and list(layer.bottom) == spec.top[1:]


@register
class Data(Prefetched):
    """Images and labels from a database, in key order or shuffled, and round again."""

    top_counts = (1, 2)
    forks = ("caffe_ocr", "posenet")
    obeys = _FORK_TRANSFORMS | {"data_param.shuffle"}

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        if guess := _guess_ocr(evidence):
            return guess
        is_sliced = any(_slices_labels(spec, layer) for layer in evidence.layers)
        return Guess("posenet", "the net slices each label into parts") if is_sliced else None

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.data_param
        require_range("batch_size", [options.batch_size], 1)
        transform = Transform(self.spec.transform_param, self.training)
        database = open_database(on_disk(options.source), options.DB.Name(options.backend).lower())
        labels = DatumLabels(self.spec.fork, options.source) if len(tops) == 2 else None
        reader = BatchReader(database, options.batch_size, transform, labels, options.shuffle)
        self.start_reading(tops, logged(reader.first_shapes()), reader)


@register
class ImageData(Prefetched):
    """Images and labels from a list of files."""

    top_counts = (2, 2)
    forks = ("caffe_ocr",)
    obeys = _FORK_TRANSFORMS | {
        f"image_data_param.{name}" for name in ("new_dim", "bicubic", "min_height", "min_width")
    }

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        return _guess_ocr(evidence)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.image_data_param
        require_range("batch_size", [options.batch_size], 1)
        resizings = {
            "new_height, new_width": [options.new_height, options.new_width],
            "min_height, min_width": [options.min_height, options.min_width],
            "new_dim": [options.new_dim],
        }
        given = [names for names, sides in resizings.items() if any(sides)]
        for names in given:
            require_range(names, sides := resizings[names], 1)
            tops[0].reshape(1, 1, sides[0], sides[-1])  # Checks the size.
        if options.new_dim and len(given) > 1:
            raise DefinitionError(f"give either new_dim, or {given[0]}.")
        if options.bicubic and not options.new_dim:
            glog.warning(f"Layer {self.spec.name!r} has no new_dim, so bicubic has no effect.")
        transform = Transform(self.spec.transform_param, self.training)
        reader = ImageListReader(options, transform, several_labels=self.spec.fork == "caffe_ocr")
        self.start_reading(tops, logged(reader.first_shapes()), reader)


@register
class WindowData(Prefetched):
    """Random windows of images: first the background, labelled 0, and then the objects."""

    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        require_range("batch_size", [self.spec.window_data_param.batch_size], 1)
        reader = WindowReader(self.spec.window_data_param, self.spec.transform_param)
        self.start_reading(tops, logged([reader.shape, reader.shape[:1]]), reader)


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
