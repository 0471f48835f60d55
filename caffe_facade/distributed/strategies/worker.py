"""What a training rank does under any strategy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.buffers import buffer_on, offsets
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.comm.waiting import listen, pulse
from caffe_facade.distributed.parameter_server.shards import Shards
from caffe_facade.distributed.strategies import parameters
from caffe_facade.distributed.strategies.agreement import Agreement
from caffe_facade.distributed.strategies.batch_statistics import share_batch_statistics
from caffe_facade.distributed.strategies.options import StrategyOptions
from caffe_facade.net.parameters import Parameter, distinct
from caffe_facade.net.sharding import can_shard, order_keys, shard_sources
from caffe_facade.ops.protocol import Device
from caffe_facade.solvers.positions import NetMark, RankMark, net_position
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.state import TrainingState
from caffe_facade.solvers.strategy import Strategy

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
        self._uncounted = 0  # Calls of `update` that `iter` does not show yet.
        self._has_left = self._is_saving = self._has_stopped = False
        self._position: NetMark | None = None  # In the data, after the last whole iteration.

    def join(self) -> None:
        parameters.require_same_options(self.gather(parameters.common_options(self._state.options)))
        self._follow_rank_0()
        self._share_data()
        # Sharding starts the data again, but rank 0 may just have restored a snapshot.
        self._state.positions.resume_again(self._state.iteration, self)

    def note_position(self) -> None:
        """From now on keep what `rejoin` needs."""
        self._position = net_position(self._executor)

    def rejoin(self, comm: Group, link: mpi.MpiComm) -> bool:
        """Go on among fewer workers, from the last whole iteration of the first of them.

        The old communicators may have broken at any point. Returns whether a snapshot is overdue.
        """
        assert self._position is not None
        self._abandoned = {**vars(self), "_abandoned": None}  # MPI may yet write to its buffers.
        self._comm, self._shards = comm, self._shards.over(link)
        self.leads, self.rank, self._has_left = comm.rank == 0, comm.rank, False
        old, self._agreement = self._agreement, Agreement(comm.duplicate())
        self._agreement.wishes += old.unfulfilled * self.leads
        if self._is_saving:
            self.requests.add(Effect.SNAPSHOT)
        if self._has_stopped:
            self.requests.add(Effect.STOP)
        self.requests = set().union(*self.gather(self.requests))
        with self.rewriting():
            self._position = NetMark.FromString(comm.bcast_obj(self._position.SerializeToString()))
        self._share_data()
        self.dealt_batches.clear()
        self._state.positions.resume(self._state.iteration, [RankMark(net=[self._position])], self)
        return self.take_request(Effect.SNAPSHOT)

    def unshard_tests(self) -> None:
        for graph in self._sharded_tests:
            shard_sources(graph.nodes, 0, 1, order_keys(graph.nodes))

    def leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            self._share_statistics(None)
            self._agreement.close()
            self._shards.close()

    @contextmanager
    def alone(self) -> Iterator[None]:
        self._share_statistics(None)
        try:
            yield
        finally:
            self._share_statistics(self._comm)

    def request(self, effect: Effect) -> None:
        if self.leads:  # A launcher may signal all ranks, and that must not count several times.
            self._agreement.wishes.append(effect)

    def take_request(self, effect: Effect) -> bool:
        self._has_stopped |= effect is Effect.STOP and effect in self.requests
        return super().take_request(effect)

    def begin_iteration(self) -> None:
        pulse.beat()
        self._follow_changes()

    def before_update_by_hand(self, subtracts_only: bool = False) -> None:
        self._follow_changes()

    def after_update(self, updates: int) -> None:
        self._uncounted = 0
        if self._position is not None:
            self.note_position()
        self._exchange_weights(updates)

    def after_update_by_hand(self, iteration: int) -> None:
        self._uncounted += 1
        self._exchange_weights(iteration + self._uncounted)

    def count_by_hand(self, old: int, new: int) -> None:
        own, self._uncounted = range(old + self._uncounted + 1, new + 1), 0
        if own and not self._in_consensus:
            pulse.beat()
            with self._executor.context.calls:
                self._after_own_rule(own)
                self._follow_changes()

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
        listen()

    @contextmanager
    def consensus(self, with_history: bool) -> Iterator[None]:
        if self._in_consensus:
            yield
            return
        own = self._own_state(with_history)
        kept = buffer_on(self._device, offsets(own)[-1])
        kept.gather(own)
        self._is_saving = with_history
        with self._agreed(with_history):
            yield
        kept.scatter(own)
        self._comm.barrier()  # So that a snapshot is whole, on every rank's return.
        self._is_saving = False

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        if self._in_consensus:
            yield
            return
        with self._agreed(with_history=True):
            yield
        self._follow_rank_0()

    def _share_data(self) -> None:
        comm, train_net = self._comm, self._state.graph
        for graph in train_net, *self._sharded_tests:
            keys, is_test = comm.bcast_obj(order_keys(graph.nodes)), graph is not train_net
            shard_sources(graph.nodes, comm.rank, comm.size, keys, by_batch=is_test)
        self._share_statistics(comm)

    def _share_statistics(self, comm: Group | None) -> None:
        if self._options.sync_batch_norm:
            share_batch_statistics(self._executor, comm)

    def _combines(self, parameter: Parameter) -> bool:
        return parameters.is_trained(parameter)

    def _exchange_weights(self, updates: int) -> None:
        """After an update, if that is when ranks combine their work."""

    def _after_own_rule(self, updates: range) -> None:
        """The script has made the updates with these numbers, without the solver."""

    def _follow_changes(self) -> None:
        """To the parameters, such as by `set_lr_mult`."""
        if parameters.describe(self._state.graph) != self._described:
            with self.rewriting():
                self._updater.clear_history(only_frozen=True)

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
        counts = state.iteration, state.schedule.step, state.schedule.plateau
        state.iteration, state.schedule.step, state.schedule.plateau = comm.bcast_obj(counts)

        learnable = distinct(state.graph.parameters.learnable)
        numbers = [number for number, p in learnable.items() if self._combines(p)]
        self._trained = [learnable[number] for number in numbers]
        self._weights = [parameter.blob.values for parameter in self._trained]
        self._statistics = [p.blob.values for p in learnable.values() if parameters.is_statistic(p)]
        self._histories = list(zip(*map(self._updater.history_of, numbers), strict=True))
        self._prepare()
        comm.barrier()  # The servers have what rank 0 sent, before anyone asks them for it.
