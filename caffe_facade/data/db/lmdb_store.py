"""LMDB databases."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import lmdb

from caffe_facade.data.db.lmdb_pages import PagedLmdb, has_caffes_layout
from caffe_facade.data.db.records import Database, Record, Records, require_whole
from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors
from caffe_facade.formats.sniff import Kind, identify, mismatch
from caffe_facade.util.fork_safety import hold_over_forks

MARKER = "data.mdb"
_LARGEST_PAGE = 2**16
_LARGEST_GROWTH = 2**28


class _PackageLmdb(Database):
    """Any layout that the lmdb package reads, such as that of LMDB 1.0."""

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path)
        with _lmdb_errors("open", path):
            # Without the lock file, a database on a read-only disk opens too.
            self._environment = lmdb.open(path, readonly=True, lock=False)
            pages = self._environment.info()["last_pgno"] + 1
        require_whole(path, size, pages * self._environment.stat()["psize"])

    def count(self) -> int:
        return int(self._environment.stat()["entries"])

    def scan(self, start: bytes = b"") -> Records:
        with _lmdb_errors("read", self.path), self._environment.begin() as transaction:
            cursor = transaction.cursor()
            if cursor.set_range(start):
                yield from cursor


# The lmdb package refuses to open the same files twice in a process.
_open: "weakref.WeakValueDictionary[tuple[int, int], Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
hold_over_forks(_opening)


def open_database(path: str) -> Database:
    data_file = os.path.join(path, MARKER)
    with file_errors("open the LMDB", path):
        file = os.stat(data_file)
        if not file.st_size or has_caffes_layout(data_file):
            return PagedLmdb(path, data_file)
        with open(data_file, "rb") as stream:
            if (found := identify(stream)) in (Kind.LFS_POINTER, Kind.WEB_PAGE):
                raise FileError(mismatch(data_file, found, Kind.LMDB))
    with _opening:
        database = _open.get((file.st_dev, file.st_ino))
        if database is None:
            database = _open[file.st_dev, file.st_ino] = _PackageLmdb(path, file.st_size)
        return database


@contextmanager
def writer(folder: Path, name: str) -> Iterator[Callable[[list[Record]], None]]:
    """Yields a function that commits records to a new database. Errors call it `name`."""
    # Nobody else knows the folder, and a mapped lock file would crash the process on a full disk.
    with _lmdb_errors("write", name):
        try:
            with lmdb.open(os.fsencode(folder), lock=False, sync=False, mode=0o777) as environment:
                yield partial(_commit, environment)
        except lmdb.Error:
            # LMDB calls a write that was cut short an I/O error. One more brings out the cause.
            with (folder / MARKER).open("ab") as stream:
                stream.write(bytes(_LARGEST_PAGE))
            raise
    (folder / "lock.mdb").touch()


def _commit(environment: lmdb.Environment, records: list[Record]) -> None:
    if (longest := max(len(key) for key, _ in records)) > environment.max_key_size():
        raise lmdb.Error(f"a key has {longest} bytes, and may have {environment.max_key_size()}.")
    while True:
        try:
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(records)
            return
        except lmdb.MapFullError:
            size = environment.info()["map_size"]
            environment.set_mapsize(size + min(size, _LARGEST_GROWTH))


@contextmanager
def _lmdb_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        hint = " Call close() on it first." if "already open" in str(error) else ""
        raise FileError(f"Cannot {action} the LMDB {path}: {error}{hint}") from error
