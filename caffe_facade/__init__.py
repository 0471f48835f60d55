"""Caffe for today's machines: its prototxt files, weights and scripts, on the CPU and CUDA."""

from caffe_facade import errors, pycuda_util
from caffe_facade.backends.cuda import skcuda_hook as _skcuda_hook
from caffe_facade.blob import Blob
from caffe_facade.errors import CaffeError
from caffe_facade.layer_types import layer_type_list
from caffe_facade.net import Net
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN
from caffe_facade.pycuda_util import cublas_handle, get_blocks, get_cuda_num_threads
from caffe_facade.rng import set_random_seed
from caffe_facade.runtime import (
    check_mode_cpu,
    check_mode_gpu,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
)
from caffe_facade.solvers import SGDSolver, Solver, get_solver

__version__ = "1.0.0"
__all__ = [
    "TEST",
    "TRAIN",
    "Blob",
    "CaffeError",
    "Net",
    "SGDSolver",
    "Solver",
    "check_mode_cpu",
    "check_mode_gpu",
    "cublas_handle",
    "errors",
    "get_blocks",
    "get_cuda_num_threads",
    "get_solver",
    "layer_type_list",
    "pycuda_util",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_precision",
    "set_random_seed",
]

_skcuda_hook.install()
