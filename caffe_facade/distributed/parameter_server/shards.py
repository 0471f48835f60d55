"""A worker's view of the servers, which each hold an equal run of the trained parameters."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm.buffers import Buffer, buffer_on, offsets
from caffe_facade.distributed.comm.mpi import MpiComm, Request
from caffe_facade.distributed.comm.waiting import wait
from caffe_facade.distributed.parameter_server import messages
from caffe_facade.distributed.parameter_server.messages import Close, Load, Message, Piece
from caffe_facade.net.parameters import Parameter
from caffe_facade.ops.protocol import Device
from caffe_facade.proto.caffe_pb2 import SolverParameter


class Shards:
    """The servers are the last ranks of `link`."""

    def __init__(self, link: MpiComm, servers: int) -> None:
        self._link, self._servers = link, range(link.size - servers, link.size)
        self._runs: list[slice] = []  # For each server.
        self._outbox: Buffer | None = None
        self._inbox: Buffer | None = None
        self.squares = 0.0  # Of the gradient in the servers' latest update, if they clip.

    def over(self, link: MpiComm) -> "Shards":
        """The same servers with the same shards, through another link."""
        shards = Shards(link, len(self._servers))
        shards._runs = self._runs
        return shards

    def load(
        self,
        options: SolverParameter,
        parameters: Sequence[Parameter],
        device: Device,
        histories: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        """Cut the parameters into shards. Rank 0 gives the servers its own values."""
        if not self._servers:
            return
        weights = [parameter.blob.values for parameter in parameters]
        bounds, count = offsets(weights), len(self._servers)
        cuts = [bounds[-1] * shard // count for shard in range(count + 1)]
        self._runs = list(map(slice, cuts, cuts[1:]))
        if self._link.rank:
            return
        for server, run in zip(self._servers, self._runs, strict=True):
            sizes = [min(end, run.stop) - max(start, run.start) for start, end in pairwise(bounds)]
            pieces = [
                Piece(size, parameter.options.lr_mult, parameter.options.decay_mult)
                for size, parameter in zip(sizes, parameters, strict=True)
                if size > 0
            ]
            message = Load(messages.update_settings(options), pieces, len(histories))
            wait([self._start(message, server)])
        for tensors in weights, *histories:
            wait(self._start_sending(tensors, device))
        self._await_answers()

    def ask(self, message: Message, tensors: Sequence[Tensor] | None, device: Device) -> Buffer:
        """Send a request with the values of `tensors`, and return the servers' answers, joined."""
        requests = [] if tensors is None else self._start_sending(tensors, device)
        requests += [self._start(message, server) for server in self._servers]
        # Ready at once, or two servers could each be answering a worker that sends to the other.
        self._inbox = inbox = buffer_on(device, self._runs[-1].stop, self._inbox)
        for server, run in zip(self._servers, self._runs, strict=True):
            requests += messages.start_receiving(self._link, inbox.receiving()[run], server)
        wait(requests)
        self._await_answers()
        inbox.store()
        return inbox

    def close(self) -> None:
        wait(self._start(Close(), server) for server in self._servers)

    def _start(self, message: Message, server: int) -> Request:
        return self._link.isend(message, server, messages.HEADER)

    def _start_sending(self, tensors: Sequence[Tensor], device: Device) -> list[Request]:
        self._outbox = outbox = buffer_on(device, self._runs[-1].stop, self._outbox)
        outbox.gather(tensors)
        values, sending = outbox.fetch(), []
        for server, run in zip(self._servers, self._runs, strict=True):
            sending += messages.start_sending(self._link, values[run], server)
        return sending

    def _await_answers(self) -> None:
        squares = np.empty((len(self._servers), 1))
        pairs = zip(squares, self._servers, strict=True)
        wait(self._link.Irecv(answer, server, messages.HEADER) for answer, server in pairs)
        self.squares = float(squares[0, 0])
