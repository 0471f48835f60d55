"""Converts a folder of class folders to a database, a test database and a file of class names."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from caffe_facade.data import images
from caffe_facade.data.class_folders import Classes, check_depth, find_classes, read_class_names
from caffe_facade.data.db.databases import Put, new_databases
from caffe_facade.errors import UsageError, located
from caffe_facade.formats.files import new_file
from caffe_facade.formats.names import printable
from caffe_facade.ops.geometry import Shape
from caffe_facade.tools.imageset import Conversion, check_options, image_record, put_images
from caffe_facade.util import glog
from caffe_facade.util.atomic_write import settle


class _Image(NamedTuple):
    name: str  # Its path from the top folder.
    label: int


@dataclass(frozen=True)
class Split:
    """`fraction` of each class goes to `database`."""

    database: Path
    fraction: float


def convert_folder(
    folder: Path, database: Path, labels: Path, split: Split | None, seed: int, options: Conversion
) -> None:
    """`labels` numbers the classes if it exists, and is otherwise written."""
    databases = [database, split.database] if split else [database]
    if len({os.path.realpath(path) for path in (labels, *databases)}) <= len(databases):
        raise UsageError("The database, -test_db and -labels each need a name of their own.")
    check_options(options)
    classes = find_classes(folder)
    if has_names := os.path.exists(labels):
        names = read_class_names(labels, classes)
        glog.info(f"Numbering the classes as {labels} does.")
    else:
        check_depth(folder, classes)
        names = list(classes)
    parts = _divide(classes, names, split, seed)
    if options.shuffle:
        parts = [_shuffled(part, f"order {seed}") for part in parts]
    glog.info(f"A total of {sum(map(len, parts))} images.")
    with ExitStack() as outputs:
        if not has_names:  # It is stored first and named last, so a failure leaves no output.
            stream = outputs.enter_context(new_file(labels))
            stream.write(b"".join(os.fsencode(name) + b"\n" for name in names))
            settle(stream)
        puts = outputs.enter_context(new_databases(databases, options.backend))
        shapes: dict[Shape, str] = {}
        counts = [
            _store(put, folder, part, f"{folder} for {path}", options, shapes)
            for put, part, path in zip(puts, parts, databases, strict=True)
        ]
    _report(names, databases, counts)
    _warn_of_shapes(shapes)
    glog.info(f"Classes: {len(names)}. Their names are in {labels}.")


def _shuffled(entries: Iterable[_Image], key: str) -> list[_Image]:
    """By a hash of each name, which no release of NumPy changes, and no other image."""

    def place(image: _Image) -> bytes:
        return hashlib.sha256(os.fsencode(f"{key} {image.name}")).digest()

    return sorted(entries, key=place)


def _divide(
    classes: Classes, names: Sequence[str], split: Split | None, seed: int
) -> list[list[_Image]]:
    """The images of each database, by class. A class of two or more has some in both."""
    train: list[_Image] = []
    test: list[_Image] = []
    for label, name in enumerate(names):
        members = [_Image(path, label) for path in classes.get(name, ())]
        count = min(max(1, round(split.fraction * len(members))), len(members) - 1) if split else 0
        chosen = set(_shuffled(members, f"split {seed}")[:count])
        for image in members:
            (test if image in chosen else train).append(image)
    if split and not test:
        raise UsageError("No class has two images, so none can be spared for -test_db.")
    return [train, test] if split else [train]


def _store(
    put: Put,
    folder: Path,
    entries: Sequence[_Image],
    source: str,
    options: Conversion,
    shapes: dict[Shape, str],
) -> Counter[int]:
    """Returns how many of each class were stored, and adds to `shapes` an image of each shape."""
    root, counts = os.path.join(folder, ""), Counter[int]()

    def record(image: _Image, _: images.Pixels, stored: images.Pixels) -> bytes:
        counts[image.label] += 1
        shapes.setdefault(stored.shape, root + image.name)
        with located(root + image.name):
            return image_record(root + image.name, stored, image.label, options)

    # A Data layer finds a copied file's own channels, so those are what must agree.
    colors = images.Colors.STORED if options.copies_files else options.colors
    put_images(put, root, entries, source, options, colors, record)
    return counts


def _report(
    names: Sequence[str], databases: Sequence[Path], counts: Sequence[Counter[int]]
) -> None:
    stored = list(zip(databases, counts, strict=True))
    for label, name in enumerate(names):
        shares = ", ".join(f"{count[label]} in {path}" for path, count in stored)
        glog.info(f"Class {label} is {printable(name)}: {shares}")
    for path, count in stored:
        if missing := [name for label, name in enumerate(names) if not count[label]]:
            more = f", nor of {len(missing) - 1} more" if missing[1:] else ""
            glog.warning(f"{path} has no image of the class {missing[0]!r}{more}.")


def _warn_of_shapes(shapes: dict[Shape, str]) -> None:
    sizes = {f"{width} x {height}": path for (_, height, width), path in shapes.items()}
    channels = {str(shape[0]): path for shape, path in shapes.items()}
    for what, examples, remedy in (
        ("size", sizes, "-resize_height and -resize_width, or give the Data layer a crop_size"),
        ("channels", channels, "-encode_type, or give the Data layer force_color: true"),
    ):
        if len(examples) > 1:
            first, second, *_ = (f"{value} in {path}" for value, path in examples.items())
            glog.warning(
                f"The images differ in {what} ({first}, but {second}), and so will not make a "
                f"batch. Convert them with {remedy}."
            )
