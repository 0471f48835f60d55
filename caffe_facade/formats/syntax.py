"""Parses protobuf's text form into a message.

Protobuf's Python parser would take up to a minute for the largest prototxt. It also refuses some of
what Caffe's C++ parser takes, such as a string that is not UTF-8. This takes what either takes.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from google.protobuf import text_format

from caffe_facade.formats.forks import is_harmless
from caffe_facade.formats.names import as_text

# Every repeat is possessive, so that nothing is scanned twice. Before Python 3.11.5, a possessive
# group goes wrong if it looks ahead or fails after a repeat.
GAP = r"\s*+(?:\#.*+\s*+)*+"
# One with no closing quote runs to the end of its line.
STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)"""
WORD = rf"(?:-{GAP}[\w.+-]*+|[\w.+-]++)"  # A sign may stand apart from its number.
CLOSERS = {"{": "}", "<": ">"}
QUOTES = ('"', "'")

_VALUE = rf"(?:{WORD}|(?:{STRING}{GAP})++)"  # Strings in a row are one value.
_FIELD = re.compile(rf"(\w++){GAP}(:?){GAP}(?:({_VALUE}){GAP}[,;]?{GAP})?")
_ITEM = re.compile(rf"({_VALUE}){GAP}(,?){GAP}")
# The items of a list of numbers are split in bulk.
_PLAIN_ITEMS = re.compile(r"[\w.+,\s-]*,")
_GAP = re.compile(GAP)
_PLAIN_STRING = re.compile(r'"([ !#-\[\]-~]*+)"\s*+')
_PIECE = re.compile(rf"({STRING}){GAP}")
_ESCAPE = re.compile(
    rb"""(\\(?: [0-7]{1,3} | x\h{1,2} | u[dD][89abAB]\h{2}\\u[dD][c-fC-F]\h{2} | u\h{4} | U\h{8}
        | . ))""".replace(rb"\h", b"[0-9a-fA-F]"),
    re.VERBOSE,
)
_LETTER_ESCAPES = dict(zip(b"abfnrtv?\\'\"", b"\a\b\f\n\r\t\v?\\'\"", strict=True))
_SMALL_NUMBER = re.compile(r"(?:0[xX])?0*([0-7])")
_REMEMBERED_VALUES = 2**14
# Forks made lists of these fields, which scripts set as single values. So a list goes elsewhere.
LISTS_OF_FORKS = {
    ("PoolingParameter", "kernel_size"): "kernel_sizes",
    ("PoolingParameter", "stride"): "strides",
    ("PoolingParameter", "pad"): "pads",
    ("SolverParameter", "device_id"): "device_ids",
}


class Flaw(NamedTuple):
    """Something wrong at a place in a text. Lines and columns count from 1."""

    line: int
    column: int
    cause: str


class MalformedError(Exception):
    """Its argument is the `Flaw`."""


class _Field(NamedTuple):
    is_repeated: bool
    convert: Callable[[str], Any] | None  # From a value's text. A block has none.


