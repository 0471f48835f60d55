"""Steps over a binary protobuf message's fields, and frames them, without copying their values."""

import os
from typing import BinaryIO, NamedTuple

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELDS = 50_000  # More than any net has layers, and soon stepped over.

Pieces = list[bytes | memoryview]  # A message, once they are joined.


class Fields(NamedTuple):
    tags: set[tuple[int, int]]  # Numbers and wire types, up to the first that is malformed.
    missing_bytes: int  # How far the last field reaches past the end.


def top_level(stream: BinaryIO) -> Fields:
    tags: set[tuple[int, int]] = set()
    size, offset = stream.seek(0, os.SEEK_END), 0
    for _ in range(_MAX_FIELDS):
        if offset >= size:
            break
        stream.seek(offset)
        try:
            number, wire_type = divmod(_varint(stream), 8)
            if not number or wire_type not in (VARINT, LENGTH_DELIMITED, *_FIXED_BYTES):
                break
            tags.add((number, wire_type))
            length = _FIXED_BYTES.get(wire_type) or _varint(stream)
        except EOFError:
            return Fields(tags, 1)
        except OverflowError:
            break
        offset = stream.tell() + (0 if wire_type == VARINT else length)
    return Fields(tags, max(0, offset - size))


def as_field(number: int, pieces: Pieces) -> Pieces:
    """A nested message or a packed array."""
    header = bytearray()
    for value in number << 3 | LENGTH_DELIMITED, sum(map(len, pieces)):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return [bytes(header), *pieces]


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise EOFError
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise OverflowError
