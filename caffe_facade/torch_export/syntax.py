"""Writes pieces of Python: literals, calls and lines of a readable length."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from caffe_facade.formats.names import printable

WIDTH = 100
INDENT = "    "
# A string stands for code. Text goes through `quoted` first.
Argument: TypeAlias = "str | float | Sequence[Argument]"
_PUNCTUATION = re.compile(r'"(?:\\.|[^"\\])*"|[][(){}]|, ')


def escaped(text: str) -> str:
    """What stands for the text between double quotes, on one line."""
    return printable(text.replace("\\", "\\\\").replace('"', '\\"'))


def quoted(text: str) -> str:
    return f'"{escaped(text)}"'


def as_written(value: float) -> float:
    """A float32 option as its prototxt had it: 0.1, and not 0.10000000149."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def code(value: Argument) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(code, value))}]"
    if isinstance(value, Sequence):
        return f"({', '.join(map(code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        short = as_written(value)
        text = repr(short).replace("e+", "e")
        return text if math.isfinite(short) else re.sub("inf|nan", r"torch.\g<0>", text)
    return str(value)


def call(function: str, *arguments: Argument, **options: "Argument | None") -> str:
    """Options that are None are left out."""
    named = (f"{name}={code(value)}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*map(code, arguments), *named])})"


def unless(value: Argument, default: Argument) -> "Argument | None":
    """For an option of `call` that goes without saying at its default."""
    return None if (as_written(value) if isinstance(value, float) else value) == default else value


def once(sizes: Sequence[int]) -> int | tuple[int, ...]:
    """One number if it is the same for all axes, as PyTorch's modules take it."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def times(x: str, factor: float) -> str:
    return x if factor == 1 else f"-{x}" if factor == -1 else f"{code(factor)} * {x}"


def total(*terms: str) -> str:
    later = (f" - {term[1:]}" if term.startswith("-") else f" + {term}" for term in terms[1:])
    return terms[0] + "".join(later)


def with_new_axes(x: str, count: int) -> str:
    """Of size 1, after its own."""
    return f"{x}[...{', None' * count}]" if count > 0 else x


def wrapped(line: str, depth: int) -> Iterator[str]:
    """A line with no comment, indented, and broken inside its longest brackets if it is long."""
    margin = INDENT * depth
    if len(margin + line) <= WIDTH:
        yield margin + line
    elif pairs := _outer_brackets(line):
        start, *commas, stop = max(pairs, key=lambda places: places[-1] - places[0])
        inside = line[start + 1 : stop]
        is_call = line[start] == "(" and line[:start][-1:] not in ("", " ", "=")
        yield margin + line[: start + 1]
        if not commas or (is_call and len(margin + INDENT + inside) <= WIDTH):
            yield from wrapped(inside, depth + 1)
        else:
            for before, after in zip([start, *commas], [*commas, stop], strict=True):
                yield from wrapped(f"{line[before + 1 : after].lstrip()},", depth + 1)
        yield margin + line[stop:]
    elif assignment := re.fullmatch(r'([^"]+) = (.+)', line):
        yield from (f"{margin}{assignment[1]} = (", margin + INDENT + assignment[2], f"{margin})")
    else:
        yield margin + line


def _outer_brackets(line: str) -> list[list[int]]:
    """For each pair that holds anything, where it opens, has its own commas, and closes."""
    pairs: list[list[int]] = []
    level = 0
    for match in _PUNCTUATION.finditer(line):
        if match[0] in "([{":
            level += 1
            if level == 1:
                pairs.append([match.start()])
        elif not match[0].startswith('"'):
            if level == 1:
                pairs[-1].append(match.start())
            level -= match[0] != ", "
    return [places for places in pairs if places[-1] > places[0] + 1]
