"""The strategies in which workers push gradients to the servers, and pull weights from them."""

from collections.abc import Iterator
from functools import partial

from caffe_facade.distributed.comm.buffers import Buffer, buffer_on, offsets
from caffe_facade.distributed.parameter_server.messages import Apply, Fetch, Push, update_settings
from caffe_facade.distributed.strategies.parameters import affects_update, is_statistic
from caffe_facade.distributed.strategies.worker import Worker
from caffe_facade.errors import UsageError
from caffe_facade.net.executor import Step
from caffe_facade.net.parameters import Parameter


class ParameterServer(Worker):
    """The servers hold the solver's state, and make its updates."""

    def _combines(self, parameter: Parameter) -> bool:
        return affects_update(parameter) and not is_statistic(parameter)

    def _prepare(self) -> None:
        for node, index in (use for parameter in self._trained for use in parameter.uses):
            if node.layer.rescales_param(index):
                raise UsageError(
                    f"Layer {node.name!r} rescales its weights in each pass, and the servers' "
                    "copy would not follow. Use the allreduce or average strategy."
                )
        self._grads = [parameter.blob.grads for parameter in self._trained]
        self._shards.load(self._state.options, self._trained, self._device, self._histories)
        self._holds_servers_step = False
        self._note_gradients_used()

    def note_diffs(self) -> None:
        self._has_gradients = not self._holds_servers_step

    def begin_iteration(self) -> None:
        super().begin_iteration()
        self._holds_servers_step = False

    def before_update_by_hand(self, subtracts_only: bool = False) -> None:
        super().before_update_by_hand()
        if subtracts_only and not self._holds_servers_step:
            raise UsageError("The servers make each step. Call compute_update_value before update.")
        self._holds_servers_step = False

    def _after_own_rule(self, updates: range) -> None:
        if self._has_gradients or self._lone_passes != self._executor.lone_backward_passes:
            raise UsageError(
                "The servers make each step, and would undo an update rule of your own. Use "
                "apply_update, or the allreduce or average strategy."
            )

    def _note_gradients_used(self) -> None:
        self._has_gradients, self._lone_passes = False, self._executor.lone_backward_passes

    def update_steps(self, iteration: int, rate: float, and_apply: bool) -> Iterator[Step]:
        yield partial(self._update_on_servers, iteration, rate, and_apply)

    def _push(self, iteration: int, rate: float) -> Push | Apply:
        settings = update_settings(self._state.options)
        return Push(settings, iteration, rate, self._options.staleness or 0)

    def _update_on_servers(self, iteration: int, rate: float, and_apply: bool) -> None:
        weights = self._shards.ask(self._push(iteration, rate), self._grads, self._device)
        if self._state.options.clip_gradients >= 0:
            self._updater.squares.storage.write(self._device, self._shards.squares)
        if not and_apply or self._state.options.snapshot_diff:
            self._leave_step_in_diffs(weights)
        self._holds_servers_step = not and_apply
        self._note_gradients_used()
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
        if self._options.staleness or self._options.name == "async":
            self._shards.ask(Fetch(), None, self._device).scatter(self._weights)
        for slot, history in enumerate(self._histories if with_history and self.leads else ()):
            self._shards.ask(Fetch(slot), None, self._device).scatter(history)


class AsynchronousServer(ParameterServer):
    """Each gradient makes an update of its own, as soon as it arrives."""

    def _push(self, iteration: int, rate: float) -> Push | Apply:
        options = self._state.options
        # Servers take the workers in different orders, so they could not add up a norm together.
        squares = self._updater.measure_squares() if options.clip_gradients >= 0 else 0.0
        return Apply(update_settings(options), iteration, rate, self._options.staleness, squares)
