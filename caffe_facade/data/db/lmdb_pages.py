"""Walks the B-tree in an LMDB's data file.

The lmdb package refuses to open the same files twice in a process, and scripts often hold a
database open while a net reads it. It also maps the file, which takes that much address space,
and kills the process if a page cannot be read. Reading takes no lock, so it can do without.

So a writer does not know of this reader. But it reuses the pages of a commit only after two more,
and the second of those overwrites that commit's meta page. Whatever was read while the meta page
stayed the same is therefore sound.
"""

import os
import struct
import sys
import threading
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import chain, repeat
from typing import NamedTuple

from caffe_facade.data.db.records import Database, Record, Records, cut_short, near_record
from caffe_facade.errors import DataError
from caffe_facade.formats.files import file_errors

_MAGIC, _VERSION = 0xBEEFC0DE, 1
_META = struct.Struct("<16x II 16x I 44x 4x HH 24x QQ QQ")
_PAGE = struct.Struct("<Q 2x HH 2x")  # Its number, flags, and the end of the table of node offsets.
_NODE = struct.Struct("<IHH")  # The value's size, flags, and the key's size.
_PAGE_NUMBER = struct.Struct("<Q")
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4  # A page's flags.
_OVERFLOWS = 1  # A node's flag: its value has pages of its own.
_PAGE_SIZES = {2**power for power in range(8, 17)}
_DEEPEST = 32
_BLOCK_BYTES, _BLOCKS_KEPT = 2**16, 8  # Pages are read in blocks, as each read gives up the GIL.
_USUAL_PAGE = 2**12  # The block for scattered reads, which would not use a larger one.

_Node = tuple[bytes, int]  # A page, and a place in it.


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


class _DamageError(Exception):
    pass


class _OvertakenError(Exception):
    """A writer may have reused the pages of the commit that was being read."""


def has_caffes_layout(data_file: str) -> bool:
    """LMDB 0.9 on a 64-bit little-endian machine, with single values in bytewise key order."""
    with open(data_file, "rb") as stream:
        meta = _Meta._make(_META.unpack(stream.read(_META.size).ljust(_META.size)))
    return (meta.magic, meta.version, meta.flags) == (_MAGIC, _VERSION, 0)


class PagedLmdb(Database):
    def __init__(self, path: str, data_file: str) -> None:
        super().__init__(path)
        self._file = _File(path, data_file)
        with suppress(_OvertakenError), self._latest() as tree:  # Later reads check their pages.
            tree.require_whole()

    def count(self) -> int:
        with self._latest() as tree:
            return tree.entries

    def scan(self, start: bytes = b"") -> Records:
        """If a writer overtakes it, it goes on from the next key in the latest commit."""
        last, block_bytes = None, _BLOCK_BYTES
        while True:
            with suppress(_OvertakenError), self._latest(block_bytes) as tree:
                for leaf in tree.leaves(start if last is None else last + b"\0"):
                    for last, value in tree.records(leaf):
                        yield last, value
                return
            block_bytes = tree.page_size  # The less is read, the less often a writer wins.

    def read(
        self, start: bytes, count: int, kept: range | None = None
    ) -> tuple[list[Record], bytes]:
        """Goes by whole pages, and copies nothing of the records that are not kept."""
        with suppress(_OvertakenError), self._latest() as tree, tree.checked_once():
            if not tree.entries:
                raise self.emptiness()
            nodes: list[_Node] = []
            leaves = tree.leaves(start)
            while len(nodes) <= count:
                if (leaf := next(leaves, None)) is None:
                    leaves = tree.leaves(b"")
                else:
                    nodes += leaf
            chosen = nodes[:count] if kept is None else [nodes[place] for place in kept]
            return list(tree.records(chosen)), _key(*nodes[count])
        return super().read(start, count, kept)

    def keys(self) -> list[bytes]:
        """Reads none of the pages that large values have to themselves."""
        with suppress(_OvertakenError), self._latest(_USUAL_PAGE) as tree, tree.checked_once():
            return [_key(*node) for leaf in tree.leaves(b"") for node in leaf]
        return super().keys()

    def look_up(self, keys: Sequence[bytes]) -> list[Record]:
        with suppress(_OvertakenError), self._latest(_USUAL_PAGE) as tree, tree.checked_once():
            nodes = (node for key in keys for node in next(tree.leaves(key), [])[:1])
            records = list(tree.records(nodes))
            if [key for key, _ in records] == list(keys):
                return records
        return super().look_up(keys)

    @contextmanager
    def _latest(self, block_bytes: int = _BLOCK_BYTES) -> Iterator["_Tree"]:
        tree = None
        try:
            with file_errors("read the LMDB", self.path):
                yield (tree := _Tree(self._file, block_bytes))
        except (struct.error, _DamageError):
            where = near_record(tree.reached if tree else b"")
            raise DataError(f"The LMDB {self.path} is damaged{where}. Create it again.") from None


class _File:
    def __init__(self, path: str, data_file: str) -> None:
        self.path, self._seeking = path, threading.Lock()
        self._descriptor = os.open(data_file, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        # At exit, a thread may still be reading.
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, at: int, size: int) -> bytes:
        """Less than `size` at the end of the file."""
        if sys.platform == "win32":
            with self._seeking:
                os.lseek(self._descriptor, at, os.SEEK_SET)
                return os.read(self._descriptor, size)
        return os.pread(self._descriptor, size, at)

    def meta(self, at: int) -> _Meta:
        if len(content := self.read(at, _META.size)) < _META.size:
            raise cut_short(self.path, self.size(), at + _META.size)
        return _Meta._make(_META.unpack(content))


