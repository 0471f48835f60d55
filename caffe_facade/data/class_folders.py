"""Finds the images in a folder that has a folder for each class, and numbers the classes."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from caffe_facade.data.lists import read_lines
from caffe_facade.errors import DataError
from caffe_facade.formats.files import file_errors
from caffe_facade.formats.names import suggestion
from caffe_facade.util import glog

_EXTENSIONS = (
    ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png",
    ".pnm", ".ppm", ".ras", ".tif", ".tiff", ".webp",
)  # fmt: skip
# What macOS, Windows and Synology's file servers leave, besides names that start with a dot.
_CLUTTER = {"__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}

Classes = Mapping[str, Sequence[str]]  # Each class's images, as paths from the top folder.


def find_classes(folder: Path) -> Classes:
    """In the order of their names. All that is left out, except clutter, gets a warning."""
    classes: dict[str, list[str]] = {}
    strays, others, empty = [], [], []
    for child in _children(folder):
        if not os.path.isdir(child):
            strays += [child] if _is_image(child) else []
            continue
        files = list(_files(child, [os.path.realpath(folder)]))
        found = [path.relative_to(folder).as_posix() for path in files if _is_image(path)]
        others += [path for path in files if not _is_image(path)]
        name = _class_name(child.name)
        if not found:
            empty.append(child)
        elif len(name.splitlines()) != 1:
            raise DataError(f"{str(child)!r} needs a name that makes one line of text. Rename it.")
        elif name in classes:
            raise DataError(
                f"{folder} has two folders for the class {name!r}. Join or rename them."
            )
        else:
            classes[name] = found
    _warn_of(strays, "it is in no class's folder")
    _warn_of(others, "its extension is not that of an image which can be read")
    _warn_of(empty, "it has no images, and so is no class")
    if not classes:
        raise DataError(
            f"{folder} has no folders with images. It needs one for each class, as in "
            f"{folder / 'cats' / 'tom.jpg'}."
        )
    return dict(sorted(classes.items()))


def check_depth(folder: Path, classes: Classes) -> None:
    """Catch a folder one level too high, whose `train` and `val` would pass for two classes."""
    depths = {name: min(path.count("/") for path in paths) for name, paths in classes.items()}
    for name, depth in depths.items():
        if depth > 1 and (len(classes) == 1 or name.lower() in ("train", "training")):
            raise DataError(
                f"{folder / name} has only folders, and seems to hold the classes rather than be "
                "one. Convert that folder, or if it is a class, name it in the -labels file."
            )
    if len(classes) == 1:
        glog.warning(f"{folder} has only one class, {next(iter(classes))!r}.")
    elif min(depths.values()) > 1:
        example = next(iter(classes))
        glog.warning(
            f"All images are in folders within folders. The classes are the outer ones, such as "
            f"{example!r}."
        )


def read_class_names(path: Path, classes: Classes) -> list[str]:
    """The names in a file whose first line is class 0. Each of `classes` must be there once."""
    names: list[str] = []
    for number, line in read_lines(path):
        if number != len(names) + 1:
            raise DataError(
                f"{path}:{len(names) + 1}: the line is empty, but needs a class's name."
            )
        names.append(_class_name(line))
    for name in classes:
        if name not in names:
            raise DataError(
                f"{path} exists, and so numbers the classes, but it lacks {name!r}. "
                f"{suggestion(name, names)}Add that as its last line, or to number the classes "
                "afresh, give -labels a new file."
            )
        if names.count(name) > 1:
            raise DataError(f"{path} has {name!r} on several lines, but a class needs one number.")
    return names


def _class_name(text: str) -> str:
    """macOS may spell an accented letter as two characters, where other systems have one."""
    return unicodedata.normalize("NFC", text).strip()


def _children(folder: Path) -> list[Path]:
    with file_errors("list the folder", folder):
        names = sorted(os.listdir(folder))
    return [folder / name for name in names if name[0] != "." and name.lower() not in _CLUTTER]


def _files(folder: Path, above: Sequence[str]) -> Iterator[Path]:
    """Links are followed, except to the folders `above`, which would never end."""
    if (real := os.path.realpath(folder)) not in above:
        for child in _children(folder):
            yield from _files(child, [*above, real]) if os.path.isdir(child) else [child]


def _is_image(path: Path) -> bool:
    return path.name.lower().endswith(_EXTENSIONS)


def _warn_of(paths: Sequence[Path], reason: str) -> None:
    if paths:
        more = f" So are {len(paths) - 1} more." if paths[1:] else ""
        glog.warning(f"{str(paths[0])!r} is left out, as {reason}.{more}")
