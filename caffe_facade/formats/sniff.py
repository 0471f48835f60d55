"""Tells what a file really is, whatever its name, so that every reader refuses a wrong one alike.

A file is refused only if it is recognised as something else. Any other is left to its reader.
"""

import codecs
import io
import os
import re
from collections.abc import Collection
from enum import Enum
from typing import Any, BinaryIO

from caffe_facade.errors import CaffeError, HostMemoryError
from caffe_facade.formats.files import AnyPath, file_errors, on_disk
from caffe_facade.formats.outline import outline
from caffe_facade.formats.wire import LENGTH_DELIMITED, VARINT, top_level
from caffe_facade.proto.caffe_pb2 import NetParameter, SolverParameter


class Kind(Enum):
    """Each value completes "The file is ..."."""

    NET = "a net's prototxt"
    SOLVER = "a solver's prototxt"
    WEIGHTS = "a caffemodel"
    STATE = "a solver state"
    BLOB = "a binaryproto blob"
    HDF5 = "an HDF5 file"
    LMDB = "an LMDB's data"
    LIST = "a text file that lists files"
    LOG = "a training log"

    EMPTY = "empty"
    ZEROS = "filled with zero bytes"
    WEB_PAGE = "an HTML or XML page"
    LFS_POINTER = "a Git LFS pointer"
    GZIP = "a gzip archive"
    ZIP = "a zip archive"
    ARCHIVE = "an archive"
    NUMPY = "a NumPy array"
    IMAGE = "an image"
    RICH_TEXT = "an RTF document"
    UNMARKED_UTF16 = "UTF-16 with no byte order mark"

    TEXT = "a text file"
    BINARY = "a binary file"


_HEAD_BYTES = 16384
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512
_SIGNATURES = {
    Kind.ZEROS: rb"\0+\Z",
    Kind.GZIP: rb"\x1f\x8b",
    Kind.ZIP: rb"PK\x03\x04",
    Kind.ARCHIVE: rb"BZh\d1AY&SY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|(?s:.){257}ustar[\0 ][0 ]",
    Kind.NUMPY: rb"\x93NUMPY",
    Kind.IMAGE: rb"\x89PNG|\xff\xd8\xff",
    Kind.UNMARKED_UTF16: rb"(?:[\t-~]\0){8}|(?:\0[\t-~]){8}",
}
_OPENINGS = {
    Kind.EMPTY: r"\s*\Z",
    Kind.WEB_PAGE: r"(?i)\s*<(?:!doctype|!--|\?xml|(?:html|head|body|meta|script|title)\b)",
    Kind.LFS_POINTER: r"version https://(?:git-lfs|hawser)\.github\.com/",
    Kind.RICH_TEXT: r"\{\\rtf",
}
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x19]")
_FIELD_START = re.compile(r"\w+\s*[:{<]")  # Which `input 1.png` in a list is not.
_NET_FIELDS = set(NetParameter.DESCRIPTOR.fields_by_name)
_SOLVER_FIELDS = set(SolverParameter.DESCRIPTOR.fields_by_name)

_REMEDIES = {
    Kind.ZEROS: "The download or copy that made it has probably failed.",
    Kind.WEB_PAGE: "A download has probably saved a site's page. Fetch the raw file instead.",
    Kind.LFS_POINTER: "Run `git lfs pull` in its repository to fetch the file itself.",
    **dict.fromkeys([Kind.GZIP, Kind.ZIP, Kind.ARCHIVE], "Unpack it first."),
    Kind.RICH_TEXT: "Save it as plain text.",
    Kind.UNMARKED_UTF16: "Save it as UTF-8.",
}
_PLACES = {
    Kind.NET: "A net goes to -model, to a solver's `net`, or first to caffe.Net.",
    Kind.SOLVER: "A solver goes to -solver or caffe.get_solver, and names its net in `net`.",
    Kind.WEIGHTS: "Weights go to -weights, to net.copy_from, or to caffe.Net after the prototxt.",
    Kind.STATE: "A state goes to -snapshot or solver.restore. Its weights are in a .caffemodel.",
}
# What a reader may still make sense of, besides text: a blob's floats can look like that too.
_TOLERATED = {
    Kind.TEXT: {Kind.NET, Kind.SOLVER},
    # A log can open with anything, and with the zeros that a crash leaves it can pass for a blob.
    Kind.LOG: {Kind.BINARY, Kind.BLOB, Kind.ZEROS, Kind.NET, Kind.SOLVER},
    Kind.WEIGHTS: {Kind.BINARY},
    Kind.STATE: {Kind.BINARY},
    Kind.BLOB: {Kind.BINARY},
}