class Parser:
    """Reads one text. It stops at the first flaw, and does not look for the likely cause."""

    def __init__(self, text: str) -> None:
        self.ignored: dict[str, None] = {}  # The names of forks' fields that change no result.
        self.asks_for_float16 = False  # As NVCaffe's fields do.
        self.legacy_line = 0  # That of the first string that is not UTF-8.
        self._text, self._position = text, 0
        self._fields_of = cache(self._list_fields)

    def read_into(self, message: Any) -> None:
        self._skip("")
        self._read_fields(message)
        if self._position < len(self._text):
            raise self._needs("a field's name")

    def _read_fields(self, message: Any) -> None:
        text, fields, seen = self._text, self._fields_of(message.DESCRIPTOR), set()
        while found := _FIELD.match(text, self._position):
            name, colon, token = found.groups()
            if name not in fields:
                self._ignore(message.DESCRIPTOR.name, found)
                continue
            if (name in seen or not token) and self._read_list_of_fork(message, found):
                seen.add(name)
                continue
            is_repeated, convert = fields[name]
            if not is_repeated:
                if name in seen:
                    raise self._flaw(f"{name} may be given only once.")
                seen.add(name)
            if not (token and colon and convert):
                self._read_compound(message, fields[name], found)
                continue
            try:
                if is_repeated:
                    getattr(message, name).append(convert(token))
                else:
                    setattr(message, name, convert(token))
            except ValueError as error:
                self._position = found.start(3)
                raise self._flaw(str(error)) from None
            self._position = found.end()

    def _read_list_of_fork(self, message: Any, found: re.Match[str]) -> bool:
        """Returns whether the field is one of those, and has been read."""
        name, colon, token = found.groups()
        list_name = LISTS_OF_FORKS.get((message.DESCRIPTOR.name, name))
        if not (list_name and colon and (token or self._text.startswith("[", found.end()))):
            return False
        values = getattr(message, list_name)
        if message.HasField(name):
            values.append(getattr(message, name))
            message.ClearField(name)
        convert: Any = self._fields_of(message.DESCRIPTOR)[name].convert
        self._position = found.end()
        if token:
            try:
                values.append(convert(token))
            except ValueError as error:
                raise self._flaw(str(error), found.start(3)) from None
        else:
            self._skip("[")
            values.extend(self._read_items(convert))
            self._skip_separator()
        if len(values) == 1:
            setattr(message, name, values.pop())
        return True

    def _read_compound(self, message: Any, field: _Field, found: re.Match[str]) -> None:
        """A block, or a list in brackets."""
        name, colon, token = found.groups()
        self._position = found.start(3) if token else found.end()
        if field.convert and not colon:
            raise self._needs(f"a colon after {name}")
        target = getattr(message, name)
        if not (field.is_repeated and self._skip("[")):
            if field.convert:
                raise self._needs(f"a value for {name}")
            self._read_block(target.add() if field.is_repeated else target)
        elif field.convert:
            target.extend(self._read_items(field.convert))
        elif not self._skip("]"):
            self._read_block(target.add())
            while self._skip(","):
                self._read_block(target.add())
            self._require("]")
        self._skip_separator()

    def _read_block(self, message: Any) -> None:
        opener = self._text[self._position : self._position + 1]
        if opener not in CLOSERS:
            raise self._needs("{")
        self._skip(opener)
        message.SetInParent()
        self._read_fields(message)
        self._require(CLOSERS[opener])

    def _read_items(self, convert: Callable[[str], Any]) -> list[Any]:
        """The values of a list whose bracket is open."""
        values: list[Any] = []
        if self._skip("]"):
            return values
        if plain := _PLAIN_ITEMS.match(self._text, self._position):
            items = plain[0].split(",")[:-1]
            with suppress(ValueError):  # The loop below goes on from there.
                for piece in items:
                    values.append(convert(piece.strip()))
            self._skip(",".join([*items[: len(values)], ""]))
        while item := _ITEM.match(self._text, self._position):
            try:
                values.append(convert(item[1]))
            except ValueError as error:
                raise self._flaw(str(error)) from None
            self._position = item.end()
            if not item[2]:
                self._require("]")
                return values
        raise self._needs("a value")

    def _ignore(self, message: str, found: re.Match[str]) -> None:
        name, _, token = found.groups()
        unknown = partial(self._flaw, f"{message} has no field named {name!r}.", found.start())
        self._position = found.end()
        if token:
            values = [token]
        elif self._skip("["):
            values = self._read_items(str)
            self._skip_separator()
        else:
            raise unknown()
        if not all(_is_harmless(message, name, value) for value in values):
            raise unknown()
        self.ignored[name] = None
        self.asks_for_float16 |= "FLOAT16" in values

    def _list_fields(self, descriptor: Any) -> dict[str, _Field]:
        return {f.name: _Field(is_repeated(f), self._converter(f)) for f in descriptor.fields}

    def _converter(self, field: Any) -> Callable[[str], Any] | None:
        if field.message_type:
            return None
        if field.cpp_type == field.CPPTYPE_STRING:
            convert = self._string if field.type == field.TYPE_STRING else unquoted
        else:
            convert = partial(_scalar, _scalar_parser(field))
        # The files with the most values have short ones, and so few that differ.
        return lru_cache(_REMEMBERED_VALUES)(convert)

    def _string(self, token: str) -> Any:
        if plain := _PLAIN_STRING.fullmatch(token):
            return plain[1]
        content = unquoted(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            self.legacy_line = self.legacy_line or self._text.count("\n", 0, self._position) + 1
            return as_text(content)

    def _skip(self, token: str) -> bool:
        """Step over `token` if it comes next, and over the blanks and comments after it."""
        is_next = self._text.startswith(token, self._position)
        if is_next and (gap := _GAP.match(self._text, self._position + len(token))):
            self._position = gap.end()
        return is_next

    def _skip_separator(self) -> None:
        if not self._skip(","):
            self._skip(";")

    def _require(self, token: str) -> None:
        if not self._skip(token):
            raise self._needs(token)

    def _needs(self, what: str) -> MalformedError:
        if found := self._text[self._position : self._position + 1]:
            return self._flaw(f"{what} is needed, not {found!r}.")
        return self._flaw(f"{what} is needed, but the file ends, so it is cut short.")

    def _flaw(self, cause: str, position: int | None = None) -> MalformedError:
        before = self._text[: self._position if position is None else position]
        return MalformedError(Flaw(before.count("\n") + 1, len(before) - before.rfind("\n"), cause))


def is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first, and 4 and 5 only the second.
    return bool(
        field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
    )


@lru_cache(_REMEMBERED_VALUES)
def _is_harmless(message: str, name: str, token: str) -> bool:
    try:
        value = as_text(unquoted(token)) if token.startswith(QUOTES) else token
    except ValueError:
        return False
    return is_harmless(message, name, value)


def _scalar_parser(field: Any) -> Callable[[str], Any]:
    if field.enum_type:
        return partial(text_format.ParseEnum, field)
    if field.cpp_type == field.CPPTYPE_BOOL:
        return text_format.ParseBool
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        return text_format.ParseFloat
    is_signed = field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_INT64)
    is_long = field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64)
    return lambda token: text_format.ParseInteger(token, is_signed, is_long)


