"""What a training rank does under any strategy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed import parameters
from caffe_facade.distributed.comm import mpi, waiting
from caffe_facade.distributed.comm.buffers import buffer_on, offsets
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.comm.waiting import pulse
from caffe_facade.distributed.options import StrategyOptions
from caffe_facade.distributed.parameter_server.shards import Shards
from caffe_facade.net.parameters import Parameter, distinct
from caffe_facade.net.sharding import can_shard, order_keys, shard_sources
from caffe_facade.ops.protocol import Device
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.state import TrainingState
from caffe_facade.solvers.strategy import Strategy

_EFFECTS = (Effect.STOP, Effect.SNAPSHOT)
_NOTHING = np.empty(0, np.uint8)


class Agreement:
    """Has all workers obey a signal to rank 0 after the same iteration, at no cost until one comes.

    Rank 0 calls a vote. Each worker answers, at its next safe point or while it waits for the
    others, with the number of the first safe point that it has not passed. The highest counts.
    """

    def __init__(self, comm: mpi.MpiComm) -> None:
        self._mpi = comm
        self.wishes: list[Effect] = []
        self._passed = 0
        self._calls: list[mpi.Request] = []
        self._vote: mpi.Request = None
        self._ballot = np.zeros(1 + len(_EFFECTS), np.int64)
        waiting.listeners.append(self._listen)

    def at_safe_point(self) -> set[Effect]:
        """What all workers do here."""
        if self._mpi.rank == 0 and self.wishes and self._vote is None:
            wishes, self.wishes = self.wishes, []
            self._calls = [self._mpi.Isend(_NOTHING, rank) for rank in range(1, self._mpi.size)]
            self._answer(wishes)
        self._listen()
        self._passed += 1
        if self._vote is None:
            return set()
        waiting.wait([*self._calls, self._vote])
        point, *chosen = self._ballot
        if self._passed < point:
            return set()
        self._vote = None
        return {effect for effect, wanted in zip(_EFFECTS, chosen, strict=True) if wanted}

    def close(self) -> None:
        waiting.listeners.remove(self._listen)

    def _listen(self) -> None:
        if self._vote is None and self._mpi.rank and self._mpi.Iprobe(0):
            self._mpi.Recv(_NOTHING, 0)
            self._answer([])

    def _answer(self, wishes: list[Effect]) -> None:
        self._ballot[...] = [self._passed + 1, *(effect in wishes for effect in _EFFECTS)]
        self._vote = self._mpi.Iallreduce(mpi.api().IN_PLACE, self._ballot, mpi.api().MAX)


Item = TypeVar("Item")


class Worker(Strategy):
    """`comm` holds the workers alone. `shards` reaches the servers, of which there may be none."""

    def __init__(
        self, state: TrainingState, comm: Group, options: StrategyOptions, shards: Shards
    ) -> None:
        super().__init__(state.executor, state.updater)
        self.leads, self.rank = comm.rank == 0, comm.rank
        self._state, self._comm, self._options, self._shards = state, comm, options, shards
        self._agreement = Agreement(comm.duplicate())
        tests = (tester.graph for tester in state.test_executors)
        self._sharded_tests = [graph for graph in tests if can_shard(graph.nodes)]
        self._in_consensus = False

    def join(self) -> None:
        parameters.require_same_options(self.gather(parameters.common_options(self._state.options)))
        self._follow_rank_0()
        train_net = self._state.graph
        for graph in train_net, *self._sharded_tests:
            keys, is_test = self._comm.bcast_obj(order_keys(graph.nodes)), graph is not train_net
            shard_sources(graph.nodes, self._comm.rank, self._comm.size, keys, by_batch=is_test)
        # Sharding starts the data again, but rank 0 may just have restored a snapshot.
        self._state.positions.resume_again(self._state.iteration, self)

    def unshard_tests(self) -> None:
        for graph in self._sharded_tests:
            shard_sources(graph.nodes, 0, 1, order_keys(graph.nodes))

    def leave(self) -> None:
        self._agreement.close()
        self._shards.close()

    def request(self, effect: Effect) -> None:
        if self.leads:  # A launcher may signal all ranks, and that must not count several times.
            self._agreement.wishes.append(effect)

    def begin_iteration(self) -> None:
        pulse.beat()
        if parameters.describe(self._state.graph) != self._described:
            with self.rewriting():
                self._updater.clear_history(only_frozen=True)

    def end_iteration(self) -> None:
        self.requests |= self._agreement.at_safe_point()

    def gather(self, own: Item) -> list[Item]:
        return self._comm.allgather_obj(own)

    def test_batches(self, net: int, batches: int) -> range:
        if self._state.test_executors[net].graph not in self._sharded_tests:
            return super().test_batches(net, batches)
        # Batches are dealt round without a break, so a test sees those that one process would.
        first = self.dealt_batches[net]
        self.dealt_batches[net] += batches
        return range((self._comm.rank - first) % self._comm.size, batches, self._comm.size)

    def keep_alive(self) -> None:
        pulse.beat()

    @contextmanager
    def consensus(self, with_history: bool) -> Iterator[None]:
        if self._in_consensus:
            yield
            return
        own = self._own_state(with_history)
        kept = buffer_on(self._device, offsets(own)[-1])
        kept.gather(own)
        with self._agreed(with_history):
            yield
        kept.scatter(own)
        self._comm.barrier()  # So that a snapshot is whole, on every rank's return.

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        if self._in_consensus:
            yield
            return
        with self._agreed(with_history=True):
            yield
        self._follow_rank_0()

    def _combines(self, parameter: Parameter) -> bool:
        return parameters.is_trained(parameter)

    def _own_state(self, with_history: bool) -> list[Tensor]:
        """What differs between ranks on purpose, so that a test or snapshot must put it back."""
        return []

    def _agree(self, with_history: bool) -> None:
        """Take on the weights that all ranks agree on. No rank is in mid-iteration."""

    def _prepare(self) -> None:
        """Get ready to combine the present set of trained parameters."""

    @property
    def _device(self) -> Device:
        return self._executor.device

    def _average(self, tensors: Sequence[Tensor]) -> None:
        self._comm.mean_of(tensors).finish(self._device)

    @contextmanager
    def _agreed(self, with_history: bool) -> Iterator[None]:
        self._state.graph.faults.check()
        self._updater.check_shapes()
        self._comm.barrier()
        # These are running means, so averaging them now leaves every later average as it was.
        self._average(self._statistics)
        self._agree(with_history)
        self._in_consensus = True
        try:
            yield
        finally:
            self._in_consensus = False

    def _follow_rank_0(self) -> None:
        state, comm = self._state, self._comm
        graphs = [executor.graph for executor in (state.executor, *state.test_executors)]
        described = [line for graph in graphs for line in parameters.describe(graph)]
        parameters.require_same(comm.allgather_obj(described))
        self._described = parameters.describe(state.graph)

        for net in state.test_nets:
            net.share_with(state.net)
        weights = [p.blob.values for graph in graphs for p in graph.parameters.learnable]
        comm.broadcast([*{t.storage: t for t in weights}.values(), *self._updater.history])
        counts = state.iteration, state.schedule.step
        state.iteration, state.schedule.step = comm.bcast_obj(counts)

        learnable = distinct(state.graph.parameters.learnable)
        numbers = [number for number, p in learnable.items() if self._combines(p)]
        self._trained = [learnable[number] for number in numbers]
        self._weights = [parameter.blob.values for parameter in self._trained]
        self._statistics = [p.blob.values for p in learnable.values() if parameters.is_statistic(p)]
        self._histories = list(zip(*map(self._updater.history_of, numbers), strict=True))
        self._prepare()
        comm.barrier()  # The servers have what rank 0 sent, before anyone asks them for it.
