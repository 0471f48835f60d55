"""Finds the valid name that a misspelt one was probably meant to be."""

import difflib
from collections.abc import Iterable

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
