"""How many threads the CPU's work is spread over."""

import os

from caffe_facade.backends.cpu.cgroups import cpu_quota
from caffe_facade.errors import UsageError

MAX_THREADS = 1024


def thread_count() -> int:
    """How many threads a pass, or the reading of a batch, may use."""
    return min(MAX_THREADS, _wanted_threads())


def _wanted_threads() -> int:
    if chosen := os.environ.get("CAFFE_FACADE_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise UsageError(f"CAFFE_FACADE_THREADS is {chosen!r}, but must be a positive integer.")
        return int(chosen)
    # Job schedulers and launch scripts set this one, sometimes to a list.
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if openmp.isdecimal() and int(openmp) > 0:
        return int(openmp)
    return core_count()


def core_count() -> int:
    """How many cores the process can keep busy. Threads beyond its quota would be throttled."""
    cores, quota = len(usable_cores()), cpu_quota()
    return min(cores, quota.cores) if quota else cores


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
