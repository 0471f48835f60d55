"""A parameter server: one shard of the weights, and the solver's state for it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.buffers import Buffer, buffer_on
from caffe_facade.distributed.comm.waiting import Activity, wait, wait_until
from caffe_facade.distributed.parameter_server import messages
from caffe_facade.distributed.parameter_server.messages import (
    Apply,
    Average,
    Close,
    Exchange,
    Fetch,
    Load,
    Message,
    Push,
)
from caffe_facade.engine.faults import FaultLog
from caffe_facade.engine.plan_cache import DeviceContext
from caffe_facade.net.parameters import Parameter
from caffe_facade.proto.caffe_pb2 import ParamSpec, SolverParameter
from caffe_facade.runtime import Mode
from caffe_facade.solvers.updater import Updater
from caffe_facade.util import trace


class Server:
    """The workers are the first ranks of `link`. `peers` holds the servers alone."""

    def __init__(self, link: mpi.MpiComm, peers: mpi.MpiComm, mode: Mode) -> None:
        self._context, self._device = DeviceContext(), mode.device
        self._context.move(mode)
        self._inbox: Buffer
        self._outbox: Buffer
        self._squares = np.zeros(1)
        self._knows_squares = False  # Whether the workers sum them, over all shards.
        self._connect(link, peers)

    def rejoin(self, link: mpi.MpiComm, peers: mpi.MpiComm) -> None:
        """Serve fewer workers. It keeps its weights and history, and forgets all requests."""
        self._abandoned = self._inbox, self._outbox  # MPI may yet use them.
        self._inbox, self._outbox = self._new_buffer(), self._new_buffer()
        self._connect(link, peers)

    def serve(self) -> None:
        """Until all workers have closed."""
        while self._serving:
            worker, message = self._next_request()
            with trace.span(f"{type(message).__name__} from rank {worker}", "server"):
                self._handle(worker, message)

    def _connect(self, link: mpi.MpiComm, peers: mpi.MpiComm) -> None:
        self._link, self._peers, self._workers = link, peers, link.size - peers.size
        self._serving = set(range(self._workers))
        self._arrived: dict[int, Message] = {}  # Requests that wait for every worker's.

    def _handle(self, worker: int, message: Message) -> None:
        match message:
            case Load():
                self._load(worker, message)
            case Push(staleness=0) | Average():
                self._arrived[worker] = message
                if len(self._arrived) == self._workers:
                    self._serve_all_together()
            case Push():
                self._push(worker, message)
                self._answer_pushes(message.staleness)
            case Apply():
                self._apply(worker, message)
                self._answer_pushes(math.inf if message.staleness is None else message.staleness)
            case Exchange(rate):
                self._exchange(worker, rate)
            case Fetch(slot):
                self._answer([worker], self._packed(self._state(slot)))
            case Close():
                self._serving.remove(worker)

    def _next_request(self) -> tuple[int, Message]:
        status = mpi.api().Status()
        wait_until(lambda: self._link.Iprobe(tag=messages.HEADER, status=status), Activity.IDLE)
        return status.source, self._link.recv(source=status.source, tag=messages.HEADER)

    def _load(self, worker: int, load: Load) -> None:
        # All of it arrives before anything is replaced, in case the worker dies meanwhile.
        self._inbox = buffer_on(self._device, sum(piece.size for piece in load.pieces))
        states = [self._new_buffer() for _ in range(1 + load.history_slots)]
        for state in states:
            self._receive(worker).scatter([state.tensor])
        self._parameters = [
            Parameter(Blob([size]), ParamSpec(lr_mult=lr_mult, decay_mult=decay_mult), "shard")
            for size, lr_mult, decay_mult in load.pieces
        ]
        self._options, faults = SolverParameter(**load.settings), FaultLog("shard")
        self._updater = Updater(
            self._options, self._parameters, faults, self._context, self._sum_over_shards
        )
        self._outbox = self._new_buffer()
        for slot, state in zip([None, *range(load.history_slots)], states, strict=True):
            state.scatter(self._state(slot))
        self._pushed, self._applied = [0] * self._workers, 0  # Steps since this load.
        self._sums: dict[int, Buffer] = {}  # Of the steps that some workers have pushed.
        self._spare_sums: list[Buffer] = []
        self._unanswered: set[int] = set()
        self._answer([worker], None)

    def _serve_all_together(self) -> None:
        """In the order of the ranks, so that rounding does not depend on who came first."""
        arrived, self._arrived = sorted(self._arrived.items()), {}
        for worker, message in arrived:
            if isinstance(message, Push):
                self._push(worker, message)
            else:
                self._add(worker, self._outbox, is_first=worker == 0)
        if self._unanswered:
            self._answer_pushes(staleness=0)
        else:
            self._outbox.scale(1 / self._workers)
            self._answer(range(self._workers), self._outbox)

    def _push(self, worker: int, push: Push) -> None:
        step = self._pushed[worker]
        self._pushed[worker] += 1
        if is_first := step not in self._sums:
            self._sums[step] = self._spare_sums.pop() if self._spare_sums else self._new_buffer()
        self._add(worker, self._sums[step], is_first)
        self._unanswered.add(worker)
        if min(self._pushed) > self._applied:
            self._update(self._sums.pop(step), push)

    def _update(self, total: Buffer, push: Push) -> None:
        total.scale(1 / self._workers)
        total.scatter([parameter.blob.grads for parameter in self._parameters])
        self._spare_sums.append(total)
        self._follow(push.settings)
        self._updater.compute(push.iteration, push.rate, and_apply=True)
        self._applied += 1

    def _apply(self, worker: int, request: Apply) -> None:
        self._receive(worker).scatter([parameter.blob.grads for parameter in self._parameters])
        self._follow(request.settings)
        self._squares[0], self._knows_squares = request.squares, True
        # Adam corrects its moments by the number of updates, of which each worker makes one a step.
        updates = request.iteration * self._workers + sum(self._pushed) % self._workers
        # The workers' updates then add up to one synchronous step. At the full rate, stale
        # gradients and momentum make even LeNet diverge on four workers.
        self._updater.compute(updates, request.rate / self._workers, and_apply=True)
        self._pushed[worker] += 1
        self._applied = min(self._pushed)
        self._unanswered.add(worker)

    def _answer_pushes(self, staleness: float) -> None:
        due = [w for w in self._unanswered if self._pushed[w] - self._applied <= staleness]
        if due:
            self._unanswered.difference_update(due)
            self._answer(due, self._packed(self._state(None)))

    def _exchange(self, worker: int, rate: float) -> None:
        move, centre = self._receive(worker), self._state(None)
        self._packed(centre).add_to([move.tensor], -1.0)
        move.scale(rate)
        move.add_to(centre)
        self._answer([worker], move)

    def _add(self, worker: int, total: Buffer, is_first: bool) -> None:
        term = self._receive(worker)
        (term.scatter if is_first else term.add_to)([total.tensor])

    def _receive(self, worker: int) -> Buffer:
        wait(messages.start_receiving(self._link, self._inbox.receiving(), worker))
        self._inbox.store()
        return self._inbox

    def _answer(self, workers: Sequence[int], numbers: Buffer | None) -> None:
        sending = [self._link.Isend(self._squares, worker, messages.HEADER) for worker in workers]
        if numbers:
            values = numbers.fetch()
            for worker in workers:
                sending += messages.start_sending(self._link, values, worker)
        wait(sending)

    def _state(self, slot: int | None) -> list[Tensor]:
        """The weights, or a slot of their history."""
        if slot is None:
            return [parameter.blob.values for parameter in self._parameters]
        return [self._updater.history_of(index)[slot] for index in range(len(self._parameters))]

    def _packed(self, tensors: Sequence[Tensor]) -> Buffer:
        self._outbox.gather(tensors)
        return self._outbox

    def _new_buffer(self) -> Buffer:
        return buffer_on(self._device, self._inbox.count)

    def _follow(self, settings: dict[str, Any]) -> None:
        """Scripts change `solver.param` as they go."""
        for name, value in settings.items():
            setattr(self._options, name, value)

    def _sum_over_shards(self, squares: float) -> float:
        if not self._knows_squares:
            self._squares[0] = squares if self._parameters else 0.0
            wait([self._peers.Iallreduce(mpi.api().IN_PLACE, self._squares)])
        return float(self._squares[0])