def _scalar(parse: Callable[[str], Any], token: str) -> Any:
    try:
        return parse(token)
    except ValueError:
        if small := _SMALL_NUMBER.fullmatch(token):  # A bool or an enum may be in octal or hex.
            return parse(small[1])
        if token.startswith("-") and (gap := _GAP.match(token, 1)):
            return parse(f"-{token[gap.end() :]}")
        raise


def is_closed(string: str) -> bool:
    """Whether a match of `STRING` has its closing quote."""
    content = string[1:-1]
    is_escaped = (len(content) - len(content.rstrip("\\"))) % 2
    return len(string) > 1 and string[-1] == string[0] and not is_escaped


def unquoted(token: str) -> bytes:
    """The bytes of one string, or of several in a row."""
    if not token.startswith(QUOTES):
        raise ValueError(f"a string is needed, not {token!r}. Put it in double quotes.")
    return b"".join(map(_unquoted_piece, _PIECE.findall(token)))


@lru_cache(256)
def _unquoted_piece(string: str) -> bytes:
    if not is_closed(string):
        raise ValueError("a string on this line has no closing quote.")
    parts = _ESCAPE.split(string[1:-1].encode(errors="surrogateescape"))
    parts[1::2] = map(_unescaped, parts[1::2])
    return b"".join(parts)


@lru_cache(_REMEMBERED_VALUES)
def _unescaped(escape: bytes) -> bytes:
    kind, digits = escape[1:2], escape[2:].decode("ascii")
    if kind in b"01234567":
        return bytes([int(escape[1:], 8) % 256])
    if kind not in b"xuU":
        # An unknown escape stays, as in a Windows path, or in Shift JIS, where a character can end
        # in a backslash's byte.
        return bytes([_LETTER_ESCAPES[kind[0]]]) if kind[0] in _LETTER_ESCAPES else escape
    if "\\u" in digits:  # A surrogate pair.
        return bytes.fromhex(digits.replace("\\u", "")).decode("utf-16-be").encode()
    if not digits or (number := int(digits, 16)) > 0x10FFFF:
        raise ValueError(
            "a backslash in this string starts no valid escape. In a path, write / instead."
        )
    return bytes([number]) if kind == b"x" else chr(number).encode(errors="surrogatepass")
