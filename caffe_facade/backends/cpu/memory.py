"""Allocates host arrays, and tells beforehand when the memory cannot suffice."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from caffe_facade.backends.cpu.cgroups import groups
from caffe_facade.errors import HostMemoryError
from caffe_facade.ops.protocol import FLOAT_BYTES, HostArray

_MIN_CHECKED = 2**26  # Less is not worth reading several files for.
_ROOT = Path("/")


def require_room(size: int) -> None:
    """Raise if the process could never fill `size` more bytes.

    Linux grants memory that it does not have, and kills the process that goes on to use it. Only
    what is sure to end so is refused here: memory that other processes hold counts as free.
    """
    if size >= _MIN_CHECKED and (room := _room()) is not None and size > room:
        raise shortage(size, f", and at most {room / 2**20:.1f} MiB are left")


def shortage(size: int, detail: str = "") -> HostMemoryError:
    return HostMemoryError(
        f"the host is out of memory: {size / 2**20:.1f} MiB more are needed{detail}. "
        "Try a smaller batch with iter_size, or a smaller net."
    )


def _room() -> int | None:
    """None where the system does not say."""
    try:
        machine, own = _sizes_in("proc/meminfo"), _sizes_in("proc/self/status")
        capacity = min([machine["MemTotal"], *_container_limits()]) + machine["SwapTotal"]
        return max(0, capacity - own["RssAnon"] - own["VmSwap"])
    except (OSError, KeyError, ValueError):
        return None


def _sizes_in(name: str) -> dict[str, int]:
    rows = (line.split() for line in (_ROOT / name).read_text(errors="replace").splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[2:] == ["kB"]}


def _container_limits() -> Iterator[int]:
    for folder, version in groups("memory", _ROOT):
        name = "memory.max" if version == 2 else "memory.limit_in_bytes"
        with suppress(OSError, ValueError):  # A group with no limit says "max".
            yield int((folder / name).read_text())


LINE_FLOATS = 16  # In a cache line.


def aligned_zeros(count: int) -> HostArray:
    """It starts on a cache line, so that no vector access straddles two."""
    require_room(count * FLOAT_BYTES)
    try:
        block = np.zeros(count + LINE_FLOATS, np.float32)
    except MemoryError:
        raise shortage(count * FLOAT_BYTES) from None
    skip = -block.ctypes.data // FLOAT_BYTES % LINE_FLOATS
    return block[skip : skip + count]


def whole_lines(count: int) -> int:
    """Round a number of floats up to whole cache lines."""
    return count + -count % LINE_FLOATS


def odd_lines(count: int) -> int:
    """A step by which many arrays can follow one another without competing for cache sets."""
    return (whole_lines(count) // LINE_FLOATS | 1) * LINE_FLOATS
