"""Caffe for today's machines: its prototxt files, weights and scripts, on the CPU and CUDA."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from caffe_facade import _caffe, errors, pycuda_util  # noqa: F401 (scripts reach for _caffe)
from caffe_facade._caffe import Timer
from caffe_facade.backends.cuda import skcuda_hook as _skcuda_hook
from caffe_facade.blob import Blob
from caffe_facade.errors import CaffeError
from caffe_facade.layer_types import layer_type_list
from caffe_facade.layer_types.python import Layer, register_layer
from caffe_facade.net import Net
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN
from caffe_facade.pycuda_util import cublas_handle, get_blocks, get_cuda_num_threads
from caffe_facade.ranks import (
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from caffe_facade.rng import set_random_seed
from caffe_facade.runtime import (
    check_mode_cpu,
    check_mode_gpu,
    current_device,
    device_count,
    gpu_available,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
    using_device,
)
from caffe_facade.solvers import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    AdamWSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)
from caffe_facade.user_code import forbid_python_layers
from caffe_facade.util.glog import info as log
from caffe_facade.util.glog import init_log

__version__ = "1.0.0"
__all__ = [
    "TEST", "TRAIN", "AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "AdamWSolver", "Blob",
    "CaffeError", "Layer", "NesterovSolver", "Net", "RMSPropSolver", "SGDSolver", "Solver", "Timer",
    "check_mode_cpu", "check_mode_gpu", "cublas_handle", "current_device", "device_count",
    "errors", "get_blocks", "get_cuda_num_threads", "get_solver", "gpu_available", "init_log",
    "layer_type_list", "log", "pycuda_util", "register_layer", "set_device", "set_mode_cpu",
    "set_mode_gpu", "set_multiprocess", "set_precision", "set_random_seed", "set_solver_count",
    "set_solver_rank", "solver_count", "solver_rank", "using_device",
]  # fmt: skip

# Imported on first use: these modules, and these names from them.
_LAZY_MODULES = (
    "classifier",
    "coord_map",
    "detector",
    "distributed",
    "draw",
    "folding",
    "io",
    "net_spec",
    "onnx_export",
    "pycaffe",
    "torch_export",
)
_LAZY_NAMES = {
    "Classifier": "classifier",
    "Detector": "detector",
    "export_onnx": "onnx_export",
    "export_torch": "torch_export",
    "fold": "folding",
    **dict.fromkeys(["NCCL", "has_nccl"], "distributed"),
    **dict.fromkeys(["NetSpec", "layers", "params", "to_proto"], "net_spec"),
}
# What `from caffe import *` brings in pycaffe.
__all__ += [
    "NCCL", "Classifier", "Detector", "NetSpec", "classifier", "detector", "has_nccl", "io",
    "layers", "net_spec", "params", "proto", "pycaffe", "to_proto",
]  # fmt: skip
__all__ += ["export_onnx", "export_torch", "fold", "forbid_python_layers"]

if _TYPE_CHECKING:
    from caffe_facade.classifier import Classifier
    from caffe_facade.detector import Detector
    from caffe_facade.distributed import NCCL, has_nccl
    from caffe_facade.folding import fold
    from caffe_facade.net_spec import NetSpec, layers, params, to_proto
    from caffe_facade.onnx_export import export_onnx
    from caffe_facade.torch_export import export_torch
else:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        if name in _LAZY_NAMES:
            return getattr(__getattr__(_LAZY_NAMES[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_MODULES, *_LAZY_NAMES})


_skcuda_hook.install()
