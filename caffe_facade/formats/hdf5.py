"""HDF5 files in and out, with errors that name them."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from math import prod
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from caffe_facade.backends.cpu.memory import require_room
from caffe_facade.errors import CaffeError, FileError, WeightsError, located
from caffe_facade.formats.files import AnyPath, file_errors, new_file
from caffe_facade.formats.hdf5_sources import follow, sources_open
from caffe_facade.formats.names import as_text
from caffe_facade.formats.sniff import Kind, has_hdf5_signature, hdf5_kind, identify, mismatch
from caffe_facade.ops.geometry import Shape, require_blob_shape
from caffe_facade.ops.protocol import HostArray

Group = Any  # h5py has no types.
# What h5py turns the library's complaints into.
_LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)
_BEST_COMPRESSION = 1032  # Of gzip.
_MOST_GROUPS = 100_000  # With links, a small file can have any number of paths.


def is_hdf5(path: AnyPath) -> bool:
    """By content."""
    if not os.path.isfile(path):  # Looking into a pipe would use it up.
        return False
    with file_errors("read", path), open(path, "rb") as stream:
        return has_hdf5_signature(stream)


@contextmanager
def open_hdf5(path: AnyPath, holding: Kind | None = None) -> Iterator[Group]:
    """`holding` is WEIGHTS or STATE, to refuse the one in place of the other."""
    import h5py

    name = os.fsdecode(path)
    with file_errors("read", path), open(path, "rb") as stream:
        if (found := identify(stream)) is not Kind.HDF5:
            raise FileError(mismatch(name, found, Kind.HDF5))
    with _library_errors("read", name), h5py.File(name, "r") as file:
        if holding and (found := hdf5_kind(file)) not in (holding, Kind.HDF5):
            raise WeightsError(mismatch(name, found, holding))
        with located(name):
            yield file


@contextmanager
def new_hdf5(path: AnyPath) -> Iterator[Group]:
    """The file replaces `path` only once it is whole."""
    with new_file(path) as stream, writing_hdf5(stream, "w", os.fsdecode(path)) as file:
        yield file


@contextmanager
def writing_hdf5(stream: BinaryIO, mode: str, name: str) -> Iterator[Group]:
    """The HDF5 file in a stream, which errors call `name`. The stream's own pass through."""
    import h5py

    shielded = _ShieldedStream(stream)
    try:
        with _library_errors("write", name), located(name), h5py.File(shielded, mode) as file:
            yield file
    finally:
        if shielded.failure:
            raise shielded.failure


class _ShieldedStream:
    """Keeps a failure from the library, which could not close the file after one."""

    def __init__(self, stream: BinaryIO) -> None:
        self.failure: BaseException | None = None
        for name in "read", "readinto", "write", "seek", "tell", "truncate", "flush":
            setattr(self, name, partial(self._call, getattr(stream, name)))

    def _call(self, method: Callable[..., object], *arguments: object) -> object:
        if not self.failure:
            try:
                return method(*arguments)
            except BaseException as error:  # Ctrl-C too.
                self.failure = error
        return 0


def shut_out_other_threads() -> None:
    """For the interpreter's exit, which would hang if it froze a thread that holds h5py's lock."""
    if objects := sys.modules.get("h5py._objects"):
        objects.phil.acquire()


def is_group(member: object) -> bool:
    return hasattr(member, "keys")


def dataset_names(group: Group) -> list[str]:
    return [os.fsdecode(name) for name, member in group.items() if _is_dataset(member)]


def shape_of(group: Group, name: str, error: type[CaffeError]) -> Shape:
    """Of a dataset of numbers. A small file can declare any shape, so ask before reading."""
    dataset = _dataset(group, name, error)
    if dataset.dtype.kind not in "biuf" or dataset.shape is None:
        raise error(f"the dataset {name!r} holds {dataset.dtype}, but numbers are needed.")
    return tuple(dataset.shape)


def read_numbers(group: Group, name: str, error: type[CaffeError]) -> NDArray[Any]:
    require_room(prod(shape_of(group, name, error)) * group[name].dtype.itemsize)
    return _values(group[name])


