"""Finds the snapshot from which a run can go on."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable
from io import BufferedIOBase
from typing import BinaryIO, cast

from caffe_facade.errors import CaffeError, FileError, WeightsError
from caffe_facade.formats import hdf5
from caffe_facade.formats.definitions import read_caffemodel
from caffe_facade.formats.files import file_errors
from caffe_facade.formats.solverstate import State, read_state
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.paths import snapshot_prefixes
from caffe_facade.util import glog

LATEST = "latest"


def find_state(name: str, options: SolverParameter, solver_file: str) -> str | None:
    """The state that a file, a folder or `latest` stands for. None if there is no latest yet."""
    prefixes = snapshot_prefixes(options, solver_file)
    if os.path.isdir(name):
        prefixes = [os.path.join(name, os.path.basename(prefixes[0]))]
    elif name != LATEST or os.path.exists(name):
        return name
    states = next(filter(None, map(_states, prefixes)), [])
    if name == LATEST and not states:
        return None
    if state := _first_whole(states):
        if not _states(prefixes[0]):
            glog.warning(f"The working folder has no snapshot, so this run goes on from {state}.")
        return state
    raise FileError(f"There is no whole snapshot {prefixes[0]}_iter_N.solverstate to resume from.")


def find_weights(state_path: str, state: State) -> str | None:
    """Those beside the state come first, as their folder may have been moved or copied."""
    if state.model_path is None:
        return None
    name = re.split(r"[/\\]", state.model_path)[-1]  # It may come from another system.
    beside = os.path.join(os.path.dirname(state_path), name)
    return beside if os.path.isfile(beside) else state.model_path


def digest_of(stream: BinaryIO) -> bytes:
    stream.seek(0)
    return hashlib.file_digest(cast(BufferedIOBase, stream), "sha256").digest()


def have_changed(weights: str, state: State) -> bool:
    """Whether these are known to be other weights than those written with the state."""
    if not (digest := state.extras.learned_net_sha256):
        return False
    with file_errors("read", weights), open(weights, "rb") as stream:
        return digest != digest_of(stream)


class SnapshotFinder:
    """Overlooks the files that are there when it is made, which another run has left."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._earlier = set(map(_identity, _states(prefix)))

    def newest(self) -> str | None:
        states = _states(self._prefix)
        return _first_whole(path for path in states if _identity(path) not in self._earlier)


def _states(prefix: str) -> list[str]:
    """The highest iteration first. Files' times would not survive a copy."""
    paths = sorted(glob.glob(f"{glob.escape(prefix)}_iter_*.solverstate*"))
    own = re.compile(re.escape(os.path.basename(prefix)) + r"_iter_(\d+)\.solverstate(\.h5)?")
    names = {path: own.fullmatch(os.path.basename(path)) for path in paths}
    iterations = {path: int(name[1]) for path, name in names.items() if name}
    return sorted(iterations, key=lambda path: -iterations[path])


def _identity(path: str) -> tuple[str, int, int]:
    status = os.lstat(path)
    return path, status.st_ino, status.st_mtime_ns


def _first_whole(states: Iterable[str]) -> str | None:
    for path in states:
        try:
            _check_whole(path)
        except CaffeError as error:
            glog.warning(f"Passing over the snapshot {path}. {error}")
        else:
            return path
    return None


def _check_whole(state_path: str) -> None:
    state = read_state(state_path, None)
    if (weights := find_weights(state_path, state)) is None:
        raise WeightsError("It names no weights.")
    if have_changed(weights, state):
        raise WeightsError(f"{weights} has changed since it was written.")
    if state.extras.learned_net_sha256:
        return
    if hdf5.is_hdf5(weights):
        with hdf5.open_hdf5(weights):
            return
    read_caffemodel(weights)
