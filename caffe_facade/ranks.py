"""This process's place among those that train together, as pycaffe's scripts state it."""

import operator

from caffe_facade.errors import UsageError
from caffe_facade.util import glog

_count, _rank = 1, 0


def solver_count() -> int:
    """The number of processes that train together."""
    return _count


def solver_rank() -> int:
    """This process's number among them, from 0."""
    return _rank


def set_solver_count(count: int) -> None:
    """Have the data layers of training nets that are built from now on read one part in `count`."""
    global _count
    if operator.index(count) < 1:
        raise UsageError(f"The solver count must be at least 1, not {count}.")
    _count = operator.index(count)


def set_solver_rank(rank: int) -> None:
    """Say which part. Only rank 0 logs, tests and snapshots."""
    global _rank
    if operator.index(rank) < 0:
        raise UsageError(f"The solver rank cannot be negative, but this one is {rank}.")
    _rank = operator.index(rank)
    glog.is_follower = _rank > 0


def set_multiprocess(enabled: bool) -> None:
    """Does nothing, as each rank is always a process."""


def check() -> None:
    if _rank >= _count:
        raise UsageError(f"The solver rank is {_rank}, but the solver count is only {_count}.")
