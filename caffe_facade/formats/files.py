"""Whole files in and out, with errors that name them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from google.protobuf import message, text_format

from caffe_facade import glog
from caffe_facade.errors import CaffeError, DefinitionError, FileError
from caffe_facade.formats.syntax import for_python_parser
from caffe_facade.formats.unknown_fields import without_unknown_fields

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Message = TypeVar("Message", bound=message.Message)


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


def read_text(path: AnyPath) -> str:
    """A prototxt, as protobuf's Python parser needs it."""
    content = read_bytes(path)
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16", errors="replace")
    elif b"\0" in content:
        raise DefinitionError(
            f"{os.fsdecode(path)} is a binary file, but a prototxt is needed here."
        )
    else:
        # Comments are often in a legacy code page.
        text = content.decode("utf-8-sig", errors="replace")
    return for_python_parser(text)


def read_text_message(path: AnyPath, kind: type[Message]) -> Message:
    """A field outside the schema is refused, unless it is known to change no result."""
    name, text = os.fsdecode(path), read_text(path)
    with suppress(DefinitionError):
        return parse_text(text, kind, name)
    text, unknown = without_unknown_fields(text, kind.DESCRIPTOR)
    for entry, _, complaint in unknown:
        if complaint:
            raise DefinitionError(f"{name}:{entry.line}: {complaint}")
    parsed = parse_text(text, kind, name)
    names = ", ".join(dict.fromkeys(field.entry.name for field in unknown))
    glog.info(f"Ignoring fields of a fork that change no result, in {name}: {names}")
    return parsed


def parse_text(text: str, kind: type[Message], name: str) -> Message:
    try:
        return text_format.Parse(text, kind())
    except text_format.ParseError as error:
        line, column = error.GetLine(), error.GetColumn()
        place = ":".join(str(part) for part in (name, line, column) if part is not None)
        cause = str(error).partition(" : ")[2] or str(error)
        raise DefinitionError(f"{place}: {cause}") from None


def read_binary_message(
    path: AnyPath, kind: type[Message], description: str, error: type[CaffeError]
) -> Message:
    try:
        return kind.FromString(read_bytes(path))
    except message.DecodeError:
        name = os.fsdecode(path)
        raise error(
            f"{name} is not {description} in binary protobuf form, or is cut short."
        ) from None
