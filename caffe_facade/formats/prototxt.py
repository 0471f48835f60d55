"""Messages in protobuf's text form."""

import os
from contextlib import suppress

from google.protobuf import text_format

from caffe_facade import glog
from caffe_facade.errors import DefinitionError
from caffe_facade.formats.files import AnyPath, read_bytes
from caffe_facade.formats.messages import Message
from caffe_facade.formats.syntax import for_python_parser
from caffe_facade.formats.unknown_fields import without_unknown_fields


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
