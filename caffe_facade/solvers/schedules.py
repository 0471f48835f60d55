"""Learning rate policies."""

import numpy as np

from caffe_facade.errors import DefinitionError
from caffe_facade.formats.names import suggestion
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.util import glog

_POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")


class Schedule:
    def __init__(self, options: SolverParameter) -> None:
        self._options = options
        self.step = 0  # How often `step` or `multistep` has lowered the rate. Snapshots save it.

    def check(self) -> None:
        options = self._options
        if options.lr_policy not in _POLICIES:
            raise DefinitionError(
                f"lr_policy is {options.lr_policy!r}. {suggestion(options.lr_policy, _POLICIES)}"
                f"It must be one of: {', '.join(_POLICIES)}."
            )
        if options.lr_policy == "step" and options.stepsize < 1:
            raise DefinitionError('lr_policy "step" needs a positive stepsize.')
        if options.lr_policy == "poly" and options.max_iter < 1:
            raise DefinitionError('lr_policy "poly" needs a positive max_iter.')

    def advance(self, iteration: int) -> float:
        """The rate for an update that is about to be made."""
        rate, step = self.rate(iteration), self._step_at(iteration)
        if step != self.step and self._options.lr_policy == "multistep":
            glog.info(f"MultiStep Status: Iteration {iteration}, step = {step}")
        self.step = step
        return rate

    def rewind(self, step: int, made: range) -> None:
        """Stand where these updates led from `step`, as if no later ones had been made."""
        self.step = step
        for iteration in made:
            self.step = self._step_at(iteration)

    def rate(self, iteration: int) -> float:
        self.check()
        options = self._options
        if options.lr_policy == "fixed":
            return options.base_lr
        gamma = np.float64(options.gamma)
        with np.errstate(all="ignore"):  # Python's floats would raise where C's give inf or NaN.
            match options.lr_policy:
                case "step" | "multistep":
                    factor = gamma ** self._step_at(iteration)
                case "exp":
                    factor = gamma**iteration
                case "inv":
                    factor = (1 + gamma * iteration) ** -options.power
                case "poly":
                    factor = np.float64(1 - iteration / options.max_iter) ** options.power
                case _:
                    factor = 1 / (1 + np.exp(-gamma * (iteration - options.stepsize)))
            return float(np.float32(options.base_lr * factor))

    def _step_at(self, iteration: int) -> int:
        options = self._options
        if options.lr_policy == "step":
            return iteration // options.stepsize
        if options.lr_policy == "multistep" and self.step < len(options.stepvalue):
            # At most one step an iteration, even if several values have been passed.
            return self.step + (iteration >= options.stepvalue[self.step])
        return self.step
