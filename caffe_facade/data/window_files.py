"""R-CNN's window files: images, each with labelled rectangles and their overlap with an object."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.data.lists import read_lines
from caffe_facade.errors import DataError

# The path runs to the end of its line, or to the numbers that end that line.
_HEADER = re.compile(r"#\s*\d+\s+(\S.*?)\s+(\d+)\s+\d+\s+\d+\s+(\d{1,9})(?!\S)")
_WINDOW = re.compile(
    r"\s+([+-]?\d{1,9})\s+([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"
    + 4 * r"\s+([+-]?\d{1,9})"
    + r"(?!\S)"
)
_BLANKS = re.compile(r"\s*")


class WindowFile(NamedTuple):
    paths: list[str]
    channels: int
    windows: NDArray[np.int32]  # Rows of image, label, x1, y1, x2, y2. Corners are inclusive.
    overlaps: NDArray[np.float32]
    lines: list[int]  # Where each image's header starts.


def read_window_file(path: str) -> WindowFile:
    lines = read_lines(path)
    text, at = "\n".join(line for _, line in lines), 0

    def take(pattern: re.Pattern[str], needed: str) -> tuple[str, ...]:
        nonlocal at
        if not (found := pattern.match(text, at)):
            number, line = lines[text.count("\n", 0, at + 1)]
            raise DataError(f"{path}:{number}: {needed} is needed at or after {line!r}.")
        at = found.end()
        return found.groups()

    paths: list[str] = []
    windows, overlaps, starts, counted, index = [], [], [], 0, 0
    while at < len(text):
        index, counted = index + text.count("\n", counted, at), at
        starts.append(lines[index][0])
        name, channels, count = take(_HEADER, "`# INDEX PATH CHANNELS HEIGHT WIDTH WINDOWS`")
        rows = [take(_WINDOW, "`LABEL OVERLAP X1 Y1 X2 Y2`") for _ in range(int(count))]
        table = [(len(paths), int(label), *map(int, corners)) for label, _, *corners in rows]
        windows.append(np.array(table, np.int32).reshape(-1, 6))
        overlaps.append(np.array([float(row[1]) for row in rows], np.float32))
        paths.append(name)
        take(_BLANKS, "")
    return WindowFile(
        paths, int(channels), np.concatenate(windows), np.concatenate(overlaps), starts
    )
