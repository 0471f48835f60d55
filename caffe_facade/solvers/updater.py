"""Turns gradients into new weights, in one pass over all parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.faults import FaultLog
from caffe_facade.engine.plan import Work
from caffe_facade.engine.plan_cache import DeviceContext, PlanCache
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.net.parameters import Parameter, distinct
from caffe_facade.ops.formula import Value, indicator, product, sqrt, where
from caffe_facade.ops.protocol import Device, Operand, Ops, Row
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.rules import RULES, Rule
from caffe_facade.util import glog


@dataclass(frozen=True)
class _Step:
    """The formula of an update: clip, divide by iter_size, add weight decay, apply the rule.

    A rule that decouples the decay never sees it: it is added to the rule's step.
    """

    rule: type[Rule]
    clips: bool
    l1: bool
    applies: bool

    def __call__(self, weight: Value, grad: Value, *others: Value) -> tuple[Value, ...]:
        fault, squares, rate, clip, share, weight_decay, lr_mult, decay_mult, *rest = others
        history, constants = rest[: self.rule.history_slots], rest[self.rule.history_slots :]
        if self.clips:
            norm = sqrt(squares)
            grad = grad * where(norm > clip, clip / norm, 1.0)
        pull = indicator(weight > 0.0) - indicator(weight < 0.0) if self.l1 else weight
        grad, decay, rate = grad * share, weight_decay * decay_mult * pull, rate * lr_mult
        if self.rule.decouples_decay:
            step, new_history = self.rule.compute(grad, rate, history, constants)
            step = step + rate * decay
        else:
            step, new_history = self.rule.compute(grad + decay, rate, history, constants)
        step = where(fault > 0.0, 0.0, step)
        kept = [where(fault > 0.0, *pair) for pair in zip(history, new_history, strict=True)]
        return (step, *kept, weight - step) if self.applies else (step, *kept)


def _subtract(weight: Value, step: Value, fault: Value) -> Value:
    return where(fault > 0.0, weight, weight - step)


class _DeviceScalar:
    """A number that ops read from memory, and that is written there only when it changes."""

    def __init__(self) -> None:
        self.tensor = Tensor()
        self._written: tuple[Device, float] | None = None

    def set(self, device: Device, value: float) -> None:
        if self._written != (device, value):
            self.tensor.storage.write(device, float(value))
            self._written = device, value


class Updater:
    """Where the parameters are a shard, `over_shards` turns a sum over them into one over all."""

    def __init__(
        self,
        options: SolverParameter,
        parameters: Sequence[Parameter],
        faults: FaultLog,
        context: DeviceContext,
        over_shards: Callable[[float], float] | None = None,
    ) -> None:
        rule = RULES[options.type]
        if options.regularization_type not in ("L1", "L2"):
            raise DefinitionError(
                f'regularization_type is {options.regularization_type!r}, not "L1" or "L2".'
            )
        for name, default in rule.defaults.items():
            if not options.HasField(name):
                setattr(options, name, default)
        rule.check(options)
        self._options, self._rule = options, rule
        self._plans, self._choice = PlanCache(context, faults), context.choice
        self._parameters, self._faults, self._over_shards = parameters, faults, over_shards
        # In Caffe's order: every parameter's first history, then every second one.
        self.history = [
            Tensor(p.blob.shape) for _ in range(rule.history_slots) for p in self._parameters
        ]
        # Settings stay on the device, so that one recorded update serves whatever they become.
        self._settings = [_DeviceScalar() for _ in range(4 + len(rule.constants_at(options, 0)))]
        self.squares = Tensor()

    def compute(self, iteration: int, rate: float, and_apply: bool) -> None:
        self._plans.run(self._choice.device, self.prepare(iteration, rate, and_apply))

    def prepare(self, iteration: int, rate: float, and_apply: bool) -> Work:
        """Work that replaces each diff by the step to subtract, where scripts expect to find it.

        Unless the parameters are a server's shard, the diffs need not be ready until it runs.
        """
        device, options = self._choice.device, self._options
        rate *= self._rule.rate_factor(options, iteration)
        constants = self._rule.constants_at(options, iteration)
        values = rate, options.clip_gradients, 1 / options.iter_size, options.weight_decay
        for setting, value in zip(self._settings, (*values, *constants), strict=True):
            setting.set(device, value)
        l1 = options.regularization_type == "L1"
        step = _Step(self._rule, options.clip_gradients >= 0, l1, and_apply)
        if step.clips and self._over_shards:
            self.squares.storage.write(device, self._over_shards(self.measure_squares()))
        return Work(("update", step), partial(self._record_step, step))

    def measure_squares(self) -> float:
        """The sum of the squares of all diffs."""
        self._plans.run(self._choice.device, Work("squares", self._record_squares))
        return float(self.squares.peek())

    def apply(self) -> None:
        self._plans.run(self._choice.device, Work("subtract", self._record_subtraction))

    def history_of(self, index: int) -> list[Tensor]:
        return self.history[index :: len(self._parameters)]

    def clear_history(self, only_frozen: bool = False) -> None:
        for index, parameter in enumerate(self._parameters):
            if not (only_frozen and parameter.options.lr_mult):
                for tensor in self.history_of(index):
                    tensor.storage.write(self._choice.device, 0.0)

    def follow_multipliers(self) -> None:
        self._plans.forget()
        self.clear_history(only_frozen=True)  # Or momentum would go on moving them.

    def check_shapes(self) -> None:
        for parameter, history in zip(self._parameters, self.history, strict=False):
            if parameter.blob.count != history.count:
                raise ShapeError(
                    f"A parameter of layer {parameter.owner!r} was reshaped from "
                    f"{history.shape} to {parameter.blob.shape} after its solver was built."
                )

    def log_clipping(self) -> None:
        """Report on the last update. On a GPU this waits, so it is not done for every one."""
        limit = self._options.clip_gradients
        if limit >= 0 and (norm := math.sqrt(self.squares.peek())) > limit:
            glog.info(
                f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) "
                f"by scale factor {limit / norm:g}"
            )

    def _all_grads(self) -> list[Tensor]:
        """Rebinding any of them may change which parameters are distinct."""
        return [parameter.blob.grads for parameter in self._parameters]

    def _record_squares(self, ops: Ops) -> list[Tensor]:
        for index, parameter in enumerate(distinct(self._parameters).values()):
            grad = parameter.blob.grads.read()
            total = self.squares.modify() if index else self.squares.overwrite()
            ops.reduce(product, grad, grad, out=total, accumulate=index > 0)
        return self._all_grads()

    def _record_step(self, step: _Step, ops: Ops) -> list[Tensor]:
        self.check_shapes()
        if step.clips and not self._over_shards:
            self._record_squares(ops)
        settings, rows = [setting.tensor.read() for setting in self._settings], []
        shared, constants = (self._faults.code, self.squares.read(), *settings[:4]), settings[4:]
        for index, parameter in distinct(self._parameters).items():
            blob, own = parameter.blob, parameter.options
            history = [tensor.modify().reshape(*blob.shape) for tensor in self.history_of(index)]
            weight, grad = (
                blob.values.modify() if step.applies else blob.values.read(),
                blob.grads.modify(),
            )
            multipliers = own.lr_mult, own.decay_mult
            inputs: list[Operand] = [weight, grad, *shared, *multipliers, *history, *constants]
            rows.append(Row(inputs, [grad, *history, weight] if step.applies else [grad, *history]))
        ops.map_each(step, rows)
        return self._all_grads()

    def _record_subtraction(self, ops: Ops) -> list[Tensor]:
        blobs = [parameter.blob for parameter in distinct(self._parameters).values()]
        pairs = [(blob.values.modify(), blob.grads.read()) for blob in blobs]
        ops.map_each(_subtract, [Row([w, step, self._faults.code], [w]) for w, step in pairs])
        return self._all_grads()
