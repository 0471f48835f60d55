"""What a test may ask of the simulated GPU. See README.md."""

import ctypes
import os
from dataclasses import astuple, dataclass, fields


@dataclass(frozen=True)
class Counters:
    """Totals for this process, over all devices. Work counts when it is queued, not captured."""

    inits: int
    launches: int
    blas_calls: int
    memsets: int
    syncs: int  # Waits for a context, stream or event, and copies and dot products that block.
    allocations: int  # This and the next two leave pinned memory out.
    frees: int
    live_bytes: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_on_device: int  # Copied from device memory to device memory.
    nvrtc_compiles: int
    cudnn_calls: int  # Convolutions only.
    captures: int
    graph_launches: int
    graph_nodes: int  # The kernels and library calls that those launches held.
    live_graphs: int  # Executable or not.

    def __sub__(self, earlier: "Counters") -> "Counters":
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        return Counters(*(now - before for now, before in pairs))


def active() -> bool:
    """Whether this process was started under `tests/gpusim/run`."""
    return os.environ.get("GPUSIM") == "1"


def counters() -> Counters:
    """Reading them neither initialises CUDA nor runs queued work."""
    if not active():
        raise RuntimeError("Only the simulator has counters; use tests/gpusim/run.")
    values = (ctypes.c_int64 * len(fields(Counters)))()
    ctypes.CDLL("libgpusim.so").gpusim_read_counters(values)
    return Counters(*values)
