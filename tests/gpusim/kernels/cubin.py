"""Reads a cubin's kernels, and carries the source from which it was compiled.

A simulated cubin is a real one with its source and END appended. The padding of the ELF
identification holds MARK and the source's offset. host/image.cpp keeps to the same layout.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

MARK_AT, MARK, END = 9, b"SIM", b"\0gpusim\0"

# Tags of the records in the .nv.info sections, as `cuobjdump -elf` shows them.
LAUNCH_BOUNDS, PARAMETER, REGISTER_COUNT = 0x05, 0x17, 0x2F
SIZED_RECORD = 4
ENTRY_POINT = 0x10
RESERVED_SHARED_BYTES = 1024  # From sm_90 on, counted in the section of a kernel that has any.


class Kernel(NamedTuple):
    name: str
    max_threads: int
    registers: int
    shared_bytes: int
    parameters: list[tuple[int, int]]  # The offset and size of each.


def attach_source(cubin: bytes, source: str) -> bytes:
    mark = MARK + struct.pack("<I", len(cubin))
    return cubin[:MARK_AT] + mark + cubin[MARK_AT + len(mark) :] + source.encode() + END


def attached_source(image: bytes) -> str:
    (offset,) = struct.unpack_from("<I", image, MARK_AT + len(MARK))
    return image[offset : -len(END)].decode(errors="replace")


def read_kernels(image: bytes) -> list[Kernel]:
    sections = _sections(image)

    def contents(name: str) -> bytes:
        offset, size = sections.get(name, (0, 0))
        return image[offset : offset + size]

    registers = dict(
        struct.unpack("<II", r) for r in _records(contents(".nv.info"), REGISTER_COUNT)
    )
    kernels = []
    for index, (name_at, flags) in enumerate(struct.iter_unpack("<IxB18x", contents(".symtab"))):
        if not flags & ENTRY_POINT:
            continue
        name = _string(contents(".strtab"), name_at)
        info = contents(f".nv.info.{name}")
        bounds = [struct.unpack("<III", record) for record in _records(info, LAUNCH_BOUNDS)]
        slots = sorted(struct.unpack("<4xHHI", record) for record in _records(info, PARAMETER))
        _, shared_bytes = sections.get(f".nv.shared.{name}", (0, 0))
        kernels.append(
            Kernel(
                name,
                max_threads=min((x * y * z for x, y, z in bounds), default=1024),
                registers=registers[index],
                shared_bytes=max(shared_bytes - RESERVED_SHARED_BYTES, 0),
                parameters=[(offset, packed >> 18) for _, offset, packed in slots],
            )
        )
    return kernels


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _sections(image: bytes) -> dict[str, tuple[int, int]]:
    start, stride, count, names_index = struct.unpack_from("<Q10xHHH", image, 40)
    headers = [struct.unpack_from("<I20xQQ", image, start + i * stride) for i in range(count)]
    names_at = headers[names_index][1]
    return {_string(image, names_at + name): (offset, size) for name, offset, size in headers}


def _records(info: bytes, wanted: int) -> Iterator[bytes]:
    position = 0
    while position < len(info):
        kind, tag, size = struct.unpack_from("<BBH", info, position)
        position += 4
        if kind == SIZED_RECORD:
            if tag == wanted:
                yield info[position : position + size]
            position += size
