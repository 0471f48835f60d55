"""Text files that list other files, as editors on any system save them."""

import os
import re
import sys
from typing import NamedTuple

from caffe_facade.errors import DataError
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.sniff import Kind, mismatch, read_text_as
from caffe_facade.util import glog

_BLANKS = " \t\xa0\ufeff"
# NumPy and MATLAB save 3 as 3.0e+00. Caffe would misread any other exponent.
_LABEL = re.compile(r"([+-]?\d+)(\.\d*)?(?:[eE][+-]?0+)?", re.ASCII)
# Where names may have spaces, an image's extension shows where the first of two ends.
_IMAGE_FIRST = re.compile(r"(.+?\.(?:bmp|gif|jp2|jpe?g|p[bgnp]m|png|tiff?|webp))(\s.+)?", re.I)


class Entry(NamedTuple):
    name: str
    label: int
    line: int


class Pair(NamedTuple):
    image: str
    label: str | int  # The name of its label map, or one label for all its pixels.
    line: int


def read_lines(path: AnyPath) -> list[tuple[int, str]]:
    """The lines that are not empty, trimmed, each with its number."""
    # Names in a legacy code page keep their bytes, and so still find their files.
    name, text = os.fsdecode(path), read_text_as(path, Kind.LIST, DataError)
    if "\0" in text:
        raise DataError(mismatch(name, Kind.BINARY, Kind.LIST))
    trimmed = enumerate((line.strip(_BLANKS) for line in text.split("\n")), 1)
    if not (lines := [(number, _as_path(line)) for number, line in trimmed if line]):
        raise DataError(mismatch(name, Kind.EMPTY, Kind.LIST))
    return lines


def read_image_list(path: AnyPath) -> list[Entry]:
    """Each line is a name, which may have spaces, and a label. A bare name gets the label 0."""
    entries, doubtful = [], []
    for number, line in read_lines(path):
        place = f"{os.fsdecode(path)}:{number}"
        name, *rest = line.rsplit(maxsplit=1) or [line]
        label = _LABEL.fullmatch(rest[0] if rest else "0")
        if not label or len(label[1]) > 20 or not -(2**31) <= int(label[1]) < 2**31:
            raise DataError(
                f"{place}: the line ends in {rest[0]!r}, but needs a file's name, a space and an "
                "integer label in plain digits."
            )
        if not rest or (label[2] or "").strip(".0"):
            doubtful.append(f"{place}: {line!r} gets the label {int(label[1])}")
        entries.append(Entry(name, int(label[1]), number))
    if doubtful:
        glog.warning(f"{doubtful[0]}. Lines without an integer label: {len(doubtful)}.")
    return entries


def read_pair_list(path: AnyPath) -> list[Pair]:
    """Each line names an image and its label map. Both names may have spaces."""
    pairs = []
    for number, line in read_lines(path):
        if len(names := _two_names(line)) != 2:
            raise DataError(
                f"{os.fsdecode(path)}:{number}: the line is {line!r}, but needs the name of an "
                "image, a space or a tab, and the name of its label map."
            )
        pairs.append(Pair(names[0], names[1], number))
    return pairs


def read_image_names(path: AnyPath, label: int) -> list[Pair]:
    """The image that starts each line, with that label in place of whatever follows."""
    return [Pair(_two_names(line)[0], label, number) for number, line in read_lines(path)]


def _two_names(line: str) -> list[str]:
    """Or the whole line, if it does not divide."""
    if len(fields := re.split(r"\s*\t\s*", line)) == 2:
        return fields
    if match := _IMAGE_FIRST.fullmatch(line):
        return [name.strip() for name in match.groups() if name]
    return words if len(words := line.split()) == 2 else [line]


def first_image(path: AnyPath, lists_windows: bool) -> str:
    """The first name in an image list or a window file, for a look at where its files are."""
    lines = [line for _, line in read_lines(path)[:2]]
    if lists_windows:
        return lines[-1]
    name, *rest = lines[0].rsplit(maxsplit=1) or lines[:1]
    return name if rest and _LABEL.fullmatch(rest[0]) else _two_names(lines[0])[0]


def read_file_list(path: AnyPath) -> list[str]:
    """A line is one name with spaces, unless it only makes sense as several."""
    names = []
    for _, line in read_lines(path):
        words = line.split()
        several = len(words) > 1 and not os.path.exists(line) and os.path.isfile(words[0])
        names += words if several else [line]
    return names


def _as_path(text: str) -> str:
    """The name that has the same bytes on disk, where the locale is not UTF-8."""
    content = text.encode(errors="surrogateescape")
    return content.decode(sys.getfilesystemencoding(), "surrogateescape")
