"""Converts a list of image files to a database."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from caffe_facade import rng
from caffe_facade.data import images
from caffe_facade.data.datums import encode_datum
from caffe_facade.data.db.databases import Put, new_database
from caffe_facade.data.lists import Entry, read_image_list
from caffe_facade.errors import DataError, FileError, located
from caffe_facade.formats.files import read_bytes
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import Datum
from caffe_facade.util import glog
from caffe_facade.util.progress import progress_bar

_FILES_A_LINE = 1000
_SLASH_HINT = " The root folder is put before each name as it is, so it must end in a slash."


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Listed = TypeVar("Listed", bound=_Named)  # A line of a list, with the name of its image.


@dataclass(frozen=True)
class Conversion:
    backend: str
    gray: bool
    shuffle: bool
    resize_height: int
    resize_width: int
    check_size: bool
    encoded: bool
    encode_type: str

    @property
    def size(self) -> tuple[int, int] | None:
        size = self.resize_height, self.resize_width
        return size if min(size) > 0 else None

    @property
    def colors(self) -> images.Colors:
        return images.Colors.GRAY if self.gray else images.Colors.COLOR

    @property
    def copies_files(self) -> bool:
        """Caffe then stores each file itself, even if told to make it gray."""
        return self.encoded and not (self.encode_type or self.size)

    def resized(self, pixels: images.Pixels) -> images.Pixels:
        return images.resize(pixels, *self.size) if self.size else pixels


def convert_imageset(root: str, list_file: Path, database: Path, options: Conversion) -> None:
    def record(entry: Entry, _: images.Pixels, stored: images.Pixels) -> bytes:
        with located(root + entry.name):
            return image_record(root + entry.name, stored, entry.label, options)

    store_images(root, list_file, database, options, read_image_list, record)


def store_images(
    root: str,
    list_file: Path,
    database: Path,
    options: Conversion,
    read_list: Callable[[Path], Sequence[Listed]],
    make_record: Callable[[Listed, images.Pixels, images.Pixels], bytes],
) -> None:
    if os.path.isdir(list_file):
        raise FileError(f"{list_file} is a folder, not a list. The order is ROOT/ LIST DB.")
    entries = read_list(list_file)
    if options.shuffle:
        glog.info("Shuffling data")
        entries = [entries[index] for index in rng.Stream().next().permutation(len(entries))]
    glog.info(f"A total of {len(entries)} images.")
    check_options(options)
    with new_database(database, options.backend) as put:
        put_images(put, root, entries, str(list_file), options, options.colors, make_record)


def put_images(
    put: Put,
    root: str,
    entries: Sequence[Listed],
    source: str,
    options: Conversion,
    colors: images.Colors,
    make_record: Callable[[Listed, images.Pixels, images.Pixels], bytes],
) -> None:
    """`make_record` takes an entry, and its image before and after resizing.

    An image that cannot be read is logged and left out, as in Caffe. `source` names the entries.
    """
    count, first_failure = 0, ""
    first: Shape = ()
    with progress_bar("Converting", len(entries)) as advance:
        for number, entry in enumerate(entries):
            advance()
            path = root + entry.name
            try:
                original = images.read_image(path, colors)
            except (FileError, DataError) as error:
                glog.error(f"Could not open or find file {path} ({error})")
                first_failure = first_failure or str(error)
                continue
            with located(path):
                pixels = options.resized(original)
                if options.check_size and pixels.shape != (first := first or pixels.shape):
                    raise DataError(f"its shape is {pixels.shape}, but the first image's {first}.")
            key = b"%08d_%s" % (number, os.fsencode(entry.name))
            put(key, make_record(entry, original, pixels))
            count += 1
            if count % _FILES_A_LINE == 0:
                glog.info(f"Processed {count} files.")
    if not count:
        hint = "" if not root or root.endswith(("/", os.sep)) else _SLASH_HINT
        raise DataError(f"None of the images in {source} can be read. {first_failure}{hint}")
    if count % _FILES_A_LINE:
        glog.info(f"Processed {count} files.")
    if count < len(entries):
        glog.warning(f"Left out {len(entries) - count} of {len(entries)} images.")


def check_options(options: Conversion) -> None:
    if options.encode_type:
        images.format_of(options.encode_type)
        if not options.encoded:
            glog.info("encode_type specified, assuming encoded=true.")
    if not options.size and max(options.resize_height, options.resize_width) > 0:
        glog.warning("Images keep their sizes unless resize_height and resize_width are both set.")


def image_record(path: str, pixels: images.Pixels, label: int, options: Conversion) -> bytes:
    if not (options.encoded or options.encode_type):
        return encode_datum(pixels, label)
    if options.copies_files:
        content = read_bytes(path)
    else:
        content = images.encode(pixels, options.encode_type or os.path.splitext(path)[1])
    return Datum(data=content, label=label, encoded=True).SerializeToString()
