"""Names from a user's file: shown as text, and matched to the valid one that was probably meant."""

import difflib
from collections.abc import Iterable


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
