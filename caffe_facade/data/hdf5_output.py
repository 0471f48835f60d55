"""Rows of HDF5 datasets, written to one file as they come."""

from collections.abc import Mapping

from caffe_facade.backends.protocol import HostArray
from caffe_facade.errors import ShapeError
from caffe_facade.formats import hdf5


class RowWriter:
    """The first rows replace the file, and later ones are added to it."""

    def __init__(self, path: str) -> None:
        self._path, self._begun = path, False

    def write(self, datasets: Mapping[str, HostArray]) -> None:
        if not self._begun:
            with hdf5.new_hdf5(self._path) as file:
                for name, rows in datasets.items():
                    file.create_dataset(name, data=rows, maxshape=(None, *rows.shape[1:]))
            self._begun = True
            return
        with hdf5.open_hdf5(self._path, "r+") as file:
            for name, rows in datasets.items():
                if rows.shape[1:] != (earlier := file[name].shape[1:]):
                    raise ShapeError(f"its {name} rows are {earlier}, but these {rows.shape[1:]}.")
            for name, rows in datasets.items():
                end = len(file[name])
                file[name].resize(end + len(rows), axis=0)
                file[name][end:] = rows
