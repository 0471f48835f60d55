"""What every kind of database offers: serialized records in key order."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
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

    def read(
        self, start: bytes, count: int, kept: range | None = None
    ) -> tuple[list[Record], bytes]:
        """`count` records from key `start` on, wrapping round, and the key that follows them.

        With `kept`, only the records at those places among the `count` are returned.
        """
        with closing(self._cycle(start)) as records:
            passed = enumerate(islice(records, count))
            chosen = [record for place, record in passed if kept is None or place in kept]
            return chosen, next(records)[0]

    def keys(self) -> list[bytes]:
        """All of them, in order."""
        return [key for key, _ in self.scan()]

    def look_up(self, keys: Sequence[bytes]) -> list[Record]:
        """The records that have these keys."""
        found = []
        for key in keys:
            with closing(self.scan(key)) as records:
                if (record := next(records, None)) is None or record[0] != key:
                    raise DataError(f"The {self.describe(key)} has been removed.")
            found.append(record)
        return found

    def describe(self, key: bytes) -> str:
        return f"record {key.decode(errors='backslashreplace')!r} of {self.path}"

    def emptiness(self) -> DataError:
        return DataError(f"The database {self.path} holds no records.")

    def _cycle(self, start: bytes) -> Records:
        yield from self.scan(start)
        while True:
            with closing(self.scan()) as records:
                if (first := next(records, None)) is None:
                    raise self.emptiness()
                yield first
                yield from records


def cut_short(path: str, size: int, needed: int) -> DataError:
    return DataError(f"The LMDB {path} is cut short: it has {size} of {needed} bytes.")


def near_record(key: bytes) -> str:
    """Says where reading a database went wrong, if it had got as far as a key."""
    return f" at or after record {key[:80].decode(errors='backslashreplace')!r}" if key else ""
