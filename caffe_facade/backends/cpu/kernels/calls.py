"""Kernels that call others, so that several need only one launch.

`calls` has a row for each: its address, where in `words` its arguments begin, and its first task.
"""

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import Floats, Ints, entries_from
from caffe_facade.backends.cpu.kernels.runner import call_kernel

_FIELDS = 3


@Kernel
def in_turn(task: int, scratch: Floats, calls: Ints, count: int, words: Ints) -> None:
    """A task is the task of that number of every kernel."""
    for row in range(0, count * _FIELDS, _FIELDS):
        call_kernel(calls[row], task, scratch, entries_from(words, calls[row + 1]))


@Kernel
def side_by_side(task: int, scratch: Floats, calls: Ints, count: int, words: Ints) -> None:
    """The tasks are those of all kernels, laid end to end."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        if calls[middle * _FIELDS + 2] <= task:
            low = middle
        else:
            high = middle
    call = entries_from(calls, low * _FIELDS)
    call_kernel(call[0], task - call[2], scratch, entries_from(words, call[1]))
