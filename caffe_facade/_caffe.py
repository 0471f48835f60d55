"""What scripts take from pycaffe's extension module."""

from importlib import import_module
from time import perf_counter

from caffe_facade import runtime
from caffe_facade.blob import Blob
from caffe_facade.blob.lists import BlobVec
from caffe_facade.layer_types import layer_type_list
from caffe_facade.layer_types.python import Layer
from caffe_facade.net import Net
from caffe_facade.proto.caffe_pb2 import LayerParameter, SolverParameter  # noqa: F401
from caffe_facade.ranks import (
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from caffe_facade.rng import set_random_seed
from caffe_facade.runtime import set_device, set_mode_cpu, set_mode_gpu
from caffe_facade.solvers import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)
from caffe_facade.util.glog import info as log
from caffe_facade.util.glog import init_log

__all__ = [
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "Layer",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "get_solver",
    "layer_type_list",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
]
__all__ += [
    "BoolVec", "DtypeVec", "IntVec", "LayerVec", "NetVec", "RawBlobVec",
    "StringVec", "Timer", "init_log", "log", "set_multiprocess",
    "set_random_seed", "set_solver_count", "set_solver_rank", "solver_count", "solver_rank",
]  # fmt: skip
__version__ = "1.0.0"  # The release of Caffe whose interface this is.

# pycaffe wraps a C++ vector of each kind. Here they are plain lists.
BoolVec = DtypeVec = IntVec = LayerVec = NetVec = RawBlobVec = StringVec = list


def __getattr__(name: str) -> object:
    if name in ("NCCL", "has_nccl"):  # Few scripts need these, so they are imported on first use.
        return getattr(import_module("caffe_facade.distributed"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class Timer:
    """Measures wall time. In GPU mode it waits for the device at both ends."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Begin, unless it is running already."""
        if self._started is None:
            runtime.active_device().synchronize()
            self._started = perf_counter()

    def stop(self) -> None:
        """End, if it is running."""
        if self._started is not None:
            runtime.active_device().synchronize()
            self._seconds, self._started = perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The milliseconds between the latest start and stop. Reading them stops the timer."""
        self.stop()
        return 1000 * self._seconds
