"""Commits the fault that a sanitizer's tool should find, to show that the tool is at work."""

import sys

import numpy as np

from tests.gpu.check.records import emit
from tests.gpusim.client import CudaError, allocate, download, launch, load, own_context, upload

SOURCE = """
extern "C" __global__ void planted(const float* x, float* out, int index) {
  out[index] = x[0];
}
"""


def commit_fault(tool: str) -> bool:
    """Returns whether it showed with no sanitizer's help, as it does on the simulator."""
    # For memcheck, a write past the end. For initcheck, a read of memory that nothing wrote.
    x, index = (upload([1]), 1) if tool == "memcheck" else (allocate(1), 0)
    out = upload([0])
    launch(load(SOURCE, "-lineinfo"), "planted", x, out, np.int32(index))
    try:
        return bool(np.isnan(download(out, 1)[0]))
    except CudaError:
        return True


if __name__ == "__main__":
    with own_context():
        emit(showed=commit_fault(sys.argv[1]))
