"""Update rules. Clipping, weight decay and schedules are the same for all, and live elsewhere."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from caffe_facade.backends.formula import Value
from caffe_facade.proto.caffe_pb2 import SolverParameter


class Rule(Protocol):
    history_slots: ClassVar[int]

    @staticmethod
    def constants(options: SolverParameter) -> tuple[float, ...]: ...

    @staticmethod
    def compute(
        grad: Value, rate: Value, history: Sequence[Value], constants: Sequence[Value]
    ) -> tuple[Value, Sequence[Value]]:
        """The step to subtract from a weight, and its new history."""


class Momentum:
    """h <- momentum * h + rate * g, and the step is h. Past steps keep the rate they had."""

    history_slots: ClassVar[int] = 1

    @staticmethod
    def constants(options: SolverParameter) -> tuple[float, ...]:
        return (options.momentum,)

    @staticmethod
    def compute(
        grad: Value, rate: Value, history: Sequence[Value], constants: Sequence[Value]
    ) -> tuple[Value, Sequence[Value]]:
        (velocity,), (momentum,) = history, constants
        velocity = momentum * velocity + rate * grad
        return velocity, [velocity]


RULES: dict[str, type[Rule]] = {"SGD": Momentum}
