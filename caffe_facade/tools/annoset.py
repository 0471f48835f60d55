"""Converts a list of image files and their annotations to a database of AnnotatedDatum records."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffe_facade.data import images
from caffe_facade.data.lists import Entry, read_image_list, read_lines
from caffe_facade.data.ssd.annotations import Annotations, read_annotations, read_label_map
from caffe_facade.errors import DataError, UsageError, located
from caffe_facade.formats.files import read_bytes
from caffe_facade.proto.caffe_pb2 import AnnotatedDatum, AnnotationGroup, Datum, NormalizedBBox
from caffe_facade.tools.imageset import Conversion, store_images
from caffe_facade.util import glog


@dataclass(frozen=True)
class AnnotatedConversion(Conversion):
    anno_type: str
    label_type: str
    label_map_file: str
    check_label: bool
    min_dim: int
    max_dim: int

    @property
    def limits_sides(self) -> bool:
        return max(self.min_dim, self.max_dim) > 0

    def resized(self, pixels: images.Pixels) -> images.Pixels:
        if not self.limits_sides:
            return super().resized(pixels)
        _, height, width = pixels.shape
        factor = max(1, self.min_dim / min(height, width))
        if 0 < self.max_dim < int(factor * max(height, width)):
            factor = self.max_dim / max(height, width)
        return images.resize(pixels, max(1, round(height * factor)), max(1, round(width * factor)))


class _Pair(NamedTuple):
    name: str  # Of the image.
    annotations: str


def convert_annoset(
    root: str, list_file: Path, database: Path, options: AnnotatedConversion
) -> None:
    if options.limits_sides and options.size:
        glog.warning("min_dim and max_dim take the place of resize_height and resize_width.")
    convert = _convert_boxes if options.anno_type == "detection" else _convert_labels
    convert(root, list_file, database, options)


def _convert_labels(
    root: str, list_file: Path, database: Path, options: AnnotatedConversion
) -> None:
    def read_list(path: Path) -> list[Entry]:
        try:
            return read_image_list(path)
        except DataError as error:
            raise DataError(f"{error} For a list of boxes, add -anno_type=detection.") from None

    def record(entry: Entry, _: images.Pixels, stored: images.Pixels) -> bytes:
        datum = _datum(root + entry.name, stored, entry.label, options)
        return AnnotatedDatum(datum=datum).SerializeToString()

    store_images(root, list_file, database, options, read_list, record)


def _convert_boxes(
    root: str, list_file: Path, database: Path, options: AnnotatedConversion
) -> None:
    """An image with no annotation file has no boxes, which is how the fork stores test sets."""
    labels, missing = _labels(options), []

    def record(pair: _Pair, original: images.Pixels, stored: images.Pixels) -> bytes:
        path, groups = root + pair.annotations, []
        if os.path.lexists(path):
            groups = _groups(path, read_annotations(path, options.label_type, labels), original)
        else:
            missing.append(path)
        datum = _datum(root + pair.name, stored, -1, options)
        message = AnnotatedDatum(datum=datum, type=AnnotatedDatum.BBOX, annotation_group=groups)
        return message.SerializeToString()

    store_images(root, list_file, database, options, partial(_read_pairs, root), record)
    if missing:
        glog.warning(
            f"{missing[0]} does not exist. Images stored with no boxes, for want of their "
            f"annotation files: {len(missing)}."
        )


def _labels(options: AnnotatedConversion) -> Mapping[str, int]:
    if options.label_map_file:
        return read_label_map(options.label_map_file, options.check_label)
    if options.label_type != "txt":
        raise UsageError(
            f"{options.label_type.upper()} annotations name their classes, so -label_map_file "
            'must give a file with an entry such as `item { name: "dog" label: 1 }` for each.'
        )
    return {}


def _read_pairs(root: str, list_file: Path) -> list[_Pair]:
    """Where names have spaces, a line is split after the first part that is an image's name."""
    pairs = []
    for number, line in read_lines(list_file):
        gaps = re.finditer(r"[ \t\xa0]+", line)
        splits = [_Pair(line[: gap.start()], line[gap.end() :]) for gap in gaps]
        if len(splits) > 1:
            splits = [pair for pair in splits if os.path.isfile(root + pair.name)]
        if not splits:
            raise DataError(
                f"{list_file}:{number}: {line!r} needs the name of an image in {root!r}, a space "
                "and the name of its annotation file."
            )
        pairs.append(splits[0])
    return pairs


def _groups(path: str, annotations: Annotations, image: images.Pixels) -> list[AnnotationGroup]:
    """One for each class, in the order of their first objects."""
    height, width = annotations.size or image.shape[1:]
    if (height, width) != image.shape[1:]:
        glog.warning(
            f"{path} gives the width and height as {width:g} x {height:g}, but the image has "
            f"{image.shape[2]} x {image.shape[1]}. The boxes are scaled to the image."
        )
    groups: dict[int, AnnotationGroup] = {}
    for number, (label, corners, is_difficult) in enumerate(annotations.objects, 1):
        xmin, ymin, xmax, ymax = np.divide(corners, [width, height] * 2).tolist()
        if xmin >= xmax or ymin >= ymax:
            glog.warning(f"{path}: box {number}, {corners}, is empty, so nets will not see it.")
        elif min(xmin, ymin) < 0 or max(xmax, ymax) > 1:
            glog.warning(f"{path}: box {number}, {corners}, reaches beyond the image.")
        box = NormalizedBBox(xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax, difficult=is_difficult)
        group = groups.setdefault(label, AnnotationGroup(group_label=label))
        group.annotation.add(instance_id=len(group.annotation), bbox=box)
    return list(groups.values())


def _datum(path: str, pixels: images.Pixels, label: int, options: AnnotatedConversion) -> Datum:
    """Unlike Caffe's, the fork's encoded datums state their shapes, and it relies on that."""
    extension, is_encoded = os.path.splitext(path)[1], options.encoded or bool(options.encode_type)
    is_changed = options.size or options.limits_sides or options.gray
    if not is_encoded:
        content = pixels.tobytes()
    elif (
        not is_changed
        and options.encode_type
        and _type_name(options.encode_type) == _type_name(extension)
    ):
        content = read_bytes(path)
    else:
        with located(path):
            content = images.encode(pixels, options.encode_type or extension)
    channels, height, width = pixels.shape
    return Datum(
        channels=channels, height=height, width=width, data=content, label=label, encoded=is_encoded
    )


def _type_name(extension: str) -> str:
    return extension.lower().lstrip(".").replace("jpeg", "jpg")