def read_as(path: AnyPath, needed: Kind, error: type[CaffeError], most: int | None = None) -> bytes:
    """The bytes of a file that may be what is needed, and that has no more than `most`."""
    name = os.fsdecode(path)
    with file_errors("read", path), open(on_disk(name), "rb") as file:
        # A pipe can be read only once.
        stream = file if file.seekable() else io.BytesIO(file.read(most + 1 if most else -1))
        found = identify(stream)
        if found not in (needed, Kind.TEXT, *_TOLERATED.get(needed, ())):
            raise error(mismatch(name, found, needed))
        size = stream.seek(0, os.SEEK_END)
        if most and size > most:
            raise error(f"{name} is over {most / 2**20:,.0f} MiB, the limit for {needed.value}.")
        stream.seek(0)
        try:
            return stream.read(size or most)  # A device, or a file in /proc, has no known size.
        except MemoryError:
            raise HostMemoryError(
                f"{name}: the host is out of memory: reading it needs {size / 2**20:.1f} MiB more."
            ) from None


def read_text_as(
    path: AnyPath, needed: Kind, error: type[CaffeError], most: int | None = None
) -> str:
    """`read_as`, and then `as_lines`."""
    return as_lines(read_as(path, needed, error, most))


def with_replacements(text: str) -> str:
    """With U+FFFD for the bytes that were not UTF-8, so that it can be printed and stored."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def mismatch(name: str, found: Kind, needed: Kind) -> str:
    remedy = _REMEDIES.get(found) or _PLACES.get(found, "")
    if found in _PLACES and needed in _PLACES:
        remedy = f"Are the arguments swapped? {remedy}"
    return f"{name} is {found.value}, not {needed.value}. {remedy}".rstrip()


def describe(content: bytes) -> str:
    """What completes "The file is ...", or nothing if that would be no news about an image."""
    found = identify(io.BytesIO(content))
    return "" if found in (Kind.BINARY, Kind.TEXT, Kind.IMAGE) else found.value


def identify(stream: BinaryIO) -> Kind:
    """It reads little, however large the file."""
    if has_hdf5_signature(stream):
        return Kind.HDF5
    stream.seek(0)
    head = stream.read(_HEAD_BYTES)
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return kind
    text = as_lines(head)
    for kind, opening in _OPENINGS.items():
        if re.match(opening, text) and (kind is not Kind.EMPTY or len(head) < _HEAD_BYTES):
            return kind
    if _CONTROL_CHARACTER.search(text) and (binary := _message_kind(top_level(stream).tags)):
        return binary
    return Kind.BINARY if "\0" in text else _text_kind(text)


def has_hdf5_signature(stream: BinaryIO) -> bool:
    """It may follow a user block, as in MATLAB's files."""
    offset, size = 0, stream.seek(0, os.SEEK_END)
    while offset < size:
        stream.seek(offset)
        if stream.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
            return True
        offset = 2 * offset or _SMALLEST_USER_BLOCK
    return False


def hdf5_kind(file: Any) -> Kind:
    """Of an open HDF5 file. In one that holds data, `data` is not a group."""
    groups = {name for name in ("data", "history") if hasattr(file.get(name), "keys")}
    if groups == {"history"}:
        return Kind.STATE
    return Kind.WEIGHTS if groups == {"data"} else Kind.HDF5


def as_lines(content: bytes) -> str:
    """Lines end in \\n, and bytes that are not UTF-8 are surrogate escapes."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        text = content.decode("utf-8", "surrogateescape")
    # Joining files leaves byte order marks at the starts of lines, and on DOS a Ctrl-Z at the end.
    text = "\n" + text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")[1:].removesuffix("\x1a")


def _text_kind(text: str) -> Kind:
    fields = outline(text).children
    names = {field.name for field in fields if _FIELD_START.match(text, field.span.start)}
    is_net, is_solver = (
        names & (_NET_FIELDS - _SOLVER_FIELDS),
        names & (_SOLVER_FIELDS - _NET_FIELDS),
    )
    if bool(is_net) == bool(is_solver):
        return Kind.TEXT
    return Kind.NET if is_net else Kind.SOLVER


def _message_kind(tags: Collection[tuple[int, int]]) -> Kind | None:
    """By the numbers and wire types that no fork has changed."""
    nested = {number for number, wire_type in tags if wire_type == LENGTH_DELIMITED}
    if (1, VARINT) not in tags and nested & {2, 100}:  # layers, layer
        return Kind.WEIGHTS
    has_values = nested & {5, 7, 8}  # data, shape, double_data
    if (1, VARINT) in tags and nested & {2, 3} and not has_values:  # iter; learned_net, history
        return Kind.STATE
    is_blob = (
        has_values
        and not nested & {1, 2, 3}
        and all(tag[0] in nested or tag[1] == VARINT for tag in tags)
    )
    return Kind.BLOB if is_blob else None
