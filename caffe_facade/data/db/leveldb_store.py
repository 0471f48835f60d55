"""LevelDB databases.

LevelDB admits one user at a time, and rewrites a folder even to read it. So a reader opens a
temporary folder of links to the files, which leaves the database itself unlocked and untouched.
"""

import ctypes
import os
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from caffe_facade.data.db.records import Database, Record, Records, near_record
from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors
from caffe_facade.util import glog
from caffe_facade.util.atomic_write import partial_folder

MARKER = "CURRENT"
_BLOCK_BYTES = 2**16
_LARGEST_LOG = 2**28  # That Caffe writes. A smaller buffer would cut it into many tables.
_OPEN_FILES = 100
_JOURNAL_BLOCK = 2**15  # Logs and manifests have one format.
_PIECE = struct.Struct("<4x HB")  # After a checksum, its size and its kind.
_PIECES_WITH_A_SEQUEL = 2, 3


class _LevelDb(Database):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._source = Path(path).absolute()
        self.handles: dict[int, Any] = {}  # By process.
        self._folders = ExitStack()
        weakref.finalize(self, _discard, self.handles, self._folders)
        self._scratch = self._new_scratch()
        self._handle()

    def scan(self, start: bytes = b"") -> Records:
        options = {"start": start, "verify_checksums": True, "fill_cache": False}
        handle, key = self._handle(), start
        try:
            with handle.iterator(**options) as records:
                for key, value in records:
                    yield key, value
        except _plyvel().Error as error:
            raise _refusal("read", f"{self.path}{near_record(key)}", error) from error

    def _new_scratch(self) -> Path:
        with file_errors("make a temporary folder for the LevelDB", self.path):
            name = Path(tempfile.gettempdir(), "caffe_facade-leveldb")
            return self._folders.enter_context(partial_folder(name, 0o700))

    def _handle(self) -> Any:
        """A forked child opens its own, as a thread of its parent may have been in the library."""
        if (process := os.getpid()) not in self.handles:
            with _leveldb_errors("open", self.path), file_errors("open the LevelDB", self.path):
                if not self._scratch.exists():  # The parent has gone.
                    self._scratch = self._new_scratch()
                folder = tempfile.mkdtemp(dir=self._scratch)
                _mirror(self._source, Path(folder))
                self.handles[process] = handle = _plyvel().DB(
                    folder,
                    paranoid_checks=True,
                    write_buffer_size=_LARGEST_LOG,
                    max_open_files=_OPEN_FILES,
                )
            if _forked:
                _never_close(handle)
        return self.handles[process]


# A solver's nets share one reader, for as long as the files stay as they are.
_open: "weakref.WeakValueDictionary[object, _LevelDb]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
_forked = False


def open_database(path: str) -> Database:
    with file_errors("open the LevelDB", path):
        os.stat(os.path.join(path, MARKER))
        files = [file.stat() for file in sorted(Path(path).iterdir())]
    key = os.path.realpath(path), *((file.st_size, file.st_mtime_ns) for file in files)
    with _opening:
        database = _open.get(key)
        if database is None:
            database = _open[key] = _LevelDb(path)
            _warn_of_torn_journals(path)
        return database


@contextmanager
def writer(folder: Path, name: str) -> Iterator[Callable[[list[Record]], None]]:
    """Yields a function that commits records to a new database. Errors call it `name`."""

    def commit(records: list[Record]) -> None:
        with handle.write_batch(sync=True) as batch:
            for key, value in records:
                batch.put(key, value)

    with _leveldb_errors("write", name):
        # Some builds of Caffe have a LevelDB without Snappy.
        handle = _plyvel().DB(
            os.fsencode(folder), create_if_missing=True, block_size=_BLOCK_BYTES, compression=None
        )
        try:
            yield commit
        finally:
            handle.close()


def _warn_of_torn_journals(path: str) -> None:
    """LevelDB takes an unfinished entry for a writer's crash, and drops it without a word."""
    with file_errors("open the LevelDB", path):
        for file in (*Path(path).glob("MANIFEST-*"), *Path(path).glob("[0-9]*.log")):
            if _ends_within_entry(file):
                glog.warning(f"{file} is cut short, so the LevelDB {path} may lack records.")


def _ends_within_entry(journal: Path) -> bool:
    """Entries are cut into pieces that never cross a block, so the last block tells."""
    with journal.open("rb") as stream:
        stream.seek(max(0, journal.stat().st_size - 1) // _JOURNAL_BLOCK * _JOURNAL_BLOCK)
        block = stream.read(_JOURNAL_BLOCK)
    at, kind = 0, None
    while at + _PIECE.size <= len(block):
        size, kind = _PIECE.unpack_from(block, at)
        at += _PIECE.size + size
    return at > len(block) or any(block[at:]) or kind in _PIECES_WITH_A_SEQUEL


def _mirror(source: Path, folder: Path) -> None:
    for file in source / MARKER, *source.glob("MANIFEST-*"):
        shutil.copyfile(file, folder / file.name)
    files = sorted((int(f.stem), f) for f in source.iterdir() if f.stem.isdecimal())
    # LevelDB numbers new files on from the last log that it has read. With an empty log above all
    # the tables to read first, it never writes to a name that is a link to one of them.
    number = 1 + max((number for number, _ in files), default=0)
    (folder / f"{number:06}.log").touch()
    for _, file in files:
        if file.suffix == ".log":
            number += 1
            _link(file, folder / f"{number:06}.log")
        elif file.suffix in (".ldb", ".sst"):
            _link(file, folder / file.name)


def _link(file: Path, name: Path) -> None:
    try:
        name.symlink_to(file)
    except OSError:  # Windows asks for a privilege.
        shutil.copyfile(file, name)


def _discard(handles: dict[int, Any], folders: ExitStack) -> None:
    handles.clear()  # Not `close`: at exit, a reading thread may still hold the handle.
    folders.close()


def _never_close(handle: object) -> None:
    """Closing waits for LevelDB's background thread, which a forked child does not have."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


def _after_fork() -> None:
    global _forked, _opening
    _opening = threading.Lock()
    for database in _open.values():
        for handle in database.handles.values():
            _never_close(handle)
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _plyvel() -> Any:
    try:
        import plyvel
    except ImportError as error:
        raise FileError(
            f"LevelDB needs the leveldb extra: pip install 'caffe_facade[leveldb]' ({error})."
        ) from None
    return plyvel


@contextmanager
def _leveldb_errors(action: str, path: str) -> Iterator[None]:
    library_error = _plyvel().Error
    try:
        yield
    except library_error as error:
        raise _refusal(action, path, error) from error


def _refusal(action: str, place: str, error: Exception) -> FileError:
    cause = os.fsdecode(error.args[0]) if error.args else type(error).__name__
    return FileError(f"Cannot {action} the LevelDB {place}: {cause}")
