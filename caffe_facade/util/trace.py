"""Writes a timeline of what the process does, in the JSON format that Perfetto opens."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TextIO

from caffe_facade.errors import FileError
from caffe_facade.util import glog

MAX_EVENTS = 500_000  # About 60 MB, so that a long run does not fill the disk.
_NO_SPAN = nullcontext()


class _Timeline:
    def __init__(self, file: TextIO, rank: int | None, ranks: int) -> None:
        self.file, self._count, self._lock = file, 0, threading.Lock()
        self._process, self._limit = os.getpid() if rank is None else rank, MAX_EVENTS // ranks
        self._origin_ns = time.perf_counter_ns()
        if rank is not None:
            label = {"name": "process_name", "ph": "M", "args": {"name": f"rank {rank}"}}
            self.write(json.dumps({**label, "pid": rank}))

    def add(self, name: str, category: str, start_ns: int, stop_ns: int) -> None:
        times = {"ts": (start_ns - self._origin_ns) / 1000, "dur": (stop_ns - start_ns) / 1000}
        place = {"pid": self._process, "tid": threading.get_native_id()}
        with self._lock:
            if self._count < self._limit:
                self.write(json.dumps({"name": name, "cat": category, "ph": "X", **times, **place}))
                if self._count >= self._limit:
                    glog.warning(f"The trace {self.file.name} ends here, and the run goes on.")

    def write(self, events: str) -> None:
        self._count += 1
        try:
            self.file.write(f"{',' if self._count > 1 else ''}\n{events}")
        except OSError as error:  # Training matters more than its trace.
            self._count = self._limit
            glog.warning(f"Cannot write to the trace {self.file.name}: {error.strerror}.")


_timeline: _Timeline | None = None


@contextmanager
def recording_to(path: str | None, rank: int | None = None, ranks: int = 1) -> Iterator[None]:
    """Events are written as they come. The format lets a killed run's file be opened too.

    Times count from now. Ranks share the limit on events, so that one file can `include` them all.
    """
    global _timeline
    if not path:
        yield
        return
    try:
        file = open(path, "w", encoding="utf-8", buffering=1)  # noqa: SIM115
        file.write("[")
    except OSError as error:
        raise FileError(f"Cannot write the trace {path}: {error.strerror}.") from None
    _timeline = _Timeline(file, rank, ranks)
    try:
        yield
    finally:
        _timeline = None
        try:
            with file:
                file.write("\n]\n")
        except OSError as error:
            glog.warning(f"Cannot finish the trace {path}: {error.strerror}.")


def include(other: str) -> None:
    """Add the events of another process's finished trace."""
    if _timeline and other.endswith("]\n"):
        _timeline.write(other.strip("[]\n"))


def is_on() -> bool:
    return _timeline is not None


def span(name: str, category: str) -> AbstractContextManager[None]:
    """Shows the block in the timeline, if one is being written."""
    return _span(_timeline, name, category) if _timeline else _NO_SPAN


@contextmanager
def _span(timeline: _Timeline, name: str, category: str) -> Iterator[None]:
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        timeline.add(name, category, start, time.perf_counter_ns())
