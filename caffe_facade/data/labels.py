"""What an image's label is: one number in BVLC Caffe, and several in some forks."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from caffe_facade.data.datums import last_label, parse_datum
from caffe_facade.data.lists import Entry, read_image_list, read_lines
from caffe_facade.errors import DataError
from caffe_facade.formats.files import AnyPath
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util import glog

Label = int | HostArray  # An array is (values, 1, 1).
_INTEGER = re.compile(r"[+-]?\d{1,9}", re.ASCII)


def label_vector(values: Sequence[float]) -> HostArray:
    return np.array(values, np.float32).reshape(-1, 1, 1)


class DatumLabels:
    """Finds the labels in a database's records, which come from `datums.parse_datum`.

    With no `fork`, it warns of a record that a fork would read differently.
    """

    def __init__(self, fork: str = "bvlc", source: str = "") -> None:
        self._fork, self._source, self._warns = fork, source, not fork
        self.are_single = fork not in ("caffe_ocr", "posenet")
        self._length: int | None = None  # Of the first record's label, which all must match.

    def of(self, datum: Any) -> Label:
        if self.are_single:
            self._warn_if_doubtful(datum)
            return last_label(datum)
        values = datum.label if self._fork == "caffe_ocr" else _floats_beside_image(datum)
        if self._length is None:
            self._length = len(values)
        if len(values) != self._length:
            raise DataError(
                f"its label has {len(values)} values, but the first record's has {self._length}. "
                "Pad them to one length."
            )
        return label_vector(values) if values else last_label(datum)

    def check_alike(self, serialized: Sequence[bytes]) -> None:
        """For records with images of one size, in which any further field adds to the length.

        So one of each length stands for the rest, and small records are not all parsed twice.
        """
        if self._warns:
            for record in dict(zip(map(len, serialized), serialized, strict=True)).values():
                self._warn_if_doubtful(parse_datum(record))

    def _warn_if_doubtful(self, datum: Any) -> None:
        if not self._warns:
            return
        if len(datum.label) > 1:
            fork, found = "caffe_ocr", f"{len(datum.label)} labels, of which only the last is used"
        elif floats := _floats_beside_image(datum):
            fork, found = "posenet", f"{len(floats)} float_data beside its image, which are unused"
        else:
            return
        self._warns = False
        glog.warning(
            f"A record of {self._source} has {found}. To make them all its label, give "
            f'-fork {fork} or fork="{fork}".'
        )


def _floats_beside_image(datum: Any) -> Sequence[float]:
    return floats if (floats := datum.float_data) and datum.data else ()


class _EntryWithLabels(NamedTuple):
    name: str
    label: HostArray
    line: int


ListedImage = Entry | _EntryWithLabels


def read_labelled_images(path: AnyPath, several_labels: bool) -> Sequence[ListedImage]:
    """With `several_labels`, each line is a name and as many integers as end the first line."""
    if not several_labels:
        return read_image_list(path)
    entries: list[_EntryWithLabels] = []
    for number, line in read_lines(path):
        count = len(list(takewhile(_INTEGER.fullmatch, line.split()[:0:-1])))
        needed = len(entries[0].label) if entries else max(count, 1)
        if count != needed:
            raise DataError(
                f"{os.fsdecode(path)}:{number}: the line ends in {count} integer labels, but needs "
                f"{needed}. All lines must have as many as the first."
            )
        name, *labels = line.rsplit(maxsplit=count)
        entries.append(_EntryWithLabels(name, label_vector(list(map(int, labels))), number))
    return entries
