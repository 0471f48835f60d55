"""Whole files in and out, with errors that name them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from caffe_facade.errors import CaffeError, FileError

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@contextmanager
def file_errors(action: str, path: AnyPath) -> Iterator[None]:
    """Turn the system's refusal into a `FileError`. `action` completes "Cannot ... PATH"."""
    try:
        yield
    except CaffeError:
        raise
    except OSError as error:
        name = os.fsdecode(path)
        where = "" if os.path.isabs(name) else f" (the working folder is {os.getcwd()})"
        raise FileError(f"Cannot {action} {name}: {error.strerror or error}{where}.") from error


def read_bytes(path: AnyPath) -> bytes:
    with file_errors("read", path):
        return Path(os.fsdecode(path)).read_bytes()


def partial_name(path: Path) -> Path:
    """A hidden name beside `path`, under which it can be written and then renamed."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def write_bytes(path: AnyPath, content: bytes) -> None:
    """Replace a file only once its successor is whole."""
    target = Path(os.path.realpath(os.fsdecode(path)))
    with file_errors("write", path):
        if target.exists() and not target.is_file():  # Such as a pipe, which must not be replaced.
            target.write_bytes(content)
            return
        partial = partial_name(target)
        try:
            with partial.open("xb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
