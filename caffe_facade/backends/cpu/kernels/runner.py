"""The loop in which each thread of a team takes a program's tasks, without the GIL."""

from typing import Any

from numba import int64, types

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    FLOATS,
    I64,
    INTS,
    Floats,
    Ints,
    emit_call_address,
    entries_from,
    primitive,
)

# A step is (kernel, index of its first argument, its first ticket); a last one closes the list.
STEP_FIELDS = 3
# The tickets taken and the tasks finished are counted on separate cache lines.
_FINISHED = 16
COUNTER_WORDS = 2 * _FINISHED
_SPINS_BEFORE_YIELDING = 2000


@primitive(int64(INTS))
def _increment(builder: Any, counter: Any) -> Any:
    return builder.atomic_rmw("add", counter, I64(1), "acq_rel")


@primitive(int64(INTS))
def _observe(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.void(int64, int64, FLOATS, INTS))
def _call_kernel(builder: Any, kernel: Any, task: Any, scratch: Any, arguments: Any) -> None:
    emit_call_address(builder, kernel, task, scratch, arguments)


@primitive(types.void(int64))
def _call(builder: Any, function: Any) -> None:
    emit_call_address(builder, function)


@Kernel
def take_tasks(
    member: int,
    scratch: Floats,
    steps: Ints,
    arguments: Ints,
    total: int,
    counters: Ints,
    give_way: int,
) -> None:
    """Tasks are numbered through all steps, and each waits for the steps before its own.

    Nobody waits for a *thread*, so one that is late or never comes delays nothing.
    """
    finished = entries_from(counters, _FINISHED)
    step = 0
    while True:
        ticket = _increment(counters)
        if ticket >= total and member != 0:
            return
        ticket = min(ticket, total)  # The caller waits at the closing step for all to finish.
        while steps[step + 2] < total and steps[step + STEP_FIELDS + 2] <= ticket:
            step += STEP_FIELDS
        first = steps[step + 2]
        spins = 0
        while _observe(finished) < first:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                _call(give_way)
        if ticket == total:
            return
        _call_kernel(steps[step], ticket - first, scratch, entries_from(arguments, steps[step + 1]))
        _increment(finished)
