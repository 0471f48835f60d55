"""DiLoCo's outer optimizer: Nesterov's method, with a round's mean change as its gradient.

A round is the local steps between two exchanges, and its origin the weights that it started from.
"""

from collections.abc import Sequence

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.plan import Work
from caffe_facade.engine.plan_cache import PlanCache
from caffe_facade.net.executor import Executor
from caffe_facade.net.parameters import Parameter
from caffe_facade.ops.formula import Value
from caffe_facade.ops.protocol import HostArray, Ops, Row


def _step(
    mean: Value, origin: Value, velocity: Value, rate: Value, momentum: Value
) -> tuple[Value, Value, Value]:
    gradient = origin - mean
    velocity = momentum * velocity + gradient
    weight = origin - rate * (gradient + momentum * velocity)
    return weight, weight, velocity


class OuterStep:
    def __init__(
        self,
        executor: Executor,
        trained: Sequence[Parameter],
        rate: float,
        momentum: float,
        saved: Sequence[HostArray],
    ) -> None:
        """It goes on from what `saved` returned, or starts afresh if that is empty."""
        self._executor, self._settings = executor, (float(rate), float(momentum))
        self._plans = PlanCache(executor.context, executor.graph.faults)
        self._learnable = learnable = executor.graph.parameters.learnable
        self._rows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for number, parameter in enumerate(learnable):
            if any(parameter is other for other in trained):
                weights = parameter.blob.values
                origin, velocity = Tensor(weights.shape), Tensor(weights.shape)
                origin.host()[...] = weights.peek()
                if saved:
                    velocity.host()[...] = saved[number].reshape(weights.shape)
                    origin.host()[...] += saved[len(learnable) + number].reshape(weights.shape)
                self._rows[number] = weights, origin, velocity

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, *own in self._rows.values() for tensor in own]

    def take(self) -> None:
        """The weights hold the workers' mean, and get the origin of the next round."""
        self._plans.run(self._executor.device, Work("outer step", self._record))

    def saved(self) -> list[HostArray]:
        """Each learnable parameter's velocity, and then each one's origin less its weights.

        A difference still holds once a script has changed the weights.
        """
        velocities = [np.zeros(parameter.blob.shape, np.float32) for parameter in self._learnable]
        distances = [np.zeros_like(velocity) for velocity in velocities]
        for number, (weights, origin, velocity) in self._rows.items():
            velocities[number].flat[:] = velocity.peek()
            distances[number].flat[:] = origin.peek().ravel() - weights.peek().ravel()
        return velocities + distances

    def _record(self, ops: Ops) -> None:
        rows = []
        for tensors in self._rows.values():
            arrays = [tensor.modify().reshape(tensor.count) for tensor in tensors]
            rows.append(Row([*arrays, *self._settings], arrays))
        ops.map_each(_step, rows)
