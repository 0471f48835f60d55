"""LMDB databases."""

import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from caffe_facade.data.db.lmdb_pages import PagedLmdb, has_caffes_layout
from caffe_facade.data.db.records import Database, Record, Records, cut_short
from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors
from caffe_facade.formats.sniff import Kind, identify, mismatch
from caffe_facade.util.fork_safety import hold_over_forks

MARKER = "data.mdb"
_LOCK_FILE = "lock.mdb"
_LARGEST_PAGE = 2**16
_LARGEST_GROWTH = 2**28
_RECORDS_A_TRANSACTION = 16
_READ_ALL = """
import lmdb, sys
with lmdb.open(sys.argv[1], readonly=True, lock=False).begin() as transaction:
    for _ in transaction.cursor(): pass
"""


class _PackageLmdb(Database):
    """Any layout that the lmdb package reads, such as that of LMDB 1.0."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._folder = os.path.abspath(path)
        with _lmdb_errors("open", path), file_errors("open the LMDB", path):
            self._open()
            needed, size = self._extent(), os.path.getsize(os.path.join(path, MARKER))
            if size < needed and not _can_be_read(path):
                raise cut_short(path, size, needed)

    def count(self) -> int:
        with _using_package:
            return int(self._environment.stat()["entries"])

    def scan(self, start: bytes = b"") -> Records:
        """No transaction outlasts a step, so the map can follow a file that grows."""
        following: bytes | None = start
        while following is not None:
            with _using_package, _lmdb_errors("read", self.path), self._begin() as transaction:
                records, following = _first_records(transaction.cursor(), following)
            yield from records

    def _open(self) -> None:
        # The package cannot survive a writer that does not know of it. But a database on a
        # read-only disk opens only without the lock file.
        lock = os.access(os.path.join(self._folder, _LOCK_FILE), os.W_OK)
        self._environment = lmdb.open(self._folder, readonly=True, lock=lock, max_spare_txns=0)
        self._process = os.getpid()

    def _begin(self) -> lmdb.Transaction:
        if self._process != os.getpid():  # A forked child's transactions would never end.
            self._environment.close()
            self._open()
        while True:
            try:
                return self._environment.begin()
            except lmdb.MapResizedError:
                self._environment.set_mapsize(self._extent() + _LARGEST_GROWTH)

    def _extent(self) -> int:
        return int((self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"])


def _first_records(cursor: lmdb.Cursor, start: bytes) -> tuple[list[Record], bytes | None]:
    """A few records from key `start` on, with all the values of each key, and the next key."""
    records: list[Record] = []
    if cursor.set_range(start):
        for key, value in cursor:
            if len(records) >= _RECORDS_A_TRANSACTION and key != records[-1][0]:
                return records, bytes(key)
            records.append((bytes(key), bytes(value)))
    return records, None


def _can_be_read(path: str) -> bool:
    """The missing pages may be free ones. If not, they kill the process that reads them."""
    command = [sys.executable, "-P", "-c", _READ_ALL, path]
    return not subprocess.run(command, capture_output=True, check=False).returncode


# The lmdb package refuses to open the same files twice in a process.
_open: "weakref.WeakValueDictionary[tuple[int, int], Database]" = weakref.WeakValueDictionary()
_using_package = threading.Lock()
hold_over_forks(_using_package)


def open_database(path: str) -> Database:
    data_file = os.path.join(path, MARKER)
    with file_errors("open the LMDB", path):
        file = os.stat(data_file)
        if not file.st_size or has_caffes_layout(data_file):
            return PagedLmdb(path, data_file)
        with open(data_file, "rb") as stream:
            if (found := identify(stream)) in (Kind.LFS_POINTER, Kind.WEB_PAGE):
                raise FileError(mismatch(data_file, found, Kind.LMDB))
    with _using_package:
        database = _open.get((file.st_dev, file.st_ino))
        if database is None:
            database = _open[file.st_dev, file.st_ino] = _PackageLmdb(path)
        return database


@contextmanager
def writer(folder: Path, name: str) -> Iterator[Callable[[list[Record]], None]]:
    """Yields a function that commits records to a new database. Errors call it `name`."""

    def commit(records: list[Record]) -> None:
        with _write_errors(folder, name):
            _commit(environment, records)

    # Nobody else knows the folder, and a mapped lock file would crash the process on a full disk.
    with (
        _write_errors(folder, name),
        lmdb.open(os.fsencode(folder), lock=False, sync=False, mode=0o777) as environment,
    ):
        yield commit
    (folder / _LOCK_FILE).touch()


@contextmanager
def _write_errors(folder: Path, name: str) -> Iterator[None]:
    with _lmdb_errors("write", name):
        try:
            yield
        except lmdb.Error:
            # LMDB calls a write that was cut short an I/O error. One more brings out the cause.
            with (folder / MARKER).open("ab") as stream:
                stream.write(bytes(_LARGEST_PAGE))
            raise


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
