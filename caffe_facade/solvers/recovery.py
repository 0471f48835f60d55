"""Finds the snapshot from which a failed run can go on."""

import glob
import os
import re

from caffe_facade.errors import CaffeError
from caffe_facade.formats import hdf5
from caffe_facade.formats.definitions import read_caffemodel
from caffe_facade.formats.states import read_state


class SnapshotFinder:
    """Overlooks the files that are there when it is made, which another run has left."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._earlier = {_identity(path) for path in self._states()}

    def newest(self) -> str | None:
        """The solver state of the latest iteration whose two files are whole."""
        states = (path for path in self._states() if _identity(path) not in self._earlier)
        return next(filter(_is_whole, states), None)

    def _states(self) -> list[str]:
        paths = glob.glob(f"{glob.escape(self._prefix)}_iter_*.solverstate*")
        names = (re.search(r"_iter_(\d+)\.solverstate(\.h5)?$", path) for path in paths)
        return [name.string for name in sorted(filter(None, names), key=lambda n: -int(n[1]))]


def _identity(path: str) -> tuple[str, int, int]:
    status = os.lstat(path)
    return path, status.st_ino, status.st_mtime_ns


def _is_whole(state: str) -> bool:
    try:
        model = read_state(state, None).model_path or ""
        if hdf5.is_hdf5(model):
            with hdf5.open_hdf5(model):
                return True
        read_caffemodel(model)
    except CaffeError:
        return False
    return True
