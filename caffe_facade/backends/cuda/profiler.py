"""Times each kernel and library call on the GPU, between events."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import NamedTuple

from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.streams import Event, Step


class KernelTime(NamedTuple):
    name: str
    milliseconds: float


_times: ContextVar[list[KernelTime] | None] = ContextVar("caffe_facade.times", default=None)


@contextmanager
def kernel_times() -> Iterator[list[KernelTime]]:
    """Collects the times of what this thread runs in the block, which uses no CUDA graph.

    The GPU may wait for the host between two events, so a tiny kernel's time is an upper bound.
    """
    times: list[KernelTime] = []
    token = _times.set(times)
    try:
        yield times
    finally:
        _times.reset(token)


def is_on() -> bool:
    return _times.get() is not None


def run_timed(context: Context, names: Sequence[str], steps: Sequence[Step]) -> None:
    """The context must be current."""
    events = [Event(context, timed=True) for _ in range(len(steps) + 1)]
    events[0].record(context.stream)
    for step, after in zip(steps, events[1:], strict=True):
        step(context.stream)
        after.record(context.stream)
    events[-1].wait()
    if (times := _times.get()) is not None:
        times += map(KernelTime, names, (b.milliseconds_since(a) for a, b in pairwise(events)))
