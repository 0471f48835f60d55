"""Learning rate policies."""

import math

import numpy as np

from caffe_facade.errors import DefinitionError
from caffe_facade.formats.names import suggestion
from caffe_facade.formats.solverstate import Plateau
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.util import glog

_POLICIES = (
    "fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine", "plateau",
    "multifixed",
)  # fmt: skip
_POLY_NEEDS_MAX_ITER = 'lr_policy "poly" needs a positive max_iter.'


class Schedule:
    def __init__(self, options: SolverParameter) -> None:
        self._options = options
        self.restart()

    def restart(self) -> None:
        # Snapshots save these.
        self.step = 0  # How often "step", "multistep" or "plateau" has lowered the rate.
        self.plateau = Plateau()

    def check(self) -> None:
        options = self._options
        if options.lr_policy not in _POLICIES:
            raise DefinitionError(
                f"lr_policy is {options.lr_policy!r}. {suggestion(options.lr_policy, _POLICIES)}"
                f"It must be one of: {', '.join(_POLICIES)}."
            )
        if options.lr_policy == "step" and options.stepsize < 1:
            raise DefinitionError('lr_policy "step" needs a positive stepsize.')
        # SSD's users score a model with `max_iter: 0`, which needs no rate.
        if options.lr_policy == "poly" and options.max_iter < 0:
            raise DefinitionError(_POLY_NEEDS_MAX_ITER)
        if options.lr_policy == "cosine" and options.max_iter:
            self._check_cosine()
        counts = len(options.stagelr), len(options.stageiter)
        if options.lr_policy == "multifixed" and not 0 < counts[0] == counts[1]:
            raise DefinitionError(
                'lr_policy "multifixed" needs a stagelr and a stageiter for each stage, but has '
                f"{counts[0]} and {counts[1]}."
            )
        if options.warmup_iter > 0 and options.rampup_interval > 0:
            raise DefinitionError("give warmup_iter or rampup_interval, but not both.")
        if not 0 <= options.min_lr < math.inf:
            raise DefinitionError(
                f"min_lr is {options.min_lr:g}, but must be finite and at least 0."
            )

    def _check_cosine(self) -> None:
        options = self._options
        if options.max_iter <= self._warmup:
            needed = f"above the warm-up's {self._warmup} iterations" if self._warmup else "above 0"
            raise DefinitionError(
                f'lr_policy "cosine" ends at max_iter, which is {options.max_iter}, but must be '
                f"{needed}."
            )
        if options.min_lr > options.base_lr:
            raise DefinitionError(
                f'lr_policy "cosine" falls from base_lr to min_lr, but those are '
                f"{options.base_lr:g} and {options.min_lr:g}."
            )

    def needs_loss(self, iteration: int) -> bool:
        return self._options.lr_policy == "plateau" and not self._is_warming_up(iteration)

    def note_loss(self, iteration: int, smoothed: float) -> None:
        """Before that iteration's update. It compares in float32, which is what snapshots hold."""
        if (loss := float(np.float32(smoothed))) < self.plateau.minimum_loss:
            self.plateau = Plateau(loss, iteration)

    def advance(self, iteration: int) -> float:
        """The rate for an update that is about to be made."""
        rate, step = self.rate(iteration), self._step_at(iteration)
        if step != self.step and self._options.lr_policy == "multistep":
            glog.info(f"MultiStep Status: Iteration {iteration}, step = {step}")
        elif step != self.step and self._options.lr_policy == "plateau":
            glog.info(f"Plateau Status: Iteration {iteration}, step = {step}")
            self.plateau = self.plateau._replace(iter_last_event=iteration)
        self.step = step
        return rate

    def rewind(self, step: int, made: range) -> None:
        """Stand where these updates led from `step`, as if no later ones had been made."""
        if self.needs_loss(made.stop):
            return  # The host has seen each loss before its update, and so made no later one.
        self.step = step
        for iteration in made:
            self.step = self._step_at(iteration)

    def rate(self, iteration: int) -> float:
        self.check()
        options = self._options
        with np.errstate(all="ignore"):  # Python's floats would raise where C's give inf or NaN.
            if 0 <= iteration < options.warmup_iter:
                share = iteration / options.warmup_iter
                rate = self._between(options.warmup_start_lr, share)
            elif 0 <= iteration < options.rampup_interval:
                rate = self._between(options.rampup_lr, (iteration / options.rampup_interval) ** 2)
            else:
                rate = self._by_policy(iteration)
            # As in PyTorch, the cosine's min_lr is only its end, and a warm-up may start below it.
            has_floor = options.min_lr and options.lr_policy != "cosine"
            return float(np.float32(max(rate, options.min_lr) if has_floor else rate))

    def _between(self, low: float, share: float) -> float:
        return low + (self._options.base_lr - low) * share

    def _by_policy(self, iteration: int) -> float:
        options = self._options
        gamma = np.float64(options.gamma)
        match options.lr_policy:
            case "fixed":
                return options.base_lr
            case "multifixed":
                stages = zip(options.stagelr, options.stageiter, strict=True)
                return next((lr for lr, last in stages if iteration <= last), options.stagelr[-1])
            case "poly":
                if not options.max_iter:
                    raise DefinitionError(_POLY_NEEDS_MAX_ITER)
                share = np.float64(1 - iteration / options.max_iter) ** options.power
                return self._between(options.min_lr, share)
            case "cosine":
                self._check_cosine()
                done = min(1, (iteration - self._warmup) / (options.max_iter - self._warmup))
                return self._between(options.min_lr, (1 + math.cos(math.pi * done)) / 2)
            case "step" | "multistep" | "plateau":
                factor = gamma ** self._step_at(iteration)
            case "exp":
                factor = gamma**iteration
            case "inv":
                factor = (1 + gamma * iteration) ** -options.power
            case _:
                factor = 1 / (1 + np.exp(-gamma * (iteration - options.stepsize)))
        return float(options.base_lr * factor)

    @property
    def _warmup(self) -> int:
        """The number of iterations before the policy takes over."""
        return max(0, self._options.warmup_iter, self._options.rampup_interval)

    def _is_warming_up(self, iteration: int) -> bool:
        return 0 <= iteration < self._warmup

    def _step_at(self, iteration: int) -> int:
        options, step = self._options, self.step
        if self._is_warming_up(iteration):
            return step
        if options.lr_policy == "step":
            return iteration // options.stepsize
        if options.lr_policy == "multistep" and step < len(options.stepvalue):
            # At most one step an iteration, even if several values have been passed.
            return step + (iteration >= options.stepvalue[step])
        if options.lr_policy == "plateau" and step < len(options.plateau_winsize):
            waited = iteration - self.plateau.iter_last_event
            return step + (waited >= options.plateau_winsize[step])
        return step
