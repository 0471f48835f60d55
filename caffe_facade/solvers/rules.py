"""Update rules. Clipping, weight decay and schedules serve all of them, and live elsewhere."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from caffe_facade.errors import DefinitionError
from caffe_facade.ops.formula import Value, sqrt
from caffe_facade.proto.caffe_pb2 import SolverParameter

Values = Sequence[Value]


class Rule(ABC):
    history_slots: ClassVar[int] = 1
    constants: ClassVar[tuple[str, ...]]  # The solver's fields that `compute` is given.
    defaults: ClassVar[Mapping[str, float]] = {}  # For fields that the solver file leaves out.
    decouples_decay: ClassVar[bool] = False  # Weight decay joins the step, and not the gradient.

    @staticmethod
    @abstractmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        """The step to subtract from a weight whose gradient is g, and its new history."""

    @staticmethod
    def rate_factor(options: SolverParameter, iteration: int) -> float:
        return 1.0

    @classmethod
    def constants_at(cls, options: SolverParameter, iteration: int) -> list[float]:
        """The values that `compute` is given as its `constants`, in that iteration."""
        return [getattr(options, name) for name in cls.constants]

    @classmethod
    def check(cls, options: SolverParameter) -> None:
        if options.momentum and "momentum" not in cls.constants:
            raise DefinitionError(
                f"{options.type} takes no momentum, but it is {options.momentum:g}."
            )
        if "rms_decay" in cls.constants and not 0 <= options.rms_decay < 1:
            raise DefinitionError(f"rms_decay is {options.rms_decay:g}, but must be in [0, 1).")


def _blend(old: Value, new: Value, decay: Value) -> Value:
    return decay * old + (1.0 - decay) * new


class Momentum(Rule):
    """h <- momentum * h + rate * g, and the step is h. Past steps keep the rate they had."""

    constants = ("momentum",)

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        velocity = constants[0] * history[0] + rate * g
        return velocity, [velocity]


class Nesterov(Rule):
    """As `Momentum`, but the step looks ahead: (1 + momentum) * h - momentum * the old h."""

    constants = ("momentum",)

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        (old,), (momentum,) = history, constants
        velocity = momentum * old + rate * g
        return (1.0 + momentum) * velocity - momentum * old, [velocity]


class AdaGrad(Rule):
    """Divides by the root of the sum of all squared gradients."""

    constants = ("delta",)

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        squares = history[0] + g * g
        return rate * g / (sqrt(squares) + constants[0]), [squares]


class RMSProp(Rule):
    """Divides by the root of a running mean of squared gradients."""

    constants = ("rms_decay", "delta")

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        decay, delta = constants
        squares = _blend(history[0], g * g, decay)
        return rate * g / (sqrt(squares) + delta), [squares]


class AdaDelta(Rule):
    """Scales g by the ratio of recent steps to recent gradients. The rate comes in only last."""

    history_slots = 2
    constants = ("momentum", "delta")

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        decay, delta = constants
        squares = _blend(history[0], g * g, decay)
        step = g * sqrt((history[1] + delta) / (squares + delta))
        return rate * step, [squares, _blend(history[1], step * step, decay)]


class Adam(Rule):
    """The running mean of g over the root of that of g². Caffe adds delta before correcting it."""

    history_slots = 2
    constants = ("momentum", "momentum2", "delta")

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        mean, squares = _blend(history[0], g, constants[0]), _blend(history[1], g * g, constants[1])
        return rate * mean / (sqrt(squares) + constants[2]), [mean, squares]

    @staticmethod
    def rate_factor(options: SolverParameter, iteration: int) -> float:
        first, second = np.array([options.momentum, options.momentum2]) ** (iteration + 1)
        return float(np.sqrt(1 - second) / (1 - first))


class AdamW(Rule):
    """PyTorch's: the weights decay apart from the moments, and delta is added after correction."""

    history_slots = 2
    constants = ("momentum", "momentum2", "delta")
    defaults: ClassVar[Mapping[str, float]] = {"momentum": 0.9}
    decouples_decay = True

    @staticmethod
    def compute(g: Value, rate: Value, history: Values, constants: Values) -> tuple[Value, Values]:
        beta1, beta2, delta, correction1, correction2 = constants
        mean, squares = _blend(history[0], g, beta1), _blend(history[1], g * g, beta2)
        return rate * correction1 * mean / (sqrt(correction2 * squares) + delta), [mean, squares]

    @classmethod
    def constants_at(cls, options: SolverParameter, iteration: int) -> list[float]:
        """Adam's bias corrections cannot be part of the rate here, as that also sets the decay."""
        betas = np.array([options.momentum, options.momentum2])
        corrections = 1 / (1 - betas ** (iteration + 1))
        return [*super().constants_at(options, iteration), *corrections.tolist()]

    @classmethod
    def check(cls, options: SolverParameter) -> None:
        for name in "momentum", "momentum2":
            if not 0 <= (beta := getattr(options, name)) < 1:
                raise DefinitionError(f"{name} is {beta:g}, but AdamW needs it in [0, 1).")
        if not 0 < options.delta < math.inf:  # A weight with no gradient would become 0 / 0.
            raise DefinitionError(f"delta is {options.delta:g}, but AdamW needs it above 0.")
        if options.regularization_type == "L1":
            raise DefinitionError(
                "AdamW shrinks each weight by a share of itself, and so cannot take "
                'regularization_type "L1". Remove that, or use type "Adam".'
            )


RULES: dict[str, type[Rule]] = {
    "SGD": Momentum,
    **{rule.__name__: rule for rule in (Nesterov, AdaGrad, RMSProp, AdaDelta, Adam, AdamW)},
}
