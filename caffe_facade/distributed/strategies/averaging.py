"""The strategies in which ranks take steps of their own, and now and then combine their weights."""

from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.parameter_server.messages import Average, Exchange, Fetch
from caffe_facade.distributed.strategies.outer_step import OuterStep
from caffe_facade.distributed.strategies.worker import Worker

_TOTAL_MOVING_RATE = 0.9  # Of the centre, towards all workers together.


class _LocalSteps(Worker):
    """Each rank has weights and momentum of its own. A snapshot holds the mean momentum."""

    def _after_own_rule(self, updates: range) -> None:
        for period in filter(None, (self._options.sync_hosts_every, self._options.sync_every)):
            if (due := updates[-1] - updates[-1] % period) in updates:
                self._exchange_weights(due)
                return

    def _own_state(self, with_history: bool) -> list[Tensor]:
        return [*self._weights, *(self._all_history() if with_history else ())]

    def _all_history(self) -> list[Tensor]:
        return [tensor for slot in self._histories for tensor in slot]


class ModelAveraging(_LocalSteps):
    _outer: OuterStep | None = None

    def _prepare(self) -> None:
        rate, momentum = self._options.outer_lr, self._options.outer_momentum
        saved = self._state.outer_state.pop(self._state.iteration, [])
        if (rate, momentum) != (1, 0):  # Or the step leads to the mean itself.
            outer = OuterStep(self._executor, self._trained, rate, momentum, saved)
            self._comm.broadcast(outer.tensors)
            self._outer = outer
        self._overall = self._comm.mean_of(self._weights)
        if self._options.sync_hosts_every:
            self._in_host = self._comm.within_host.mean_of(self._weights)
        self._shards.load(self._state.options, self._trained, self._device)

    def _exchange_weights(self, updates: int) -> None:
        if updates % self._options.sync_every:
            return
        if updates % (self._options.sync_hosts_every or 1):
            self._in_host.finish(self._device)
            return
        if self._options.server_count:
            self._shards.ask(Average(), self._weights, self._device).scatter(self._weights)
        else:
            self._overall.finish(self._device)
        if self._outer:
            self._outer.take()

    def _agree(self, with_history: bool) -> None:
        self._average(self._own_state(with_history))
        if self._outer and with_history:
            self._state.outer_state = {self._state.iteration: self._outer.saved()}


class ElasticAveraging(_LocalSteps):
    """A worker and the servers' centre each move some of the way towards the other."""

    def _prepare(self) -> None:
        self._shards.load(self._state.options, self._trained, self._device)

    def _exchange_weights(self, updates: int) -> None:
        if updates % self._options.sync_every == 0:
            rate = self._options.moving_rate or _TOTAL_MOVING_RATE / self._comm.size
            move = self._shards.ask(Exchange(rate), self._weights, self._device)
            move.add_to(self._weights, -1.0)

    def _agree(self, with_history: bool) -> None:
        self._shards.ask(Fetch(), None, self._device).scatter(self._weights)
        if with_history:
            self._average(self._all_history())
