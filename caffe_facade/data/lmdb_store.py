"""LMDB databases of serialized records, read and written in key order."""

import os
import shutil
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import lmdb

from caffe_facade.errors import DataError, FileError
from caffe_facade.formats.files import file_errors, partial_name

Record = tuple[bytes, bytes]
_RECORDS_A_COMMIT = 1000


class Database:
    """A read-only LMDB. It keeps no position, so threads and forked children can share it."""

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        with _lmdb_errors("open", path):
            # Without the lock file, a database on a read-only disk opens too.
            self._environment = lmdb.open(path, readonly=True, lock=False)
            statistics, pages = self._environment.stat(), self._environment.info()["last_pgno"] + 1
        # Reading a mapped page that the file lacks would kill the process.
        if size < (needed := pages * statistics["psize"]):
            self._environment.close()
            raise DataError(f"The LMDB {path} is cut short: it has {size} of {needed} bytes.")
        if not statistics["entries"]:
            self._environment.close()
            raise DataError(f"The LMDB {path} holds no records.")

    def read(self, start: bytes, count: int) -> tuple[list[Record], bytes]:
        """`count` records from key `start` on, wrapping round, and the key that follows them."""
        with _lmdb_errors("read", self.path), self._environment.begin() as transaction:
            cursor = transaction.cursor()
            cursor.set_range(start)
            records: list[Record] = list(islice(cursor, count + 1))
            while len(records) <= count:
                if not cursor.first():
                    raise DataError(f"The LMDB {self.path} holds no records.")
                records += islice(cursor, count + 1 - len(records))
        return records[:count], records[count][0]


# The lmdb package refuses to open the same files twice in a process.
_open: "weakref.WeakValueDictionary[tuple[int, int], Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_database(path: str) -> Database:
    with file_errors("open the LMDB", path):
        file = os.stat(os.path.join(path, "data.mdb"))
    with _opening:
        database = _open.get((file.st_dev, file.st_ino))
        if database is None:
            database = _open[file.st_dev, file.st_ino] = Database(path, file.st_size)
        return database


def write_database(path: Path, records: Iterable[Record]) -> None:
    """Write a new database, which appears under its name only once it is whole."""
    if path.exists():
        raise FileError(f"Cannot write the LMDB {path}: it exists. Remove it or choose a new name.")
    partial, remaining = partial_name(path), iter(records)
    try:
        with file_errors("write the LMDB", path), _lmdb_errors("write", str(path)):
            partial.mkdir()
            with lmdb.open(str(partial), sync=False) as environment:
                while batch := list(islice(remaining, _RECORDS_A_COMMIT)):
                    _commit(environment, batch)
                environment.sync(True)
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _commit(environment: lmdb.Environment, records: list[Record]) -> None:
    while True:
        try:
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(records)
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])


@contextmanager
def _lmdb_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        raise FileError(f"Cannot {action} the LMDB {path}: {error}") from error
