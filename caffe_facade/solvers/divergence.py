"""Stops training at a loss that is not finite, and finds out why.

The device notes the first such loss as a fault, which freezes the weights. The host may learn of it
many iterations later. It then takes the data and the random streams back to its last checkpoint,
and replays them up to the bad pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import CaffeError, DivergenceError
from caffe_facade.layer_types.base import HostLayer, Source
from caffe_facade.net.diagnosis import Culprit, find_bad_weights, run_checked
from caffe_facade.net.executor import Executor
from caffe_facade.ops.formula import Value, equal, indicator, where
from caffe_facade.ops.protocol import HostArray, Ops
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.positions import NetMark, net_position, restore_net_position
from caffe_facade.solvers.schedules import Schedule

_LARGEST = float(np.finfo(np.float32).max)
_CHECKPOINT_INTERVAL = 64  # Each waits for the GPU, and a replay takes up to so many iterations.
_WEIGHTS_INTERVAL = 1000  # Each look fetches all of them.


class BadLossError(CaffeError):
    """What the `FaultLog` knows. `DivergenceWatch.explain` finds the rest."""

    def __init__(self, loss: float, _: float) -> None:
        super().__init__(f"The loss is {loss}.")
        self.loss = loss


def _note(code: Value, kept: Value, good: Value, loss: Value, site: Value) -> tuple[Value, ...]:
    is_clear, is_finite = equal(code, 0.0), abs(loss) <= _LARGEST
    code = where(is_clear, where(is_finite, 0.0, site), code)
    return code, where(is_clear, loss, kept), good + indicator(is_clear & is_finite)


class _Checkpoint(NamedTuple):
    iteration: int
    schedule_step: int
    position: NetMark
    statistics: list[HostArray]


class DivergenceWatch:
    def __init__(
        self, options: SolverParameter, source: str, net: Executor, schedule: Schedule
    ) -> None:
        self._options, self._source, self._net, self._schedule = options, source, net, schedule
        layers = [node.layer for node in net.graph.nodes]
        # A bad pass spoils these, as a fault does not freeze them.
        self._statistics = [
            blob.values
            for layer in layers
            for index, blob in enumerate(layer.blobs)
            if layer.forward_writes(index)
        ]
        can_replay = all(isinstance(x, Source) for x in layers if isinstance(x, HostLayer))
        self._interval = _CHECKPOINT_INTERVAL if can_replay else 1
        self._good_passes = Tensor((1,))  # Since the checkpoint.
        self._checkpoint: _Checkpoint | None = None
        self._is_on = self._has_stopped = False

    @contextmanager
    def watching(self, iteration: int) -> Iterator[None]:
        """The block may raise `BadLossError`."""
        self._take_checkpoint(iteration)
        self._net.watch_loss(self._record)
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False
            self._net.watch_loss(None)

    def before_iteration(self, iteration: int) -> None:
        last, self._has_stopped = self._checkpoint, False
        if iteration and iteration % _WEIGHTS_INTERVAL == 0:
            self.check_weights(iteration)
        if self._is_on and last and not 0 <= iteration - last.iteration < self._interval:
            self._take_checkpoint(iteration)

    def check_weights(self, iteration: int) -> None:
        """A bad gradient spoils them before the loss shows it, and max pooling can hide them."""
        if self._is_on or self._has_stopped:
            self._net.graph.faults.check()
            if culprit := find_bad_weights(self._net.graph.nodes):
                raise self._error("training has diverged by", iteration, culprit)

    def explain(self, fault: BadLossError, reached: int) -> DivergenceError:
        """Leaves the net and the schedule as they were before the bad iteration."""
        net, start, batches = self._net, self._checkpoint, self._options.iter_size
        assert start and not self._is_on
        done = min(int(self._good_passes.peek().item()) // batches, reached - start.iteration)
        restore_net_position(net, start.position)
        for _ in range(done * batches):
            net.forward(for_backward=False)
        net.context.release_all()  # Layer by layer, every blob needs memory of its own.
        before = net_position(net)
        self._restore_statistics(start)
        culprit = find_bad_weights(net.graph.nodes)
        for batch in range(batches):
            culprit = culprit or run_checked(net, add_to_loss=batch > 0)
        restore_net_position(net, before)
        self._restore_statistics(start)
        self._schedule.rewind(start.schedule_step, range(start.iteration, start.iteration + done))
        return self._error(f"the loss is {fault.loss} at", start.iteration + done, culprit)

    def _take_checkpoint(self, iteration: int) -> None:
        self._net.graph.faults.check()
        statistics = [tensor.peek().copy() for tensor in self._statistics]
        position = net_position(self._net)
        self._checkpoint = _Checkpoint(iteration, self._schedule.step, position, statistics)
        self._good_passes.storage.write(self._net.device, 0.0)

    def _restore_statistics(self, checkpoint: _Checkpoint) -> None:
        for tensor, values in zip(self._statistics, checkpoint.statistics, strict=True):
            tensor.host()[...] = values

    def _record(self, ops: Ops) -> None:
        status, site = self._net.graph.faults.site_for(BadLossError)
        noted = status[:1], status[1:2], self._good_passes.modify()
        ops.map(_note, *noted, self._net.loss.read().reshape(1), site, out=noted)

    def _error(self, finding: str, iteration: int, culprit: Culprit | None) -> DivergenceError:
        self._has_stopped = True
        cause = (
            f"The first layer to go bad is {culprit.node.name!r} ({culprit.node.spec.type}): "
            f"{culprit.cause}"
            if culprit
            else "A rerun stayed finite, so look to what it cannot repeat, such as Python layers."
        )
        error = DivergenceError(
            f"{self._source}: {finding} iteration {iteration}. {cause} To train on regardless, "
            "give train -allow_nan, or call solve(allow_nan=True)."
        )
        error.iteration, error.layer = iteration, culprit.node.name if culprit else None
        return error
