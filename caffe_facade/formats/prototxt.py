"""Messages in protobuf's text form."""

import os
import re

from google.protobuf import text_format

from caffe_facade.errors import DefinitionError
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.messages import Message
from caffe_facade.formats.outline import Flaw, outline
from caffe_facade.formats.sniff import Kind, mismatch, read_text_as, with_replacements
from caffe_facade.formats.syntax import STRING, for_python_parser
from caffe_facade.formats.unknown_fields import blanked, unknown_fields
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.util import glog

_MAX_BYTES = 16 * 2**20
# The parser can take 150 bytes for each character of a line, and a layer takes kilobytes.
_LONGEST_LINE = 4_000_000
_MAX_BLOCKS = 200_000
_LONGEST_CAUSE = 500
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def read_text(path: AnyPath, needed: Kind = Kind.NET) -> str:
    """A prototxt, as protobuf's Python parser needs it."""
    name, text = os.fsdecode(path), read_text_as(path, needed, DefinitionError, _MAX_BYTES)
    if "\0" in text:
        raise DefinitionError(mismatch(name, Kind.BINARY, needed))
    _require_within_limits(name, text)
    if _NOT_UTF8.search(text):  # Comments are often in a legacy code page.
        _check_legacy_strings(name, text)
        text = with_replacements(text)
    return for_python_parser(text)


def read_text_message(path: AnyPath, kind: type[Message]) -> Message:
    needed = Kind.SOLVER if kind is SolverParameter else Kind.NET
    return parse_text(read_text(path, needed), kind, os.fsdecode(path))


def parse_text(text: str, kind: type[Message], name: str) -> Message:
    """A field outside the schema is refused, unless it is known to change no result.

    Of several errors, the first in the text is raised.
    """
    parsed = _parse(text, kind)
    if not isinstance(parsed, Flaw):
        return parsed
    root, harmless = outline(text), []
    flaws = [root.flaw] if root.flaw else []
    if root.is_too_deep:
        raise _refusal(name, flaws[0])
    for unknown in unknown_fields(root, kind.DESCRIPTOR):
        if unknown.complaint:
            flaws.append(Flaw(unknown.entry.line, unknown.entry.column, unknown.complaint))
            break
        harmless.append(unknown)
    if harmless:
        parsed = _parse(blanked(text, harmless), kind)
    if isinstance(parsed, Flaw):
        # After a missing quote, the parser takes a word of the next string for an unknown field.
        if not flaws or "has no field named" not in parsed.cause:
            flaws.append(parsed)  # Last, as its words say least.
        raise _refusal(name, min(flaws, key=lambda flaw: (flaw.line, flaw.column)))
    names = ", ".join(dict.fromkeys(field.entry.name for field in harmless))
    glog.info(f"Ignoring fields of a fork that change no result, in {name}: {names}")
    return parsed


def _parse(text: str, kind: type[Message]) -> Message | Flaw:
    try:
        return text_format.Parse(text, kind())
    except text_format.ParseError as error:
        line, column = error.GetLine() or 1, error.GetColumn() or 1
        source = "".join(text.split("\n", line)[line - 1 : line])
        cause = (str(error).partition(" : ")[2] or str(error)).removeprefix(f"'{source}': ")
        if cause.startswith("Expected string"):
            cause += ". Put it in double quotes."
        elif "escape' codec" in cause:
            cause = "a backslash in this string starts no valid escape. In a path, write / instead."
        return Flaw(line, column, cause)


def _refusal(name: str, flaw: Flaw) -> DefinitionError:
    cause = flaw.cause
    if len(cause) > _LONGEST_CAUSE:  # It quotes a token, which can be as long as the file.
        cause = f"{cause[: _LONGEST_CAUSE // 2]}...{cause[-_LONGEST_CAUSE // 2 :]}"
    return DefinitionError(f"{name}:{flaw.line}:{flaw.column}: {cause}")


def _require_within_limits(name: str, text: str) -> None:
    if text.count("{") + text.count("<") > _MAX_BLOCKS:
        raise DefinitionError(
            f"{name} opens more than {_MAX_BLOCKS:,} blocks, nested or not, which is the limit."
        )
    if long := re.search(rf"^.{{{_LONGEST_LINE + 1}}}", text, re.MULTILINE):
        line = text.count("\n", 0, long.start()) + 1
        raise DefinitionError(
            f"{name}:{line}: this line has more than {_LONGEST_LINE:,} characters, the limit."
        )


def _check_legacy_strings(name: str, text: str) -> None:
    """Two names that come out alike would join their blobs, and so change the net."""
    first: dict[str, re.Match[str]] = {}

    def line_of(token: re.Match[str]) -> int:
        return text.count("\n", 0, token.start()) + 1

    for token in re.finditer(rf"#.*|({STRING})", text):
        if not (token[1] and _NOT_UTF8.search(token[1])):
            continue
        read = with_replacements(token[1])
        if not first:
            glog.warning(
                f"{name}:{line_of(token)}: this string is not UTF-8, so it is read as {read}. "
                "Save the file as UTF-8."
            )
        if (earlier := first.setdefault(read[1:-1], token))[1][1:-1] != token[1][1:-1]:
            raise DefinitionError(
                f"{name}:{line_of(token)}: this string is not UTF-8, and cannot be told from "
                f"another in line {line_of(earlier)}. Save the file as UTF-8."
            )
