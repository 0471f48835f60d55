"""Walks the B-tree in an LMDB's data file.

The lmdb package refuses to open the same files twice in a process, and scripts often hold a
database open while a net reads it. Reading takes no lock, so it can do without the package.
"""

import mmap
import os
import struct
from bisect import bisect_left
from functools import partial
from typing import NamedTuple

from caffe_facade.data.records import Database, Records
from caffe_facade.errors import DataError
from caffe_facade.formats.files import file_errors

_MAGIC, _VERSION = 0xBEEFC0DE, 1
_META = struct.Struct("<16x II 16x I 44x 4x HH 24x QQ QQ")
_PAGE = struct.Struct("<10x HH 2x")  # Flags, and the end of the table of node offsets.
_NODE = struct.Struct("<IHH")  # The value's size, flags, and the key's size.
_PAGE_NUMBER = struct.Struct("<Q")
_BRANCH, _LEAF = 1, 2  # A page's flags.
_OVERFLOWS = 1  # A node's flag: its value has pages of its own.
_DEEPEST = 32


class _Meta(NamedTuple):
    magic: int
    version: int
    page_size: int
    flags: int
    depth: int
    entries: int
    root: int
    last_page: int
    transaction: int


def has_caffes_layout(data_file: str) -> bool:
    """LMDB 0.9 on a 64-bit little-endian machine, with single values in bytewise key order."""
    with open(data_file, "rb") as stream:
        meta = _Meta._make(_META.unpack(stream.read(_META.size).ljust(_META.size)))
    return (meta.magic, meta.version, meta.flags) == (_MAGIC, _VERSION, 0)


def require_whole(path: str, size: int, needed: int) -> None:
    """Reading a mapped page that the file lacks would kill the process."""
    if size < needed:
        raise DataError(f"The LMDB {path} is cut short: it has {size} of {needed} bytes.")


class MappedLmdb(Database):
    def __init__(self, path: str, data_file: str) -> None:
        super().__init__(path)
        self._data_file = os.path.abspath(data_file)
        self._content = self._map()

    def count(self) -> int:
        return self._latest()[1].entries

    def scan(self, start: bytes = b"") -> Records:
        content, meta = self._latest()
        try:
            if meta.entries:
                yield from _walk(content, meta.page_size, meta.root, start, _DEEPEST)
        except (struct.error, OverflowError, ValueError):
            raise DataError(f"The LMDB {self.path} is damaged. Create it again.") from None

    def _map(self) -> mmap.mmap:
        with file_errors("read the LMDB", self.path), open(self._data_file, "rb") as stream:
            require_whole(self.path, os.fstat(stream.fileno()).st_size, _META.size)
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def _latest(self) -> tuple[mmap.mmap, _Meta]:
        """The first two pages describe the last two commits."""
        if self._content.size() != len(self._content):  # A writer has been at work.
            self._content = self._map()
        content = self._content
        first = _Meta._make(_META.unpack_from(content))
        require_whole(self.path, len(content), first.page_size + _META.size)
        second = _Meta._make(_META.unpack_from(content, first.page_size))
        meta = second if second.transaction > first.transaction else first
        require_whole(self.path, len(content), (meta.last_page + 1) * meta.page_size)
        return content, meta


def _walk(content: mmap.mmap, page_size: int, page: int, start: bytes, levels: int) -> Records:
    base = page * page_size
    kind, end = _PAGE.unpack_from(content, base)
    if not levels or not kind & (_BRANCH | _LEAF):
        raise ValueError
    nodes = struct.unpack_from(f"<{(end - _PAGE.size) // 2}H", content, base + _PAGE.size)
    key_of = partial(_key, content, base)
    if kind & _BRANCH:
        # A branch's first key is unused, and its nodes hold a page number in place of a size.
        for node in nodes[bisect_left(nodes, start, 1, key=key_of) - 1 :]:
            low, high, _ = _NODE.unpack_from(content, base + node)
            yield from _walk(content, page_size, low | high << 32, start, levels - 1)
            start = b""
        return
    for node in nodes[bisect_left(nodes, start, key=key_of) if start else 0 :]:
        size, flags, key_size = _NODE.unpack_from(content, base + node)
        at = base + node + _NODE.size + key_size
        key = content[at - key_size : at]
        if flags & _OVERFLOWS:
            at = _PAGE_NUMBER.unpack_from(content, at)[0] * page_size + _PAGE.size
        if at + size > len(content):
            raise ValueError
        yield key, content[at : at + size]


def _key(content: mmap.mmap, base: int, node: int) -> bytes:
    at = base + node + _NODE.size
    return content[at : at + _NODE.unpack_from(content, base + node)[2]]
