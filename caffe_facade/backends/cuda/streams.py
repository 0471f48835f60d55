"""CUDA events, streams and graphs. Methods expect the context to be current."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.driver import call


class Event:
    def __init__(self, context: Context, timed: bool = False) -> None:
        flags = 0 if timed else driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = call("cuEventCreate", flags)
        destroy = functools.partial(call, "cuEventDestroy", self.handle)
        context.release_with(self, destroy, wait=False)

    def record(self, stream: Any) -> None:
        call("cuEventRecord", self.handle, stream)

    def hold_back(self, stream: Any) -> None:
        """Make `stream` wait for the latest `record`. A later one does not move that wait."""
        call("cuStreamWaitEvent", stream, self.handle, 0)

    def wait(self) -> None:
        call("cuEventSynchronize", self.handle)

    def milliseconds_since(self, earlier: "Event") -> float:
        """Both are timed, and have been reached."""
        return float(call("cuEventElapsedTime", earlier.handle, self.handle))


class SideStream:
    """A stream that is ordered with the runtime's only by `fork` and `join`."""

    def __init__(self, context: Context) -> None:
        self._main = context.stream
        self.handle = call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        destroy = functools.partial(call, "cuStreamDestroy", self.handle)
        context.release_with(self, destroy, wait=False)
        self._forked, self._joined = Event(context), Event(context)

    def fork(self) -> None:
        """Put this stream's later work after all that the runtime has queued."""
        self._forked.record(self._main)
        self._forked.hold_back(self.handle)

    def join(self) -> None:
        """Put the runtime's later work after all that this stream has queued."""
        self._joined.record(self.handle)
        self._joined.hold_back(self._main)

    def is_idle(self) -> bool:
        (status,) = driver.api().cuStreamQuery(self.handle)
        if status and status != driver.api().CUresult.CUDA_ERROR_NOT_READY:
            raise driver.failure("cuStreamQuery", status)
        return not status


# Queues work on a stream, with the context current. It never allocates, frees or waits.
Step = Callable[[Any], None]


class Graph:
    """Its methods expect the context to be current, and `Context.kept_quiet` around its making."""

    def __init__(self, context: Context, steps: Sequence[Step]) -> None:
        graph = _capture(context.capture_stream, steps)
        try:
            self._executable = call("cuGraphInstantiate", graph, 0)
        finally:
            driver.api().cuGraphDestroy(graph)
        destroy = functools.partial(call, "cuGraphExecDestroy", self._executable)
        context.release_with(self, destroy, wait=False)

    def launch(self, stream: Any) -> None:
        call("cuGraphLaunch", self._executable, stream)


def _capture(stream: Any, steps: Sequence[Step]) -> Any:
    api = driver.api()
    # In this mode, other threads may go on allocating and copying.
    call(
        "cuStreamBeginCapture", stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    )
    try:
        for step in steps:
            step(stream)
    except BaseException:
        status, unfinished = api.cuStreamEndCapture(stream)
        if not status:
            api.cuGraphDestroy(unfinished)
        raise
    return call("cuStreamEndCapture", stream)
