"""Training on several processes and machines, over MPI and NCCL."""

from caffe_facade.distributed.communicator import Communicator, create_communicator
from caffe_facade.distributed.nccl_callback import NCCL, has_nccl
from caffe_facade.distributed.solvers import finish, multi_node_solver, synchronized

__all__ = [
    "NCCL",
    "Communicator",
    "create_communicator",
    "finish",
    "has_nccl",
    "multi_node_solver",
    "synchronized",
]
