"""Rows of HDF5 datasets, read from a list of files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.data.lists import read_file_list
from caffe_facade.data.sampler import UNSHARDED, Order, Position, Shard
from caffe_facade.errors import DataError
from caffe_facade.formats import hdf5
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import HDF5DataParameter
from caffe_facade.util import glog


class RowReader:
    """As in Caffe, one whole file is in memory, and rows are shuffled within their file."""

    def __init__(self, options: HDF5DataParameter, datasets: Sequence[str]) -> None:
        self._size, self._datasets = options.batch_size, list(datasets)
        if hdf5.is_hdf5(options.source):
            raise DataError(
                f"{options.source} is an HDF5 file, but source must be a text file that lists them."
            )
        glog.info(f"Loading list of HDF5 filenames from: {options.source}")
        self._paths = read_file_list(options.source)
        glog.info(f"Number of HDF5 files: {len(self._paths)}")
        self._file_order, self._row_order = Order(options.shuffle), Order(options.shuffle)
        self._shard, self.order_key = UNSHARDED, self._file_order.key
        self.streams = [*self._file_order.streams, *self._row_order.streams]
        self._loaded: tuple[str, list[NDArray[Any]]] | None = None
        self.shapes: list[Shape] = []
        self.shapes = [(self._size, *array.shape[1:]) for array in self._file(0)]

    def shard(self, shard: Shard) -> None:
        self._shard = shard
        self._file_order.follow(shard.key)
        self._row_order.follow(shard.key + 1)

    def read(self, position: Position) -> tuple[list[HostArray], Position]:
        batch = [np.empty(shape, np.float32) for shape in self.shapes]
        ahead = np.array(self._shard.records(self._size))  # Counted from `position`.
        left = self._shard.size * self._size
        while left:
            passed, position = self._copy_rows(position, left, ahead, batch)
            ahead, left = ahead - passed, left - passed
        return batch, position

    def _copy_rows(
        self, position: Position, most: int, ahead: NDArray[np.int_], outs: list[HostArray]
    ) -> tuple[int, Position]:
        """Pass up to `most` rows of one file, and copy those of them that are named in `ahead`."""
        files, row = position.files, position.row
        arrays = self._file(files)
        rows = self._row_order.of(files, len(arrays[0]))[row : row + most]
        first, stop = np.searchsorted(ahead, [0, len(rows)])
        for out, array in zip(outs, arrays, strict=True):
            out[first:stop] = array[rows[ahead[first:stop]]].reshape(out[first:stop].shape)
        row += len(rows)
        after = (
            Position(files=files, row=row) if row < len(arrays[0]) else Position(files=files + 1)
        )
        return len(rows), after

    def _file(self, number: int) -> list[NDArray[Any]]:
        epoch, place = divmod(number, len(self._paths))
        path = self._paths[self._file_order.of(epoch, len(self._paths))[place]]
        if self._loaded is None or self._loaded[0] != path:
            self._loaded = None  # Two files might not fit in memory.
            with hdf5.open_hdf5(path) as file:
                arrays = [hdf5.read_numbers(file, name, DataError) for name in self._datasets]
                self._check(arrays)
            self._loaded = path, arrays
        return self._loaded[1]

    def _check(self, arrays: list[NDArray[Any]]) -> None:
        found = {name: array.shape for name, array in zip(self._datasets, arrays, strict=True)}
        lengths = {array.shape[:1] for array in arrays}
        if len(lengths) > 1 or lengths & {(), (0,)}:
            raise DataError(
                f"its datasets need the same, positive number of rows, but are {found}."
            )
        for name, array, shape in zip(self._datasets, arrays, self.shapes, strict=False):
            if array[0].size != np.prod(shape[1:]):
                raise DataError(
                    f"the rows of {name!r} are {array.shape[1:]}, but the first file's {shape[1:]}."
                )
