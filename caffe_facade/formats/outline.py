"""Where each field stands in a prototxt. It needs no schema, so it also reads what forks add."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from caffe_facade.formats.names import as_text
from caffe_facade.formats.syntax import (
    CLOSERS,
    GAP,
    QUOTES,
    STRING,
    WORD,
    Flaw,
    MalformedError,
    is_closed,
    unquoted,
)
from caffe_facade.proto.caffe_pb2 import LayerParameter, Phase

_TOKEN = re.compile(rf"{GAP}(?:({STRING}|{WORD}|\S)|\Z)")
_WORD = re.compile(r"[\w.+-]")
_DEEPEST = 50
# An outline only serves to word errors, so it is not worth a wait. A ResNet-1001 has half as many.
_MAX_TOKENS = 500_000


@dataclass(slots=True)
class Entry:
    """A field as it is written. The items of a list in brackets are entries with one span."""

    name: str
    line: int
    column: int
    span: slice
    value: str = ""
    is_quoted: bool = False
    children: list["Entry"] = field(default_factory=list)

    def find(self, *path: str) -> list["Entry"]:
        if not path:
            return [self]
        return [
            e for child in self.children if child.name == path[0] for e in child.find(*path[1:])
        ]

    def values(self, *path: str) -> list[str]:
        return [entry.value for entry in self.find(*path)]

    def layers(self) -> Iterator["Entry"]:
        """Those of a net, or of the nets that a solver holds."""
        for child in self.children:
            if child.name in ("layer", "layers"):
                yield child
            elif child.name.endswith("net_param"):
                yield from child.layers()

    @property
    def layer_name(self) -> str:
        return "".join(self.values("name") or self.values("layer", "name"))

    def entry_of(
        self, layer: LayerParameter | None, path: Sequence[str] = (), value: str | None = None
    ) -> "Entry | None":
        """A layer's field, or else the layer. With no layer, the file's field."""
        if layer is None:
            return next(iter(self.find(*path)), None)
        phases = [Phase.Name(rule.phase) for rule in layer.include if rule.HasField("phase")]

        def fields(entry: Entry) -> list[Entry]:
            return [found for found in entry.find(*path) if value in (None, found.value)]

        def likeness(entry: Entry) -> tuple[bool, ...]:
            return (
                bool(fields(entry)),
                entry.values("type") == [layer.type],
                entry.values("include", "phase") == phases,
                entry.values("top") == list(layer.top),
            )

        match_by_name = [entry for entry in self.layers() if entry.layer_name == layer.name]
        best = max(match_by_name, key=likeness, default=None)
        return (fields(best) or [best])[0] if best else None


@dataclass(slots=True)
class Outline(Entry):
    """The file as one entry. It ends at the first `flaw`, and has only the start of a huge file."""

    flaw: Flaw | None = None
    is_too_deep: bool = False


def outline(text: str) -> Outline:
    root = Outline("", 1, 1, slice(0, len(text)))
    try:
        _Reader(text, root).read_fields(root, "")
    except MalformedError as error:
        root.flaw = error.args[0]
    except _TooLongError:
        pass
    return root


class _TooLongError(Exception):
    """The text has more than `_MAX_TOKENS`."""


@dataclass(slots=True)
class _Token:
    text: str  # Empty at the end.
    line: int
    column: int
    start: int


def _scan(text: str) -> Iterator[_Token]:
    line, line_start, counted = 1, 0, 0
    for number, match in enumerate(_TOKEN.finditer(text)):
        if not match[1]:
            return
        if number == _MAX_TOKENS:
            raise _TooLongError
        start = match.start(1)
        if newlines := text.count("\n", counted, start):
            line, line_start = line + newlines, text.rfind("\n", counted, start) + 1
        counted = start
        yield _Token(match[1], line, start - line_start + 1, start)


_END = _Token("", 1, 1, 0)


class _Reader:
    def __init__(self, text: str, root: Outline) -> None:
        self._tokens, self._root = _scan(text), root
        self._last, self._next = _END, next(self._tokens, _END)
        self._open: list[Entry] = []

    def read_fields(self, parent: Entry, closer: str) -> None:
        while self._next.text != closer:
            name = self._take()
            if name.text in CLOSERS.values():
                raise self._malformed(f"this {name.text} closes nothing that is open.")
            if not name.text.isidentifier():
                raise self._malformed(f"a field's name is needed, not {name.text!r}.")
            first = len(parent.children)
            self._skip(":")
            if self._skip("["):
                while not self._skip("]"):
                    self._read_item(parent, name)
                    self._skip(",")
            else:
                self._read_item(parent, name)
            self._skip(",", ";")
            span = slice(name.start, self._last.start + len(self._last.text))
            for entry in parent.children[first:]:
                entry.span = span
        self._skip(closer)

    def _read_item(self, parent: Entry, name: _Token) -> None:
        entry = Entry(name.text, name.line, name.column, slice(name.start, name.start))
        token = self._take().text
        if token in CLOSERS:
            parent.children.append(entry)
            self._open.append(entry)
            if len(self._open) > _DEEPEST:
                self._root.is_too_deep = True
                raise self._malformed(
                    f"blocks are nested more than {_DEEPEST} deep, which is the limit. "
                    "Are closing braces missing?"
                )
            self.read_fields(entry, CLOSERS[token])
            self._open.pop()
            return
        if token.startswith(QUOTES):
            pieces = [self._unquoted(token)]
            while self._next.text.startswith(QUOTES):
                pieces.append(self._unquoted(self._take().text))
            entry.value, entry.is_quoted = "".join(pieces), True
        elif _WORD.match(token):
            entry.value = token
        else:
            hint = " Quotes must be straight." if token in "\u2018\u2019\u201c\u201d" else ""
            raise self._malformed(f"{name.text} needs a value, not {token!r}.{hint}")
        if self._open and self._next is _END:  # The value may be only the start of one.
            raise self._cut_short()
        parent.children.append(entry)

    def _unquoted(self, token: str) -> str:
        if is_closed(token):
            with suppress(ValueError):  # The parser reports a bad escape.
                return as_text(unquoted(token))
            return token[1:-1]
        if self._next is _END:
            raise self._cut_short()
        raise self._malformed("a string on this line has no closing quote.")

    def _take(self) -> _Token:
        if self._next is _END:
            raise self._cut_short()
        self._last, self._next = self._next, next(self._tokens, _END)
        return self._last

    def _skip(self, *tokens: str) -> bool:
        return self._next is not _END and self._next.text in tokens and bool(self._take())

    def _cut_short(self) -> MalformedError:
        if not self._open:
            return self._malformed("the file ends in the middle of a field, so it is cut short.")
        block = self._open[-1]
        return self._malformed(
            f"the file ends inside the `{block.name}` of line {block.line}. "
            "It is cut short, or a closing brace is missing."
        )

    def _malformed(self, cause: str) -> MalformedError:
        return MalformedError(Flaw(self._last.line, self._last.column, cause))
