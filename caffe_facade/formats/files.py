"""Whole files in and out, with errors that name them."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from caffe_facade.errors import CaffeError, FileError
from caffe_facade.formats.names import as_bytes, has_legacy_bytes
from caffe_facade.util.atomic_write import copy_permissions, partial_file, publish

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_MAX_LINKS = 40
_SPOOLED_BYTES = 2**26
_ESCAPED = re.compile(r"[\a\b\f\n\r\t\v]")
_BACKSLASH_HINT = " The path has a control character, as `data\\train` gives in quotes: write /."


@contextmanager
def file_errors(action: str, path: AnyPath) -> Iterator[None]:
    """Turn the system's refusal into a `FileError`. `action` completes "Cannot ... PATH"."""
    if "\0" in (name := os.fsdecode(path)):  # For which Python raises a ValueError.
        raise FileError(f"Cannot {action} {name!r}: no path can have a zero byte.")
    try:
        yield
    except CaffeError:
        raise
    except UnicodeEncodeError as error:
        if name not in error.object:
            raise
        raise FileError(f"Cannot {action} {name!a}: set PYTHONUTF8=1 for such a name.") from error
    except OSError as error:
        where = "" if os.path.isabs(name) else f" (the working folder is {os.getcwd()})"
        hint = _BACKSLASH_HINT if _ESCAPED.search(name) else ""
        raise FileError(
            f"Cannot {action} {name}: {error.strerror or error}{where}.{hint}"
        ) from error


def on_disk(path: str) -> str:
    """A prototxt's path, with its bytes that are not UTF-8, as far as it exists under those."""
    if os.name != "posix" or not has_legacy_bytes(path) or os.path.lexists(path):
        return path
    if os.path.lexists(legacy := os.fsdecode(as_bytes(path))):
        return legacy
    folder, last = os.path.split(path)
    return os.path.join(on_disk(folder), last)


def read_bytes(path: AnyPath) -> bytes:
    with file_errors("read", path):
        return Path(on_disk(os.fsdecode(path))).read_bytes()


def write_bytes(path: AnyPath, content: bytes) -> None:
    with new_file(path) as stream:
        stream.write(content)


@contextmanager
def new_file(path: AnyPath) -> Iterator[BinaryIO]:
    """Yields an empty, seekable stream. Its content replaces `path` only if the block completes.

    A link is followed. A pipe, a device or /dev/stdout is not replaced, but given the content.
    """
    with file_errors("write", path):
        target = _follow_links(on_disk(os.fsdecode(path)))
        if isinstance(target, int) or (target.exists() and not target.is_file()):
            with _poured_into(target) as stream:
                yield stream
            return
        with partial_file(target) as (partial, stream):
            copy_permissions(target, partial)
            yield stream
            stream.close()
            publish(partial, target)


def _follow_links(name: str) -> Path | int:
    """The file that a name leads to, or the open descriptor, as for /dev/stdout."""
    for _ in range(_MAX_LINKS):
        folder, last = os.path.split(name)
        folder = os.path.realpath(folder)
        if last.isdecimal() and folder == os.path.realpath("/dev/fd"):
            return int(last)
        if not os.path.islink(name):
            return Path(folder, last)
        name = os.path.join(folder, os.readlink(name))
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


@contextmanager
def _poured_into(target: Path | int) -> Iterator[BinaryIO]:
    with (
        open(target, "wb", closefd=isinstance(target, Path)) as sink,
        tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool,
    ):
        yield cast(BinaryIO, spool)
        spool.seek(0)
        shutil.copyfileobj(spool, sink)
