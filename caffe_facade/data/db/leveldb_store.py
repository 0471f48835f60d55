"""LevelDB databases.

LevelDB admits one user at a time, and rewrites a folder even to read it. So a reader opens a
temporary folder of links to the files, which leaves the database itself unlocked and untouched.
"""

import ctypes
import io
import os
import re
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from caffe_facade.data.db.records import Database, Record, Records, near_record
from caffe_facade.errors import FileError
from caffe_facade.formats.files import file_errors
from caffe_facade.util import glog
from caffe_facade.util.atomic_write import partial_folder

MARKER = "CURRENT"
_BLOCK_BYTES = 2**16
_LARGEST_LOG = 2**28  # That Caffe writes. A smaller buffer would cut it into many tables.
_OPEN_FILES = 100
_NUMBERED = re.compile(r"([0-9]{6}|[1-9][0-9]{6,})\.(log|ldb|sst)")
_MANIFEST = re.compile(rb"(MANIFEST-[0-9]+)\n")
_JOURNAL_BLOCK = 2**15  # Logs and manifests have one format.
_PIECE = struct.Struct("<4x HB")  # After a checksum, its size and its kind.
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
# What follows each tag in a manifest's entries: n is a number, and s a string.
_FIELDS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", 7: "nnnss", 9: "n"}
_LOG_NUMBER, _PREVIOUS_LOG_NUMBER = 2, 9


class _LiveFiles(NamedTuple):
    manifest: Path
    tables: list[Path]  # With obsolete ones, which LevelDB passes over.
    logs: list[Path]  # Those whose entries are in no table yet, oldest first.
    missing_log: Path | None

    def flaws(self) -> Iterator[str]:
        """LevelDB takes these for a writer's crash, and goes on without a word."""
        for journal in self.manifest, *self.logs:
            if _ends_within_entry(journal):
                yield f"{journal} is cut short"
        if self.missing_log:
            yield f"{self.missing_log} is missing"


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
                files = _live_files(self._source)
                flaws = list(files.flaws())
                _mirror(files, Path(folder))
                self.handles[process] = handle = _plyvel().DB(
                    folder,
                    paranoid_checks=True,
                    write_buffer_size=_LARGEST_LOG,
                    max_open_files=_OPEN_FILES,
                )
            for flaw in flaws:
                glog.warning(f"{flaw}, so the LevelDB {self.path} may lack records.")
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
        files = [file.stat() for file in sorted(Path(path).iterdir()) if file.exists()]
    key = os.path.realpath(path), *((file.st_size, file.st_mtime_ns) for file in files)
    with _opening:
        database = _open.get(key)
        if database is None:
            database = _open[key] = _LevelDb(path)
        return database


@contextmanager
def writer(folder: Path, name: str) -> Iterator[Callable[[list[Record]], None]]:
    """Yields a function that commits records to a new database. Errors call it `name`."""

    def commit(records: list[Record]) -> None:
        with _leveldb_errors("write", name), handle.write_batch(sync=True) as batch:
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


def _mirror(files: _LiveFiles, folder: Path) -> None:
    shutil.copyfile(files.manifest, folder / files.manifest.name)
    (folder / MARKER).write_bytes(f"{files.manifest.name}\n".encode())
    for table in files.tables:
        _link(table, folder / table.name)
    # LevelDB numbers new files on from the last log that it has read. With an empty log above all
    # the tables to read first, it never writes to a name that is a link to one of them.
    named = filter(None, [*files.tables, *files.logs, files.missing_log])
    first = 1 + max((int(file.stem) for file in named), default=0)
    (folder / f"{first:06}.log").touch()
    for number, log in enumerate(files.logs, first + 1):
        _link(log, folder / f"{number:06}.log")


def _link(file: Path, name: Path) -> None:
    try:
        name.symlink_to(file)
    except OSError:  # Windows asks for a privilege.
        shutil.copyfile(file, name)


def _live_files(folder: Path) -> _LiveFiles:
    """The mirror renumbers the logs, so LevelDB could not tell which of them are obsolete."""
    if not (current := _MANIFEST.fullmatch((folder / MARKER).read_bytes())):
        raise FileError(f"Cannot open the LevelDB {folder}: its {MARKER} names no manifest.")
    manifest = folder / current[1].decode()
    try:
        numbers = _latest_numbers(manifest.read_bytes())
    except FileNotFoundError:
        raise FileError(f"Cannot open the LevelDB {folder}: {manifest.name} is missing.") from None
    except (KeyError, IndexError, OverflowError):
        raise FileError(f"Cannot open the LevelDB {folder}: {manifest.name} is damaged.") from None
    first, previous = numbers.get(_LOG_NUMBER, 0), numbers.get(_PREVIOUS_LOG_NUMBER, 0)
    files = [folder / name for name in os.listdir(folder) if _NUMBERED.fullmatch(name)]
    logs = {int(file.stem): file for file in files if file.suffix == ".log"}
    return _LiveFiles(
        manifest,
        [file for file in files if file.suffix != ".log"],
        [logs[number] for number in sorted(logs) if number >= first or number == previous],
        folder / f"{first:06}.log" if first and first not in logs else None,
    )


def _latest_numbers(manifest: bytes) -> dict[int, int]:
    """By tag. LevelDB itself verifies the checksums, when it opens the database."""
    numbers = {}
    for entry in _entries(manifest):
        stream = io.BytesIO(entry)
        while stream.tell() < len(entry):
            for field in _FIELDS[tag := _varint(stream)]:
                numbers[tag] = _varint(stream)
                if field == "s":
                    stream.seek(numbers[tag], os.SEEK_CUR)
    return numbers


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        value |= ((byte := stream.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            return value
    raise OverflowError


def _entries(journal: bytes) -> Iterator[bytes]:
    """Without a last one that is unfinished."""
    pieces: list[bytes] = []
    for at in range(0, len(journal), _JOURNAL_BLOCK):
        block = journal[at : at + _JOURNAL_BLOCK]
        for kind, start, end in _pieces(block):
            if kind in (_WHOLE, _FIRST):
                pieces.clear()
            pieces.append(block[start:end])
            if kind in (_WHOLE, _LAST) and end <= len(block):
                yield b"".join(pieces)


def _pieces(block: bytes) -> Iterator[tuple[int, int, int]]:
    """Entries are cut into pieces that never cross a block. Each one's kind, start and end."""
    end = 0
    while (start := end + _PIECE.size) <= len(block):
        size, kind = _PIECE.unpack_from(block, end)
        yield kind, start, (end := start + size)


def _ends_within_entry(journal: Path) -> bool:
    with journal.open("rb") as stream:
        stream.seek(max(0, journal.stat().st_size - 1) // _JOURNAL_BLOCK * _JOURNAL_BLOCK)
        block = stream.read(_JOURNAL_BLOCK)
    kind, _, end = [(_WHOLE, 0, 0), *_pieces(block)][-1]
    return end > len(block) or any(block[end:]) or kind in (_FIRST, _MIDDLE)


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
