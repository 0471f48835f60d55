"""Caps on a trial's memory, so that a greedy mutant is refused and starves no other process."""

import resource
import sys
from pathlib import Path

from caffe_facade.backends.cuda import driver

SPARE_BYTES = 2**30
# NVIDIA's libraries load on first use, and unpack their kernels into the host's memory.
SPARE_BYTES_WITH_CUDA = 2**32


def cap_memory(device):
    if device == "cpu":
        _cap_host(resource.RLIMIT_AS, "VmSize", SPARE_BYTES)
        return
    # CUDA reserves far more addresses than it uses, so only writable private memory is counted.
    _cap_host(resource.RLIMIT_DATA, "VmData", SPARE_BYTES_WITH_CUDA)
    for allocator in ("cuMemAlloc", "cuMemHostAlloc"):
        _cap_each_call(allocator)


def _cap_host(limit, usage, spare):
    if sys.platform == "linux":
        words = Path("/proc/self/status").read_text().split()
        cap = int(words[words.index(f"{usage}:") + 1]) * 1024 + spare
        _, most = resource.getrlimit(limit)
        resource.setrlimit(limit, (cap if most < 0 else min(cap, most), most))


def _cap_each_call(allocator):
    """The driver has no limit for a process, so this answers as it would on a full card."""
    api = driver.api()
    allocate = getattr(api, allocator)

    def capped(size, *flags):
        if size > SPARE_BYTES:
            return api.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return allocate(size, *flags)

    setattr(api, allocator, capped)
