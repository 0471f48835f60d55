"""Opens and creates databases of either backend."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from caffe_facade.data.db import leveldb_store, lmdb_store
from caffe_facade.data.db.records import Database, Record
from caffe_facade.errors import DataError, FileError
from caffe_facade.formats.files import file_errors
from caffe_facade.util import glog
from caffe_facade.util.atomic_write import partial_folder, sync, sync_whole
from caffe_facade.util.progress import progress_bar

_STORES = {"lmdb": lmdb_store, "leveldb": leveldb_store}
BACKENDS = tuple(_STORES)
_RECORDS_A_COMMIT = 1000
_BYTES_A_COMMIT = 2**26

Put = Callable[[bytes, bytes], None]


def open_database(path: str, backend: str) -> Database:
    found = [name for name, store in _STORES.items() if os.path.exists(Path(path, store.MARKER))]
    if found and backend not in found:
        raise DataError(
            f"{path} is in the format {found[0].upper()}, not {backend.upper()}. Give "
            f"`backend: {found[0].upper()}` in data_param, or --backend={found[0]} to a command."
        )
    database: Database = _STORES[backend].open_database(path)
    glog.info(f"Opened {backend} {path}")
    return database


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise FileError(
            f"Cannot write the database {path}: it exists. Remove it or choose a new name."
        )


@contextmanager
def new_database(path: Path, backend: str) -> Iterator[Put]:
    """Yields `put(key, value)`. The database appears under its name only once it is whole."""
    with new_databases([path], backend) as (put,):
        yield put


@contextmanager
def new_databases(paths: Sequence[Path], backend: str) -> Iterator[list[Put]]:
    """None appears until all are whole, as one that did would be in the way of the next try."""
    for path in paths:
        require_new(path)
    with ExitStack() as folders:
        partials = {}
        for path in paths:
            with file_errors("write the database", path):
                partials[path] = folders.enter_context(partial_folder(path))
        with ExitStack() as writers:
            yield [writers.enter_context(_writer(partials[path], path, backend)) for path in paths]
        for path in paths:
            require_new(path)
        for path in paths:
            with file_errors("write the database", path):
                partials[path].replace(path)
    for path in paths:
        with file_errors("write the database", path):
            sync(path.parent)


@contextmanager
def _writer(partial: Path, path: Path, backend: str) -> Iterator[Put]:
    waiting_bytes = 0
    waiting: list[Record] = []

    def put(key: bytes, value: bytes) -> None:
        nonlocal waiting_bytes
        waiting.append((key, value))
        waiting_bytes += len(value)
        if len(waiting) == _RECORDS_A_COMMIT or waiting_bytes >= _BYTES_A_COMMIT:
            with file_errors("write the database", path):  # Or another writer would claim it.
                commit(waiting)
            waiting.clear()
            waiting_bytes = 0

    with file_errors("write the database", path):
        with _STORES[backend].writer(partial, str(path)) as commit:
            glog.info(f"Opened {backend} {path}")
            yield put
            if waiting:
                commit(waiting)
        sync_whole(partial)  # Now, so that no long wait comes between the renames.


def write_database(path: Path, backend: str, records: Iterable[Record], count: int) -> None:
    with new_database(path, backend) as put:
        put_all(put, records, count)


def put_all(put: Put, records: Iterable[Record], count: int) -> None:
    with progress_bar("Converting", count) as advance:
        for record in records:
            put(*record)
            advance()
