"""Linux's control groups, by which containers and job schedulers limit a process."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class Quota(NamedTuple):
    cores: int  # Rounded up.
    group: tuple[int, int]  # Its device and inode: the same for all processes that share it.


@functools.cache
def cpu_quota() -> Quota | None:
    """The tightest one, if there is any."""
    return min(_quotas(), default=None)


def _quotas() -> Iterator[Quota]:
    for folder, version in groups("cpu", _ROOT):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # A group with no quota says "max", or -1.
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                status = folder.stat()
                yield Quota(-(-quota // period), (status.st_dev, status.st_ino))


def groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folders of the process's groups, each with its version, which is 1 or 2.

    The groups above the process's own are among them, since their limits count too.
    """
    for line in _lines(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        version = 1 if controllers else 2
        if version == 1 and controller not in controllers.split(","):
            continue
        for mount, top in _mounts(controller, version, root).items():
            # A container may be told its group's full name, yet have only that group mounted.
            is_inside = (path := PurePosixPath(group)).is_relative_to(top)
            path = path.relative_to(top) if is_inside else PurePosixPath()
            for folder in path, *path.parents:
                yield root / mount.lstrip("/") / folder, version


def _mounts(controller: str, version: int, root: Path) -> dict[str, str]:
    """Where the hierarchy is mounted, and which group is at the top there."""
    mounts = {"/sys/fs/cgroup" if version == 2 else f"/sys/fs/cgroup/{controller}": "/"}
    for line in _lines(root / "proc/self/mountinfo"):
        match [part.split() for part in line.split(" - ")]:
            case [[_, _, _, top, mount, *_], [kind, *_, options]]:
                has_controller = kind == "cgroup" and controller in options.split(",")
                if kind == "cgroup2" if version == 2 else has_controller:
                    mounts[mount] = top
    return mounts


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
