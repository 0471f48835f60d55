"""What a worker asks of a server. A request is pickled, and its numbers follow it as they are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from caffe_facade.distributed.comm.buffers import chunks
from caffe_facade.distributed.comm.mpi import MpiComm, Request
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import SolverParameter

HEADER, _NUMBERS = 0, 1  # Tags.
_UPDATE_FIELDS = (
    "type", "regularization_type", "weight_decay", "clip_gradients", "iter_size", "momentum",
    "momentum2", "rms_decay", "delta",
)  # fmt: skip


def update_settings(options: SolverParameter) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _UPDATE_FIELDS}


def start_sending(link: MpiComm, values: HostArray, rank: int) -> list[Request]:
    return [link.Isend(chunk, rank, _NUMBERS) for chunk in chunks(values)]


def start_receiving(link: MpiComm, values: HostArray, rank: int) -> list[Request]:
    return [link.Irecv(chunk, rank, _NUMBERS) for chunk in chunks(values)]


class Piece(NamedTuple):
    """The part of a parameter that lies in a shard."""

    size: int
    lr_mult: float
    decay_mult: float


@dataclass
class Load:
    """Hold these from now on. Their weights follow, and then each slot of their history."""

    settings: dict[str, Any]
    pieces: list[Piece]
    history_slots: int


@dataclass
class Push:
    """Gradients follow. Answer with weights that lack at most `staleness` of the steps so far."""

    settings: dict[str, Any]
    iteration: int
    rate: float
    staleness: int


@dataclass
class Apply:
    """Gradients follow, for an update of their own. Answer with the weights.

    Do so once this worker is at most `staleness` steps ahead of the slowest, or with None at once.
    """

    settings: dict[str, Any]
    iteration: int
    rate: float
    staleness: int | None
    squares: float  # Of all shards' gradients, for clipping.


@dataclass
class Average:
    """Weights follow. Answer with the mean of all workers'."""


@dataclass
class Exchange:
    """Weights follow. Move the centre towards them by `rate`, and answer with that move."""

    rate: float


@dataclass
class Fetch:
    """Answer with the weights, or with a slot of the history."""

    slot: int | None = None


@dataclass
class Close:
    """This worker has finished."""


Message = Load | Push | Apply | Average | Exchange | Fetch | Close
