"""HDF5 files in and out, with errors that name them."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import HostArray
from caffe_facade.errors import CaffeError, FileError, WeightsError, located
from caffe_facade.formats.files import AnyPath, file_errors, write_bytes

Group = Any  # h5py has no types.
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512
# What h5py turns the library's complaints into.
_LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)


def is_hdf5(path: AnyPath) -> bool:
    """By content. The signature may follow a user block, as in MATLAB's files."""
    if not os.path.isfile(path):  # Looking into a pipe would use it up.
        return False
    with file_errors("read", path), open(path, "rb") as stream:
        offset = 0
        while (found := stream.read(len(_SIGNATURE))) and found != _SIGNATURE:
            offset = stream.seek(2 * offset or _SMALLEST_USER_BLOCK)
    return bool(found)


@contextmanager
def open_hdf5(path: AnyPath, mode: str = "r") -> Iterator[Group]:
    import h5py

    name, action = os.fsdecode(path), "read" if mode == "r" else "write"
    with file_errors(action, path):
        open(path, "rb").close()  # The system's own refusal is plainer than the library's.
    with _library_errors(action, name), located(name), h5py.File(name, mode) as file:
        yield file


@contextmanager
def new_hdf5(path: AnyPath) -> Iterator[Group]:
    """The file is built in memory, and replaces `path` only once it is whole."""
    import h5py

    name, content = os.fsdecode(path), io.BytesIO()
    with _library_errors("write", name), located(name), h5py.File(content, "w") as file:
        yield file
    write_bytes(path, content.getvalue())


def is_group(member: object) -> bool:
    return hasattr(member, "keys")


def dataset_names(group: Group) -> list[str]:
    return [name for name, member in group.items() if not is_group(member)]


def read_numbers(group: Group, name: str, error: type[CaffeError]) -> NDArray[Any]:
    dataset = group.get(name)
    if dataset is None or is_group(dataset):
        held = ", ".join(dataset_names(group)) or "none"
        raise error(f"it has no dataset {name!r}. Its datasets are: {held}.")
    if dataset.dtype.kind not in "biuf" or dataset.shape is None:
        raise error(f"the dataset {name!r} holds {dataset.dtype}, but numbers are needed.")
    return np.asarray(dataset[()])


def require_shape(values: NDArray[Any], needed: Shape) -> HostArray:
    if values.shape != needed:
        raise WeightsError(f"it has shape {values.shape}, but this net needs {needed}.")
    return values.astype(np.float32, copy=False)


def write_string(group: Group, name: str, text: str) -> None:
    """Caffe reads a fixed-length string, and relies on its terminator."""
    import h5py

    content = os.fsencode(text)
    kind = h5py.h5t.C_S1.copy()
    kind.set_size(len(content) + 1)
    group.create_dataset(name, (), h5py.Datatype(kind))[()] = np.bytes_(content)


@contextmanager
def _library_errors(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except CaffeError:
        raise
    except _LIBRARY_ERRORS as error:
        raise FileError(f"Cannot {action} {name} as an HDF5 file: {error}") from error
