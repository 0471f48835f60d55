"""Respells what protobuf's C++ text parser takes, and its Python parser does not."""

import re

# One with no closing quote runs to the end of its line. Nothing is scanned twice.
# Before Python 3.11.5, a possessive group goes wrong if it looks ahead or fails after a repeat.
STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)"""
_TOKEN = re.compile(
    rf"""
    \#.*
    | (?P<string> {STRING} )
    | - (?P<gap> (?:\s|\#.*)++ ) (?!\Z)
    | (?<![\w.+-]) (?:0[xX]0*|0+) (?P<digit>[0-7]) (?![\w.])
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})|\\.", re.IGNORECASE)


def for_python_parser(text: str) -> str:
    """Every token stays on its line, so that errors still point at the user's file."""
    return _TOKEN.sub(_respell, text)


def _respell(token: re.Match[str]) -> str:
    if token["string"]:
        return _ESCAPE.sub(_unescape, token["string"])
    if token["gap"]:  # A sign may stand apart from its number.
        return f"{token['gap']}-"
    if token["digit"]:  # A bool or an enum may be in octal or hexadecimal.
        return token["digit"].rjust(len(token[0]))
    return token[0]


def _unescape(escape: re.Match[str]) -> str:
    if escape[1]:  # A surrogate pair.
        return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be")
    return "?" if escape[0] == r"\?" else escape[0]