class _Commit:
    """The bytes of the last commit. The first two pages describe the last two."""

    def __init__(self, file: _File) -> None:
        first = file.meta(0)
        if first.page_size not in _PAGE_SIZES:
            raise _DamageError
        second = file.meta(first.page_size)
        if second[:3] != first[:3]:
            raise _DamageError
        self._file, self._meta_at = file, first.page_size * (second.transaction > first.transaction)
        self.meta = second if self._meta_at else first
        self.checks_each_read = True

    def read(self, at: int, size: int) -> bytes:
        content = self._file.read(at, size)
        if self.checks_each_read:
            self.require_intact()
        return content

    def require_intact(self) -> None:
        if self._file.meta(self._meta_at) != self.meta:
            raise _OvertakenError


class _Tree:
    """The database as of its last commit."""

    def __init__(self, file: _File, block_bytes: int) -> None:
        self._file, self._commit, self._block_bytes = file, _Commit(file), block_bytes
        meta = self._commit.meta
        self.entries, self.page_size, self._root = meta.entries, meta.page_size, meta.root
        self._end = (meta.last_page + 1) * meta.page_size
        self._size = file.size()  # Taken after the meta page, which a writer writes last.
        self._block = lru_cache(_BLOCKS_KEPT)(partial(self._commit.read, size=block_bytes))
        self.reached = b""  # The key to name if the next step finds damage.

    @contextmanager
    def checked_once(self) -> Iterator[None]:
        """Saves a check for each read. Until the block ends, results and errors may be false."""
        self._commit.checks_each_read = False
        try:
            yield
        except (struct.error, _DamageError, DataError):
            self._commit.require_intact()
            raise
        self._commit.require_intact()

    def require_whole(self) -> None:
        """A sound file may lack its last pages: LMDB does not write those that it has freed."""
        if self._size >= self._end:
            return
        for page, node in chain.from_iterable(self.leaves(b"")):
            size, flags, key_size = _NODE.unpack_from(page, node)
            if flags & _OVERFLOWS:
                number = _PAGE_NUMBER.unpack_from(page, node + _NODE.size + key_size)[0]
                if number * self.page_size + _PAGE.size + size > self._size:
                    raise cut_short(self._file.path, self._size, self._end)

    def leaves(self, start: bytes) -> Iterator[list[_Node]]:
        """The nodes of each leaf, from the key `start` on."""
        branches = [iter([self._root] if self.entries else [])]
        self.reached, last, is_whole, count = start, None, not start, 0
        while branches:
            if (number := next(branches[-1], None)) is None:
                branches.pop()
                continue
            page = self._bytes(number * self.page_size, self.page_size)
            own_number, kind, end = _PAGE.unpack_from(page)
            is_sound = own_number == number and kind & (_BRANCH | _LEAF)
            if not is_sound or not _PAGE.size + 2 <= end <= len(page) or len(branches) > _DEEPEST:
                raise _DamageError
            places = _offsets((end - _PAGE.size) // 2).unpack_from(page, _PAGE.size)
            if kind & _BRANCH:  # Its first key is unused.
                first = bisect_left(places, start, 1, key=partial(_key, page)) - 1 if start else 0
                branches.append(map(partial(_child, page), places[first:]))
                continue
            if last is not None and _key(page, places[0]) <= last:  # So no leaf comes twice.
                raise _DamageError
            last = max(_key(page, places[0]), _key(page, places[-1]))
            if start:
                places, start = places[bisect_left(places, start, key=partial(_key, page)) :], b""
            count += len(places)
            yield list(zip(repeat(page), places))
            self.reached = last
        if is_whole and count != self.entries:
            raise _DamageError

    def records(self, nodes: Iterable[_Node]) -> Iterator[Record]:
        unpack, header = _NODE.unpack_from, _NODE.size
        for page, node in nodes:
            size, flags, key_size = unpack(page, node)
            at = node + header + key_size
            key = self.reached = page[node + header : at]
            if flags & _OVERFLOWS:
                value = self._overflow(_PAGE_NUMBER.unpack_from(page, at)[0], size)
            elif len(value := page[at : at + size]) < size:
                raise _DamageError
            yield key, value

    def _overflow(self, number: int, size: int) -> bytes:
        content = self._bytes(number * self.page_size, _PAGE.size + size)
        own_number, kind, _ = _PAGE.unpack_from(content)
        if own_number != number or not kind & _OVERFLOW:
            raise _DamageError
        return content[_PAGE.size :]

    def _bytes(self, at: int, size: int) -> bytes:
        if at + size > self._end:
            raise _DamageError
        if at + size > self._size:
            raise cut_short(self._file.path, self._size, self._end)
        within = at % self._block_bytes
        if within + size > self._block_bytes:
            content = self._commit.read(at, size)
        else:
            content = self._block(at - within)[within : within + size]
        if len(content) < size:
            raise cut_short(self._file.path, self._file.size(), self._end)
        return content


@cache
def _offsets(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}H")


def _child(page: bytes, node: int) -> int:
    """A branch's nodes hold a page number in place of a size and flags."""
    low, high, _ = _NODE.unpack_from(page, node)
    return int(low | high << 32)


def _key(page: bytes, node: int) -> bytes:
    at = node + _NODE.size
    return page[at : at + _NODE.unpack_from(page, node)[2]]
