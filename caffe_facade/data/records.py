"""What every kind of database offers: serialized records in key order."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from itertools import islice

from caffe_facade.errors import DataError

Record = tuple[bytes, bytes]
Records = Generator[Record, None, None]


class Database(ABC):
    """It is read-only and keeps no position, so threads and forked children can share it."""

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def scan(self, start: bytes = b"") -> Records:
        """The records from key `start` to the end."""

    def count(self) -> int | None:
        """None where only a scan could tell."""
        return None

    def read(self, start: bytes, count: int) -> tuple[list[Record], bytes]:
        """`count` records from key `start` on, wrapping round, and the key that follows them."""
        records = self._take(start, count + 1)
        while len(records) <= count:
            if not (more := self._take(b"", count + 1 - len(records))):
                raise DataError(f"The database {self.path} holds no records.")
            records += more
        return records[:count], records[count][0]

    def describe(self, key: bytes) -> str:
        return f"record {key.decode(errors='backslashreplace')!r} of {self.path}"

    def _take(self, start: bytes, most: int) -> list[Record]:
        with closing(self.scan(start)) as records:
            return list(islice(records, most))