def read_blob(group: Group, name: str, needed: Shape) -> HostArray:
    if (shape := shape_of(group, name, WeightsError)) != needed:
        raise WeightsError(f"it has shape {shape}, but this net needs {needed}.")
    with np.errstate(over="ignore"):
        return read_numbers(group, name, WeightsError).astype(np.float32, copy=False)


def read_stored(group: Group, name: str) -> NDArray[Any]:
    """Numbers of a shape that the reader cannot know, but that the file must be able to hold."""
    shape = shape_of(group, name, WeightsError)
    require_blob_shape(shape, WeightsError)
    dataset = group[name]
    is_inside = not (dataset.is_virtual or dataset.external)
    if is_inside and prod(shape) > _BEST_COMPRESSION * dataset.file.id.get_filesize():
        raise WeightsError(f"the dataset {name!r} has shape {shape}, but the file is too small.")
    return read_numbers(group, name, WeightsError)


def read_string(group: Group, name: str) -> str:
    dataset = _dataset(group, name, WeightsError)
    if dataset.size != 1 or not isinstance(text := _values(dataset).item(), bytes | str):
        raise WeightsError(f"the dataset {name!r} must be one string.")
    return os.fsdecode(text)


def write_string(group: Group, name: str, text: str) -> None:
    """Caffe reads a fixed-length string, and relies on its terminator."""
    import h5py

    content = os.fsencode(text)
    kind = h5py.h5t.C_S1.copy()
    kind.set_size(len(content) + 1)
    group.create_dataset(name, (), h5py.Datatype(kind))[()] = np.bytes_(content)


def _values(dataset: Any) -> NDArray[Any]:
    with sources_open(dataset):
        return np.asarray(dataset[()])


def _is_dataset(member: object) -> bool:
    return hasattr(member, "shape")


def _dataset(group: Group, name: str, error: type[CaffeError]) -> Any:
    if not _is_dataset(dataset := follow(group, name)):
        held = ", ".join(dataset_names(group)) or "none"
        raise error(f"it has no dataset {name!r}. Its datasets are: {held}.")
    return dataset


@contextmanager
def _library_errors(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except CaffeError:
        raise
    except _LIBRARY_ERRORS as error:
        hint = (
            ". It is cut short: download or copy it again."
            if "truncated file" in str(error)
            else ""
        )
        raise FileError(f"Cannot {action} {name} as an HDF5 file: {error}{hint}") from error


# What HDF5 would drop from a path or cut it at, what could be another layer's blob, and what
# could be taken for one of our own escapes.
_UNSAFE = re.compile(r"^/|//|/\Z|(^|/)\.(/|\Z)|\0|/\d+(/|\Z)|%(2F|2E|00|25)")


def group_name(layer: str) -> str:
    """The layer's own name, or else that name percent-encoded, if HDF5 would not keep it."""
    return quote(layer, safe="").replace(".", "%2E") if _UNSAFE.search(layer) else layer


def layer_groups(file: Group) -> list[tuple[str, Group]]:
    """A slash in a layer's name nests its group in others, which are not layers for that."""
    if not is_group(data := follow(file, "data")):
        raise WeightsError("it has no group named 'data', so it does not hold weights.")
    groups = list(islice(_groups_within(data), _MOST_GROUPS + 1))
    if len(groups) > _MOST_GROUPS:
        raise WeightsError(f"it has over {_MOST_GROUPS:,} groups, so it does not hold weights.")
    return [
        (_layer_name(path), group)
        for path, group in groups
        if not len(group) or dataset_names(group)
    ]


def _groups_within(group: Group, *above: Group) -> Iterator[tuple[bytes, Group]]:
    """By their paths. h5py's `visititems` follows no links, and gives a group only one name."""
    for name in sorted(group.id):
        if is_group(member := follow(group, name)) and member not in (group, *above):
            yield name, member
            for path, inner in _groups_within(member, group, *above):
                yield name + b"/" + path, inner


def _layer_name(path: bytes) -> str:
    stored = as_text(path)
    return name if group_name(name := unquote(stored)) == stored else stored
