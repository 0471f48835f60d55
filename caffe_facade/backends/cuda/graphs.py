"""CUDA graphs: many launches captured once, and then queued by one call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.driver import call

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
