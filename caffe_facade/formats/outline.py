"""Where each field stands in a prototxt. It needs no schema, so it also reads what forks add."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from caffe_facade.proto.caffe_pb2 import LayerParameter, Phase

_TOKEN = re.compile(r"""\#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\n|\S""")
_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ('"', "'")
_DEEPEST = 50


@dataclass
class Entry:
    """A field as it is written. The items of a list in brackets are entries with one span."""

    name: str
    line: int
    span: slice
    value: str = ""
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

    def line_of(self, layer: LayerParameter | None, path: Sequence[str] = ()) -> int | None:
        """The line of a layer's field, or else of the layer. With no layer, of the file's field."""
        if layer is None:
            return next((entry.line for entry in self.find(*path)), None)
        phases = [Phase.Name(rule.phase) for rule in layer.include if rule.HasField("phase")]

        def likeness(entry: Entry) -> tuple[bool, ...]:
            return (
                bool(entry.find(*path)),
                entry.values("type") == [layer.type],
                entry.values("include", "phase") == phases,
                entry.values("top") == list(layer.top),
            )

        namesakes = [entry for entry in self.layers() if entry.layer_name == layer.name]
        best = max(namesakes, key=likeness, default=None)
        return (best.find(*path) or [best])[0].line if best else None


def outline(text: str) -> Entry:
    """The whole file as one entry, which is empty if the text is malformed."""
    try:
        children = _Reader(text).entries("", 0)
    except _MalformedError:
        children = []
    return Entry("", 1, slice(0, len(text)), children=children)


class _MalformedError(Exception):
    """Protobuf's own parser says what is wrong."""


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens = self._scan(text)
        self._next, self._line, self._start, self._end = "", 1, 0, 0
        self._take()

    @staticmethod
    def _scan(text: str) -> Iterator[tuple[str, int, int]]:
        line = 1
        for match in _TOKEN.finditer(text):
            if match[0] == "\n":
                line += 1
            elif not match[0].startswith("#"):
                yield match[0], line, match.start()

    def _take(self) -> str:
        token, self._end = self._next, self._start + len(self._next)
        self._next, self._line, self._start = next(self._tokens, ("", 0, 0))
        return token

    def _skip(self, *tokens: str) -> bool:
        return self._next in tokens and bool(self._take())

    def entries(self, closer: str, depth: int) -> list[Entry]:
        entries = []
        while self._next != closer:
            line, start, name = self._line, self._start, self._take()
            if not name.isidentifier() or depth > _DEEPEST:
                raise _MalformedError
            self._skip(":")
            items = []
            if self._skip("["):
                while not self._skip("]"):
                    items.append(self._item(depth))
                    self._skip(",")
            else:
                items.append(self._item(depth))
            self._skip(",", ";")
            entries += [Entry(name, line, slice(start, self._end), *item) for item in items]
        self._take()
        return entries

    def _item(self, depth: int) -> tuple[str, list[Entry]]:
        token = self._take()
        if token in _CLOSERS:
            return "", self.entries(_CLOSERS[token], depth + 1)
        if token.startswith(_QUOTES) and len(token) > 1:
            value = token[1:-1]
            while self._next.startswith(_QUOTES):
                value += self._take()[1:-1]
            return value, []
        if not re.match(r"[\w.+-]", token):
            raise _MalformedError
        return token, []
