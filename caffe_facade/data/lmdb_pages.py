"""Walks the B-tree in an LMDB's data file.

The lmdb package refuses to open the same files twice in a process, and scripts often hold a
database open while a net reads it. Reading takes no lock, so it can do without the package.
"""

import mmap
import os
import struct
import weakref
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from caffe_facade.data.records import Database, Record, Records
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
_LARGE_VALUE = 2**14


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
        self._file = os.open(data_file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False  # A thread may be reading.
        self._content = self._map()

    def count(self) -> int:
        return self._latest()[1].entries

    def scan(self, start: bytes = b"") -> Records:
        content, meta = self._latest()
        with self._damage_reported():
            for nodes in _leaves(content, meta, start):
                yield from self._records(content, meta, nodes)

    def read(
        self, start: bytes, count: int, kept: range | None = None
    ) -> tuple[list[Record], bytes]:
        """Goes by whole pages, and copies nothing of the records that are not kept."""
        content, meta = self._latest()
        if not meta.entries:
            raise self._emptiness()
        nodes: list[int] = []
        with self._damage_reported():
            leaves = _leaves(content, meta, start)
            while len(nodes) <= count:
                if (leaf := next(leaves, None)) is None:
                    leaves = _leaves(content, meta, b"")
                else:
                    nodes += leaf
            chosen = nodes[:count] if kept is None else [nodes[place] for place in kept]
            return self._records(content, meta, chosen), _key(content, 0, nodes[count])

    def _records(self, content: mmap.mmap, meta: _Meta, nodes: list[int]) -> list[Record]:
        records, end, unpack, header = [], len(content), _NODE.unpack_from, _NODE.size
        for node in nodes:
            size, flags, key_size = unpack(content, node)
            at = node + header + key_size
            key = content[node + header : at]
            if flags & _OVERFLOWS:
                at = _PAGE_NUMBER.unpack_from(content, at)[0] * meta.page_size + _PAGE.size
            if at + size > end:
                raise ValueError
            if size < _LARGE_VALUE or not hasattr(os, "pread"):
                records.append((key, content[at : at + size]))
            else:  # A wait for the disk through the map would hold the GIL.
                records.append((key, os.pread(self._file, size, at)))
        return records

    @contextmanager
    def _damage_reported(self) -> Iterator[None]:
        try:
            with file_errors("read the LMDB", self.path):
                yield
        except (struct.error, OverflowError, ValueError):
            raise DataError(f"The LMDB {self.path} is damaged. Create it again.") from None

    def _map(self) -> mmap.mmap:
        with file_errors("read the LMDB", self.path):
            require_whole(self.path, os.fstat(self._file).st_size, _META.size)
            return mmap.mmap(self._file, 0, access=mmap.ACCESS_READ)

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


def _leaves(content: mmap.mmap, meta: _Meta, start: bytes) -> Iterator[list[int]]:
    """For each leaf, where its nodes lie in the file, from the key `start` on."""
    branches = [iter([meta.root] if meta.entries else [])]
    while branches:
        if (page := next(branches[-1], None)) is None:
            branches.pop()
            continue
        base = page * meta.page_size
        kind, end = _PAGE.unpack_from(content, base)
        if len(branches) > _DEEPEST or not kind & (_BRANCH | _LEAF) or end < _PAGE.size + 2:
            raise ValueError
        nodes = _offsets((end - _PAGE.size) // 2).unpack_from(content, base + _PAGE.size)
        if kind & _BRANCH:  # Its first key is unused.
            first = bisect_left(nodes, start, 1, key=partial(_key, content, base)) - 1
            branches.append(map(partial(_child, content, base), nodes[first:]))
            continue
        if start:
            nodes, start = nodes[bisect_left(nodes, start, key=partial(_key, content, base)) :], b""
        yield [base + node for node in nodes]


@cache
def _offsets(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}H")


def _child(content: mmap.mmap, base: int, node: int) -> int:
    """A branch's nodes hold a page number in place of a size and flags."""
    low, high, _ = _NODE.unpack_from(content, base + node)
    return int(low | high << 32)


def _key(content: mmap.mmap, base: int, node: int) -> bytes:
    at = base + node + _NODE.size
    return content[at : at + _NODE.unpack_from(content, base + node)[2]]
