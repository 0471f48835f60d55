"""What scripts take from pycaffe's extension module."""

from caffe_facade.blob import Blob
from caffe_facade.blob.lists import BlobVec
from caffe_facade.layer_types import layer_type_list
from caffe_facade.layer_types.python import Layer
from caffe_facade.net import Net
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
