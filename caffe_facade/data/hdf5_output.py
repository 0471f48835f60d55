"""Rows of HDF5 datasets, written to one file as they come."""

import os
import shutil
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from caffe_facade.errors import FileError, ShapeError
from caffe_facade.formats import hdf5
from caffe_facade.formats.files import file_errors
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util.atomic_write import copy_permissions, partial_folder, publish, sync

Rows = Mapping[str, HostArray]


class RowWriter:
    """The first rows replace the file, and later ones are added to it.

    HDF5 cannot add to a file in one step. So the rows go to a hidden spare, which then changes
    places with the file. The new spare lacks only those rows, and gets them with the next.
    """

    def __init__(self, path: str) -> None:
        self._path, self._begun = path, False
        self._spare: Path | None = None
        self._lacking: Rows = {}
        self._stamp: tuple[int, ...] | None = None  # The file's, while the spare is in step.

    def write(self, datasets: Rows) -> None:
        if self._begun:
            with file_errors("write", self._path):
                self._add(datasets, Path(os.path.realpath(self._path)))
            return
        with hdf5.new_hdf5(self._path) as file:
            for name, rows in datasets.items():
                file.create_dataset(name, data=rows, maxshape=(None, *rows.shape[1:]))
        self._begun = True

    def _add(self, datasets: Rows, target: Path) -> None:
        stamp, self._stamp = self._stamp, None
        if not target.is_file():
            raise FileError(f"Cannot add rows to {self._path}: it is gone, or is not a plain file.")
        spare = self._spare = self._spare or self._place_for_spare(target)
        if stamp != _stamp(target):
            spare.unlink(missing_ok=True)
            shutil.copyfile(target, spare)
            self._lacking = {}
        with spare.open("r+b") as stream, hdf5.writing_hdf5(stream, "r+", self._path) as file:
            _append(file, self._lacking)
            _append(file, datasets)
        copy_permissions(target, spare)
        _exchange(spare, target)
        self._lacking = {name: rows.copy() for name, rows in datasets.items()}
        self._stamp = _stamp(target)

    def _place_for_spare(self, target: Path) -> Path:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(partial_folder(target, 0o700)) / "spare"


def _append(file: hdf5.Group, datasets: Rows) -> None:
    for name, rows in datasets.items():
        dataset = file[name]
        if rows.shape[1:] != (earlier := dataset.shape[1:]):
            raise ShapeError(f"its {name} rows are {earlier}, but these {rows.shape[1:]}.")
        end = len(dataset)
        dataset.resize(end + len(rows), axis=0)
        dataset[end:] = rows


def _exchange(spare: Path, target: Path) -> None:
    earlier = spare.with_name("earlier")
    earlier.unlink(missing_ok=True)
    try:
        try:
            earlier.hardlink_to(target)
        except OSError:  # On a disk with no hard links, the name is vacant for a moment.
            sync(spare)
            target.replace(earlier)
        publish(spare, target)
    finally:
        if earlier.exists():
            earlier.replace(spare if target.exists() else target)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
