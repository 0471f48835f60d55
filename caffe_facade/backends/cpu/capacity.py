"""Tells beforehand that the host's memory cannot suffice.

Linux grants memory that it does not have, and kills the process that goes on to use it. Only what
is sure to end so is refused here: memory that other processes hold counts as free.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from caffe_facade.errors import HostMemoryError

_LEAST_CHECKED = 2**26  # Less is not worth reading several files for.
_ROOT = Path("/")


def require_room(size: int) -> None:
    """Raise if the process could never fill `size` more bytes."""
    if size >= _LEAST_CHECKED and (room := _room()) is not None and size > room:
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
    """Those of the process's control groups, of version 1 or 2, and of the groups above them."""
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            mount, path = _ROOT / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in path, *path.parents:
                with suppress(OSError, ValueError):  # A group with no limit says "max".
                    yield int((mount / folder / name).read_text())
