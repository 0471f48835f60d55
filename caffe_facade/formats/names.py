"""Names from a user's file: held and shown as text, and matched to the one that was meant."""

import difflib
from collections.abc import Iterable

# Caffe's strings are bytes, but protobuf's Python classes hold only Unicode. So a byte that is not
# UTF-8 is held as a private-use character. That can be stored, and keeps different names apart.
_TO_PRIVATE = {0xDC00 + byte: 0xEF00 + byte for byte in range(128, 256)}
_FROM_PRIVATE = {private: surrogate for surrogate, private in _TO_PRIVATE.items()}


def as_text(content: bytes) -> str:
    return content.decode(errors="surrogateescape").translate(_TO_PRIVATE)


def as_bytes(text: str) -> bytes:
    return text.translate(_FROM_PRIVATE).encode(errors="surrogateescape")


def has_legacy_bytes(text: str) -> bool:
    return not text.isascii() and text.translate(_FROM_PRIVATE) != text


def saved_spellings(name: str) -> list[str]:
    """A layer's names in weights files, of which older ones have U+FFFD for bytes not in UTF-8."""
    return [name, as_bytes(name).decode(errors="replace")] if has_legacy_bytes(name) else [name]


def printable(name: str) -> str:
    """With Python's escapes for the characters that would act, such as a newline or an ESC."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


_LONGEST_COMPARED = 100
_SHORTEST_ABBREVIATION = 3


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence and a space, or nothing. Case is ignored."""
    given = name[:_LONGEST_COMPARED].lower()
    names = {valid.lower(): valid for valid in known if valid != name}
    close = difflib.get_close_matches(given, names, 1, cutoff=0.8)
    if not close and len(given) >= _SHORTEST_ABBREVIATION:  # "Conv" is more like "Concat".
        close = sorted((valid for valid in names if valid.startswith(given)), key=len)
    close = close or difflib.get_close_matches(given, names, 1, cutoff=0.65)
    return f"Did you mean {names[close[0]]!r}? " if close else ""
