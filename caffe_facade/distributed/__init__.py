"""Training on several processes and machines, over MPI and NCCL."""

from caffe_facade.distributed.comm.communicator import Communicator, create_communicator
from caffe_facade.distributed.nccl_callback import NCCL, has_nccl
from caffe_facade.distributed.placed.blobs import (
    PlacedBlob,
    Replicate,
    Shard,
    distribute,
    redistribute,
)
from caffe_facade.distributed.placed.datasets import scatter_dataset
from caffe_facade.distributed.placed.layers import PlacedLayer
from caffe_facade.distributed.solvers import finish, multi_node_solver, synchronized

__all__ = [
    "NCCL",
    "Communicator",
    "PlacedBlob",
    "PlacedLayer",
    "Replicate",
    "Shard",
    "create_communicator",
    "distribute",
    "finish",
    "has_nccl",
    "multi_node_solver",
    "redistribute",
    "scatter_dataset",
    "synchronized",
]
