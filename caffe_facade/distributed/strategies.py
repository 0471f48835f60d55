"""A worker's part in each strategy."""

from collections.abc import Iterator
from functools import partial

from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm.buffers import Buffer, buffer_on, offsets
from caffe_facade.distributed.parameter_server.messages import Average, Exchange, Fetch, Push
from caffe_facade.distributed.parameters import affects_update, is_statistic, plan_buckets
from caffe_facade.distributed.worker import Worker
from caffe_facade.net.executor import Step
from caffe_facade.net.parameters import Parameter

_TOTAL_MOVING_RATE = 0.9  # Of the centre, towards all workers together.


class AllReduce(Worker):
    """Every rank applies the mean gradient."""

    def _prepare(self) -> None:
        order, ready = plan_buckets(self._state.graph)
        self._ready = ready if self._state.options.layer_wise_reduce else {}
        self._mean = self._comm.mean_of([p.blob.grads for p in order], self._options.fp16)

    def backward_steps(self, sets_grads: bool) -> Iterator[Step]:
        stop = None
        for layer, count in self._ready.items():
            if not self._executor.logs_debug_info:  # Which reports on a whole pass.
                yield from self._executor.backward_steps(layer, stop, sets_grads)
                yield partial(self._mean.start, self._device, count)
                stop = layer
        yield from self._executor.backward_steps(0, stop, sets_grads)
        yield partial(self._mean.finish, self._device)


class _LocalSteps(Worker):
    """Each rank has weights and momentum of its own. A snapshot holds the mean momentum."""

    def _own_state(self, with_history: bool) -> list[Tensor]:
        return [*self._weights, *(self._all_history() if with_history else ())]

    def _all_history(self) -> list[Tensor]:
        return [tensor for slot in self._histories for tensor in slot]


class ModelAveraging(_LocalSteps):
    def _prepare(self) -> None:
        self._overall = self._comm.mean_of(self._weights)
        if self._options.sync_hosts_every:
            self._in_host = self._comm.within_host.mean_of(self._weights)
        self._shards.load(self._state.options, self._trained, self._device)

    def after_update(self, updates: int) -> None:
        if updates % self._options.sync_every:
            return
        if updates % (self._options.sync_hosts_every or 1):
            self._in_host.finish(self._device)
        elif self._options.server_count:
            self._shards.ask(Average(), self._weights, self._device).scatter(self._weights)
        else:
            self._overall.finish(self._device)

    def _agree(self, with_history: bool) -> None:
        self._average(self._own_state(with_history))


class ElasticAveraging(_LocalSteps):
    """A worker and the servers' centre each move some of the way towards the other."""

    def _prepare(self) -> None:
        self._shards.load(self._state.options, self._trained, self._device)

    def after_update(self, updates: int) -> None:
        if updates % self._options.sync_every == 0:
            rate = self._options.moving_rate or _TOTAL_MOVING_RATE / self._comm.size
            move = self._shards.ask(Exchange(rate), self._weights, self._device)
            move.add_to(self._weights, -1.0)

    def _agree(self, with_history: bool) -> None:
        self._shards.ask(Fetch(), None, self._device).scatter(self._weights)
        if with_history:
            self._average(self._all_history())


class ParameterServer(Worker):
    """The servers hold the solver's state, and make its updates."""

    def _combines(self, parameter: Parameter) -> bool:
        return affects_update(parameter) and not is_statistic(parameter)

    def _prepare(self) -> None:
        self._grads = [parameter.blob.grads for parameter in self._trained]
        self._shards.load(self._state.options, self._trained, self._device, self._histories)

    def update_steps(self, iteration: int, rate: float, and_apply: bool) -> Iterator[Step]:
        yield partial(self._update_on_servers, iteration, rate, and_apply)

    def _update_on_servers(self, iteration: int, rate: float, and_apply: bool) -> None:
        push = Push.of(self._state.options, iteration, rate, self._options.staleness)
        weights = self._shards.ask(push, self._grads, self._device)
        if self._state.options.clip_gradients >= 0:
            self._updater.squares.storage.write(self._device, self._shards.squares)
        if not and_apply or self._state.options.snapshot_diff:
            self._leave_step_in_diffs(weights)
        if and_apply:
            weights.scatter(self._weights)

    def _leave_step_in_diffs(self, weights: Buffer) -> None:
        """As a lone solver does, for `update` to subtract or a snapshot to save."""
        for parameter in self._state.graph.parameters.learnable:
            if is_statistic(parameter):
                parameter.blob.grads.storage.write(self._device, 0.0)
        step = buffer_on(self._device, offsets(self._weights)[-1])
        step.gather(self._weights)
        weights.add_to([step.tensor], -1.0)
        step.scatter(self._grads)

    def _agree(self, with_history: bool) -> None:
        if self._options.staleness:
            self._shards.ask(Fetch(), None, self._device).scatter(self._weights)
        for slot, history in enumerate(self._histories if with_history and self.leads else ()):
            self._shards.ask(Fetch(slot), None, self._device).scatter(history)


WORKERS: dict[str, type[Worker]] = {
    "allreduce": AllReduce,
    "average": ModelAveraging,
    "server": ParameterServer,
    "elastic": ElasticAveraging,
}
