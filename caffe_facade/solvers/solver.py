"""The training loop, with its tests, log lines and snapshots."""

import operator
import os
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from caffe_facade import glog
from caffe_facade.errors import UsageError, located
from caffe_facade.formats.definitions import read_solver
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.scores import Scores
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.divergence import BadLossError
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.stepwise import StepwiseSolver


class Solver(StepwiseSolver):
    """Trains `net` as a solver file says, on the device of the current mode.

    As in pycaffe, only `init_solve` obeys the file's `solver_mode` and `device_id`.
    """

    def _build(self, options: SolverParameter, source: str) -> None:
        super()._build(options, source)
        self._on_start: list[Callable[[], object]] = []
        self._on_gradients_ready: list[Callable[[], object]] = []
        self._show_progress: Callable[[], object] = lambda: None  # It must not look at the nets.
        self._last_update: Hashable = None

    def add_callback(
        self, on_start: Any, on_gradients_ready: Callable[[], object] | None = None
    ) -> None:
        """Have `step` call these before each iteration, and between its backward and its update.

        An object with methods of these two names, such as an `NCCL`, can stand for both.
        """
        if on_gradients_ready is None:
            if not (hasattr(on_start, "on_start") and hasattr(on_start, "on_gradients_ready")):
                raise UsageError("add_callback takes two functions, or an NCCL object.")
            on_start, on_gradients_ready = on_start.on_start, on_start.on_gradients_ready
        self._on_start.append(on_start)
        self._on_gradients_ready.append(on_gradients_ready)

    def step(self, iterations: int) -> None:
        """Run so many iterations, testing, logging and snapshotting at the file's intervals."""
        options, stop = self.param, self._iter + operator.index(iterations)
        self._losses.restart()
        self._last_display = perf_counter(), self._iter
        while self._iter < stop and Effect.STOP not in self._team.requests:
            if self._is_due(options.test_interval) and (self._iter or options.test_initialization):
                self._marks.note_test(self._iter, self._team)
                self.run_test()
                if Effect.STOP in self._team.requests:
                    break
            self._watch.before_iteration(self._iter)
            self._iterate(displays=self._is_due(options.display))
            self._show_progress()
            self._team.end_iteration()
            if self._take_request(Effect.SNAPSHOT) or self._is_due(options.snapshot):
                self._snapshot_in_loop()

    def solve(self, state_file: AnyPath | None = None, *, allow_nan: bool = False) -> None:
        """Train until `max_iter`, from a solver state if one is given.

        Unless `allow_nan`, a loss that is not finite raises `DivergenceError`, and leaves the
        solver as it was before that iteration.
        """
        options = self.param
        with located(self._source):
            self._schedule.check()
            if options.snapshot_after_train and self._team.leads:
                self._snapshots.check_writable()
        self._begin_solving(state_file)
        try:
            with nullcontext() if allow_nan else self._watch.watching(self._iter):
                self._train_to_the_end()
        except BadLossError as fault:
            error = self._watch.explain(fault, self._iter)
            self._iter = error.iteration
            self._losses.resume([], [])  # It holds the bad loss, and on a GPU later ones.
            try:
                raise error from None
            finally:
                del error  # Or it and this frame would keep each other, and the solver.

    def _train_to_the_end(self) -> None:
        options, self._saved_at = self.param, None
        self.step(options.max_iter - self._iter)
        self._graph.faults.check()
        with self._team.rewriting():
            self._watch.check_weights(self._iter)  # Training ends with the same on every rank.
        is_wanted = self._take_request(Effect.SNAPSHOT) or options.snapshot_after_train
        if is_wanted and self._saved_at != self._iter:
            self._snapshot_in_loop()
        if self._take_request(Effect.STOP):
            glog.info("Optimization stopped early.")
            return
        if self._is_due(options.display):
            self._watch.before_iteration(self._iter)
            self._passes.forward(for_backward=False)
            self._graph.faults.check()
            self._losses.add(1)
            self._train_loss = None
            glog.info(f"Iteration {self._iter}, loss = {self._smoothed_loss():g}")
        if self._is_due(options.test_interval):
            self.run_test()
        self.output_finish()

    def apply_update(self) -> None:
        """Update the weights from the present diffs, and count an iteration."""
        displays = self._is_due(self.param.display)
        if displays:
            self.output_learning_rate()
        self._compute_update(and_apply=True)
        self._iter += 1
        self._team.after_update(self._iter)
        if displays:
            self._updater.log_clipping()

    _apply_update = apply_update  # As in Caffe, `step` does not call a subclass's own.

    def _is_due(self, interval: int) -> bool:
        return interval != 0 and self._iter % interval == 0

    def _iterate(self, displays: bool) -> None:
        if has_callbacks := bool(self._on_start):
            self._passes.clear_param_diffs()
        for callback in self._on_start:
            callback()
        self._passes.logs_debug_info = displays and self.param.debug_info
        if self._can_run_as_one and not (displays or has_callbacks):
            self._iterate_as_one()
            return
        self._find_gradients(clears=not has_callbacks)
        if displays:
            self._display()
        for callback in self._on_gradients_ready:
            callback()
        self._apply_update()

    def _iterate_as_one(self) -> None:
        with located(self._source):
            update = self._updater.prepare(self._iter, self._schedule.advance(self._iter), True)
        last, self._last_update = self._last_update or update.key, update.key
        if update.key == last:
            self._run_as_one(update)
        else:  # A script that varies the momentum should not have the whole net recorded each time.
            self._run_as_one()
            self._updater.run(update)
        self._iter += 1

    def _smoothed_loss(self) -> float:
        losses = self._team.gather(self._losses.smoothed())
        return sum(losses) / len(losses)

    def _display(self) -> None:
        scores, gather = Scores.of_last_batch(self._graph), self._team.gather
        self._note_train_scores(scores.pooled(gather) if scores.fits_with(gather) else scores)
        loss, now = self._smoothed_loss(), perf_counter()
        seconds, done = now - self._last_display[0], self._iter - self._last_display[1]
        self._last_display = now, self._iter
        glog.info(
            f"Iteration {self._iter} ({done / (seconds or 1):g} iter/s, "
            f"{seconds:g}s/{self.param.display} iters), loss = {loss:g}"
        )
        self.output_train_info()


class SGDSolver(Solver):
    """Stochastic gradient descent with momentum, whatever `type` the file gives."""

    _fixed_type = "SGD"


class NesterovSolver(SGDSolver):
    """Nesterov's accelerated gradient, whatever `type` the file gives."""

    _fixed_type = "Nesterov"


class AdaGradSolver(SGDSolver):
    """AdaGrad, whatever `type` the file gives."""

    _fixed_type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    """RMSProp, whatever `type` the file gives."""

    _fixed_type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    """AdaDelta, whatever `type` the file gives."""

    _fixed_type = "AdaDelta"


class AdamSolver(SGDSolver):
    """Adam, whatever `type` the file gives."""

    _fixed_type = "Adam"


_CLASSES = {"SGD": SGDSolver} | {str(kind._fixed_type): kind for kind in SGDSolver.__subclasses__()}


def get_solver(solver_file: AnyPath) -> Solver:
    """The solver of the `type` that the file gives."""
    return solver_from(read_solver(solver_file), os.fsdecode(solver_file))


def solver_from(options: SolverParameter, source: str) -> Solver:
    kind = _CLASSES.get(options.type, Solver)  # The base class reports an unknown type.
    solver = kind.__new__(kind)
    solver._build(options, source)
    return solver
