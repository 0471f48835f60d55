"""One timeline for all the ranks of a job."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.comm.waiting import Activity, pulse, wait, wait_until
from caffe_facade.util import trace


@contextmanager
def tracing(path: str | None, comm: Group, is_whole: Callable[[], bool]) -> Iterator[None]:
    """Each rank writes its own file. In the end rank 0's gets all events, if no rank has died."""
    if not path:
        yield
        return
    stem, extension = os.path.splitext(path)
    own = f"{stem}.rank{comm.rank}{extension}" if comm.rank else path
    link = comm.duplicate()
    comm.barrier()  # Hosts' clocks differ, so each counts from here.
    with trace.recording_to(own, comm.rank, comm.size):
        yield
        for _ in range(1, comm.size) if comm.rank == 0 and is_whole() else ():
            wait_until(link.Iprobe, Activity.IDLE)
            trace.include(link.recv())
            pulse.beat()
    if comm.rank and is_whole():
        wait([link.isend(Path(own).read_text(encoding="utf-8"), 0)])
