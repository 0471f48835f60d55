"""Messages in protobuf's text form."""

import copy
import os
import re

from google.protobuf import text_format

from caffe_facade import user_code
from caffe_facade.errors import DefinitionError
from caffe_facade.formats import own_options
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.messages import Message
from caffe_facade.formats.names import as_bytes
from caffe_facade.formats.outline import outline
from caffe_facade.formats.sniff import Kind, mismatch, read_text_as
from caffe_facade.formats.syntax import LISTS_OF_FORKS, Flaw, MalformedError, Parser, unquoted
from caffe_facade.formats.unknown_fields import unknown_fields
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.util import glog

_MAX_BYTES = 16 * 2**20
_LONGEST_LINE = 4_000_000
_MAX_BLOCKS = 200_000  # A layer takes kilobytes.
_LONGEST_CAUSE = 500


def read_text(path: AnyPath, needed: Kind = Kind.NET) -> str:
    """A prototxt that is within the limits. Bytes that are not UTF-8 are surrogate escapes."""
    name, text = os.fsdecode(path), read_text_as(path, needed, DefinitionError, _MAX_BYTES)
    if "\0" in text:
        raise DefinitionError(mismatch(name, Kind.BINARY, needed))
    _require_within_limits(name, text)
    return text


def read_text_message(path: AnyPath, kind: type[Message]) -> Message:
    needed = Kind.SOLVER if kind is SolverParameter else Kind.NET
    return parse_text(read_text(path, needed), kind, os.fsdecode(path))


def format_text(message: Message) -> bytes:
    """As Caffe prints it: every byte of a string that is beyond ASCII is an octal escape."""
    own_options.drop_parsed_copies(message := copy.deepcopy(message))
    content = as_bytes(text_format.MessageToString(message, as_utf8=True))
    content = re.sub(rb"[\x80-\xff]", lambda byte: b"\\%o" % ord(byte[0]), content)
    # What the parser moved to fields of ours goes back to the spelling that forks read.
    for (_, name), moved in LISTS_OF_FORKS.items():
        content = re.sub(rb"(?m)^( *)%s:" % moved.encode(), rb"\1%s:" % name.encode(), content)
    return re.sub(
        rb'(?m)^( *)own_options: (".*")$', lambda m: m[1] + unquoted(m[2].decode()), content
    )


def parse_text(text: str, kind: type[Message], name: str) -> Message:
    """A field outside the schema is refused, unless it is known to change no result.

    Of several errors, the first in the text is raised.
    """
    user_code.load_plugins()
    text, options = own_options.set_aside(text)
    parser, message = Parser(text), kind()
    try:
        parser.read_into(message)
    except MalformedError as error:
        raise _refusal(name, _explained(error.args[0], text, kind)) from None
    own_options.attach(message, options)
    if parser.legacy_line:
        glog.warning(
            f"{name}:{parser.legacy_line}: this string is not UTF-8, so a script sees other "
            "characters in it, and Caffe would not find weights that are saved under it. "
            "Write it in UTF-8."
        )
    if parser.asks_for_float16:
        glog.info(
            f"{name} asks for FLOAT16. It runs in the precision that is set: float32 by default, "
            'or on a GPU in bf16 with -precision bf16 or set_precision("bf16").'
        )
    if parser.ignored:
        names = ", ".join(parser.ignored)
        glog.info(f"Ignoring fields of a fork that change no result, in {name}: {names}")
    return message


def _explained(parsers: Flaw, text: str, kind: type[Message]) -> Flaw:
    """The first flaw, with its likely cause and remedy if the text's outline shows those."""
    root = outline(text)
    flaws = [root.flaw] if root.flaw else []
    if root.is_too_deep:
        return flaws[0]
    for entry, _, complaint in unknown_fields(root, kind.DESCRIPTOR):
        if complaint:
            flaws.append(Flaw(entry.line, entry.column, complaint))
            break
    # After a missing quote, the parser takes a word of the next string for an unknown field.
    if not flaws or "has no field named" not in parsers.cause:
        flaws.append(parsers)  # Last, as its words say least.
    return min(flaws, key=lambda flaw: (flaw.line, flaw.column))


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
