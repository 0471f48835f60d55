"""The solver as scripts see it: the training loop, with its tests, log lines and snapshots."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any, ClassVar, NoReturn, Self

from caffe_facade import runtime
from caffe_facade.blob import Blob
from caffe_facade.errors import UsageError, located
from caffe_facade.formats.definitions import given_solver
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.names import suggestion
from caffe_facade.net.calls import in_turn
from caffe_facade.net.executor import Step
from caffe_facade.net.fork_choice import fork_stated
from caffe_facade.net.gradients import set_lr_mults
from caffe_facade.net.net import Movable, Net, executor_of
from caffe_facade.net.scores import Scores
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.divergence import BadLossError
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.state import TrainingState
from caffe_facade.solvers.tensorboard import Curves, scalars_of
from caffe_facade.util import glog, trace


class Solver(Movable):
    """Trains `net` as a solver file says, on the device of the current mode.

    As in pycaffe, only `init_solve` obeys the file's `solver_mode` and `device_id`. By hand,
    `forward_backward`, `compute_update_value`, `update` and `iter += 1` make one step.
    """

    _fixed_type: ClassVar[str | None] = None

    def __init__(self, solver_file: AnyPath | SolverParameter, *, fork: str | None = None) -> None:
        with fork_stated(fork):
            self._build(*given_solver(solver_file))

    def __getstate__(self) -> NoReturn:
        raise TypeError("A solver cannot be pickled or copied. Use its snapshot and restore.")

    def _build(self, options: SolverParameter, source: str) -> None:
        options.type = self._fixed_type or options.type
        self._state = state = TrainingState(options, source)
        self._executor = state.executor
        self.param, self.net, self.test_nets = options, state.net, state.test_nets
        self.train_accuracy = self.val_loss = self.val_accuracy = 0.0
        self.train_info = ""
        self._on_start: list[Callable[[], object]] = []
        self._on_gradients_ready: list[Callable[[], object]] = []
        self._saved_at: int | None = None
        self._stepped_to: int | None = None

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

    @in_turn
    def log_to_tensorboard(self, folder: AnyPath) -> None:
        """From now on, also write what each display and test logs to `folder`, for TensorBoard.

        Of several ranks, all should call it, and only the first writes.
        """
        curves = Curves(folder)
        if self._state.strategy.leads:
            curves.check_writable()
            if not self.param.display:
                glog.warning("The solver sets no `display`, so TensorBoard gets no training loss.")
        self._state.curves = curves

    @in_turn
    def step(self, iterations: int) -> None:
        """Run so many iterations, testing, logging and snapshotting at the file's intervals."""
        state = self._state
        options, stop = self.param, state.iteration + operator.index(iterations)
        state.losses.restart()
        if self._stepped_to != state.iteration:  # Or this call goes on from the last, in a loop.
            self._last_display = perf_counter(), state.iteration
        while state.iteration < stop and Effect.STOP not in state.strategy.requests:
            if self._is_due(options.test_interval) and (
                state.iteration or options.test_initialization
            ):
                state.positions.note_test(state.iteration, state.strategy)
                self.run_test()
                if Effect.STOP in state.strategy.requests:
                    break
            state.watch.before_iteration(state.iteration)
            with trace.span("iteration", "solver"):
                self._executor.run(self._iteration(displays=self._is_due(options.display)))
            self._stepped_to = state.iteration
            state.show_progress()
            state.strategy.end_iteration()
            if state.strategy.take_request(Effect.SNAPSHOT) or self._is_due(options.snapshot):
                self._snapshot_in_loop()

    @in_turn
    def solve(self, state_file: AnyPath | None = None, *, allow_nan: bool = False) -> None:
        """Train until `max_iter`, from a solver state if one is given.

        Unless `allow_nan`, a loss that is not finite raises `DivergenceError`, and leaves the
        solver as it was before that iteration.
        """
        state, options = self._state, self.param
        with located(state.source):
            state.schedule.check()
            if options.snapshot_after_train and state.strategy.leads:
                state.snapshots.check_writable()
        self._begin_solving(state_file)
        try:
            with nullcontext() if allow_nan else state.watch.watching(state.iteration):
                self._train_to_the_end()
        except BadLossError as fault:
            with state.strategy.alone():
                error = state.watch.explain(fault, state.iteration)
            state.iteration = error.iteration
            state.losses.resume([], [])  # It holds the bad loss, and on a GPU later ones.
            try:
                raise error from None
            finally:
                del error  # Or it and this frame would keep each other, and the solver.

    def _train_to_the_end(self) -> None:
        state = self._state
        options, self._saved_at = self.param, None
        self.step(options.max_iter - state.iteration)
        state.graph.faults.check()
        with state.strategy.rewriting():
            state.watch.check_weights(state.iteration)  # Training ends with the same on every rank.
        is_wanted = state.strategy.take_request(Effect.SNAPSHOT) or options.snapshot_after_train
        if is_wanted and self._saved_at != state.iteration:
            self._snapshot_in_loop()
        if state.strategy.take_request(Effect.STOP):
            glog.info("Optimization stopped early.")
            return
        if self._is_due(options.display):
            state.watch.before_iteration(state.iteration)
            self._executor.forward(for_backward=False)
            state.graph.faults.check()
            self._executor.run([state.losses.prepare(batches=1)])
            state.train_loss = None
            loss = state.smoothed_loss()
            glog.info(f"Iteration {state.iteration}, loss = {loss:g}")
            if curves := self._curves:
                curves.add(state.iteration, {"solver/loss": loss})
        if self._is_due(options.test_interval):
            self.run_test()
        self.output_finish()

    @in_turn
    def apply_update(self) -> None:
        """Update the weights from the present diffs, and count an iteration."""
        self._state.strategy.before_update_by_hand()
        self._executor.run(self._update(displays=self._is_due(self.param.display)))

    @property
    def iter(self) -> int:
        """The number of updates so far."""
        return self._state.iteration

    @iter.setter
    def iter(self, iteration: int) -> None:
        state, iteration = self._state, operator.index(iteration)
        state.strategy.count_by_hand(state.iteration, iteration)
        state.iteration = iteration

    @property
    def history(self) -> list[Blob]:
        """What a snapshot holds of the update rule, such as momentum, in the blobs' `data`.

        There is a blob for each learnable parameter, and under some rules then a second for each.
        """
        return list(self._state.history_blobs)

    @property
    def train_loss(self) -> float:
        """The loss of the latest iteration. Only reading it makes the host wait for the GPU."""
        state = self._state
        if state.train_loss is None:
            state.graph.faults.check()
            state.train_loss = state.losses.latest()
        return state.train_loss

    @train_loss.setter
    def train_loss(self, loss: float) -> None:
        self._state.train_loss = float(loss)

    @property
    def max_iter(self) -> int:
        """The solver file's `max_iter`."""
        return self.param.max_iter

    @property
    def test_interval(self) -> int:
        """The solver file's `test_interval`."""
        return self.param.test_interval

    @property
    def snapshot_interval(self) -> int:
        """The solver file's `snapshot`."""
        return self.param.snapshot

    @property
    def display(self) -> int:
        """The solver file's `display`."""
        return self.param.display

    @in_turn
    def init_solve(self, state_file: AnyPath | None = "") -> None:
        """Apply `solver_mode` and `device_id` where the file states them; resume, or start at 0."""
        options = self.param
        stated = options.HasField("solver_mode")
        on_gpu = options.solver_mode == options.GPU if stated else runtime.check_mode_gpu()
        with located(self._state.source):
            if not on_gpu:
                runtime.set_mode_cpu()  # Which must not fail for want of the GPU in device_id.
            elif options.HasField("device_id") or options.device_ids:
                runtime.use_gpu(first_gpu(options))
            else:
                runtime.set_mode_gpu()
        if not state_file:
            self._state.iteration = 0
            self._state.schedule.restart()
        self._begin_solving(state_file)

    @in_turn
    def forward_backward(self) -> None:
        """Clear the parameters' diffs, and sum the gradients of `iter_size` batches into them."""
        self._executor.run(self._state.gradient_steps())
        self._state.strategy.note_diffs()

    @in_turn
    def compute_update_value(self) -> None:
        """Turn the diffs, in place, into the step to subtract: clipping, decay, rate, momentum."""
        self._state.strategy.before_update_by_hand()
        self._executor.run(self._state.update_steps(and_apply=False))
        self._state.strategy.note_diffs()

    @in_turn
    def update(self) -> None:
        """data -= diff, for every parameter."""
        self._state.strategy.before_update_by_hand(subtracts_only=True)
        self._state.updater.apply()
        self._state.strategy.after_update_by_hand(self._state.iteration)

    def get_learning_rate(self) -> float:
        """The rate of an update at the present `iter`."""
        with located(self._state.source):
            return self._state.schedule.rate(self._state.iteration)

    @property
    def lr(self) -> float:
        """The same as `get_learning_rate()`."""
        return self.get_learning_rate()

    def share_weights(self, net: Net) -> None:
        """Have `net` use the very weights that this solver trains."""
        net.share_with(self.net)

    @in_turn
    def reuse_memory(self, keep: Iterable[str] = ()) -> Self:
        """Have the blobs of all its nets take turns with the same memory. Returns the solver.

        Only inputs, outputs, losses and the blobs in `keep` stay readable.
        """
        names, nets = [keep] if isinstance(keep, str) else list(keep), [self.net, *self.test_nets]
        known = {name for net in nets for name in net.blobs}
        if unknown := [name for name in names if name not in known]:
            hint = suggestion(str(unknown[0]), known)
            raise UsageError(
                f"{self._state.source}: no net has a blob {unknown[0]!r}. {hint}".rstrip()
            )
        for net in nets:
            wanted = {*net.inputs, *net.outputs, *names}
            kept = [blob for name, blob in net.blobs.items() if name in wanted]
            if net is self.net or not executor_of(net).reuse:
                executor_of(net).reuse_memory(kept, for_training=net is self.net)
        return self

    @in_turn
    def clear_history(self) -> None:
        """Forget the momentum."""
        with self._state.strategy.rewriting():
            self._state.updater.clear_history()
            self._state.outer_state.clear()

    @in_turn
    def set_lr_mult(self, layer: str, *multipliers: float) -> None:
        """Set a layer's `lr_mult`: one for all of its blobs, or one for each. Zero freezes."""
        set_lr_mults(self._state.graph, layer, multipliers)
        self._executor.plans.forget()
        self._state.updater.follow_multipliers()

    @in_turn
    def run_test(self) -> None:
        """Run the test nets. The first with outputs `loss` or `accuracy` sets `val_...` of them."""
        self._state.graph.faults.check()
        found: dict[str, float] = {}
        with trace.span("test", "solver"), self._state.strategy.consensus(with_history=False):
            for index in range(len(self.test_nets)):
                if (scores := self._test(index)) is None:
                    break
                for name in ("loss", "accuracy"):
                    if (mean := scores.mean(name)) is not None:
                        found.setdefault(name, mean)
        self.val_loss = found.get("loss", self.val_loss)
        self.val_accuracy = found.get("accuracy", self.val_accuracy)

    test = run_test

    @in_turn
    def calculate_train_info(self) -> None:
        """Set `train_info` and `train_accuracy` from the train net's present outputs."""
        self._note_train_scores(Scores.of_last_batch(self._state.graph, self.param.ap_version))

    def output_train_info(self) -> None:
        """Log `train_info`."""
        glog.info(self.train_info)

    def output_train_loss(self) -> None:
        """Log `train_loss`."""
        glog.info(f"Iteration {self._state.iteration}, loss = {self.train_loss:g}")

    def output_learning_rate(self) -> None:
        """Log the present rate."""
        glog.info(f"Iteration {self._state.iteration}, lr = {self.get_learning_rate():g}")

    def output_finish(self) -> None:
        """Log the end of training."""
        glog.info("Optimization Done.")

    @in_turn
    def snapshot(self) -> None:
        """Write PREFIX_iter_N.caffemodel and PREFIX_iter_N.solverstate."""
        with trace.span("snapshot", "solver"):
            self._state.save()

    @in_turn
    def restore(self, state_file: AnyPath) -> None:
        """Load a solver state and its weights, and take the data and the random streams there.

        `"latest"`, or a folder, stands for the newest whole snapshot with this solver's prefix.
        """
        self._state.restore(state_file)

    @property
    def _curves(self) -> Curves | None:
        """None unless this rank writes them. Another takes that over if the first dies."""
        return self._state.curves if self._state.strategy.leads else None

    def _is_due(self, interval: int) -> bool:
        return interval != 0 and self._state.iteration % interval == 0

    def _iteration(self, displays: bool) -> Iterator[Step]:
        """With no callback, display, Python layer or other rank, all of it is one segment."""
        if has_callbacks := bool(self._on_start):
            yield self._executor.clear_step()  # The callbacks may add to the diffs.
            yield from self._on_start
        self._executor.logs_debug_info = displays and self.param.debug_info
        yield from self._state.gradient_steps(clears=not has_callbacks)
        if displays:
            yield self._display
        yield from self._on_gradients_ready
        yield from self._update(displays)

    def _update(self, displays: bool) -> Iterator[Step]:
        if displays:
            yield self.output_learning_rate
        yield from self._state.update_steps(and_apply=True)
        yield self._state.count_update
        if displays:
            yield self._state.updater.log_clipping

    def _display(self) -> None:
        state = self._state
        scores = Scores.of_last_batch(state.graph, self.param.ap_version)
        gather = state.strategy.gather
        scores = scores.pooled(gather) if scores.fits_with(gather) else scores
        self._note_train_scores(scores)
        loss, now = state.smoothed_loss(), perf_counter()
        seconds, done = now - self._last_display[0], state.iteration - self._last_display[1]
        self._last_display = now, state.iteration
        glog.info(
            f"Iteration {state.iteration} ({done / (seconds or 1):g} iter/s, "
            f"{seconds:g}s/{self.param.display} iters), loss = {loss:g}"
        )
        self.output_train_info()
        if curves := self._curves:
            own = {"solver/loss": loss, "solver/learning_rate": self.get_learning_rate()}
            curves.add(state.iteration, own | scalars_of(scores, "train"))

    def _note_train_scores(self, scores: Scores) -> None:
        self.train_info = "\n".join(_output_lines("Train", scores))
        if (accuracy := scores.mean("accuracy")) is not None:
            self.train_accuracy = accuracy

    def _begin_solving(self, state_file: AnyPath | None) -> None:
        glog.info(f"Solving {self._state.graph.name}")
        glog.info(f"Learning Rate Policy: {self.param.lr_policy}")
        if self._state.curves:
            self._state.curves.restart()
        if state_file:
            glog.info(f"Restoring previous solver status from {os.fsdecode(state_file)}")
            self.restore(state_file)

    def _test(self, index: int) -> Scores | None:
        """Returns None if a signal cut the test short."""
        state = self._state
        glog.info(f"Iteration {state.iteration}, Testing net (#{index})")
        net, batches = self.test_nets[index], self.param.test_iter[index]
        net.share_with(self.net)
        executor, loss = executor_of(net), 0.0
        scores = Scores(executor.graph, self.param.ap_version, self.param.eval_type == "detection")
        for batch in state.strategy.test_batches(index, batches):
            state.strategy.keep_alive()
            # The last display has run another pass since the final snapshot, which must stand.
            if state.strategy.take_request(Effect.SNAPSHOT) and self._saved_at != state.iteration:
                self._snapshot_in_loop()
            if Effect.STOP in state.strategy.requests:
                glog.info("Test interrupted.")
                return None
            executor.forward()
            scores.add_batch(batch)
            if self.param.test_compute_loss:
                loss += executor.read_loss() / batches
        if self.param.test_compute_loss:
            glog.info(f"Test loss: {sum(state.strategy.gather(loss)):g}")
        scores = scores.pooled(state.strategy.gather)
        by_class = scores.class_lines() if self.param.show_per_class_result else ()
        glog.info("\n".join([*by_class, *_output_lines("Test", scores)]))
        if curves := self._curves:
            curves.add(state.iteration, scalars_of(scores, f"test_{index}" if index else "test"))
        return scores

    def _snapshot_in_loop(self) -> None:
        self.snapshot()
        self._saved_at = self._state.iteration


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


class AdamWSolver(SGDSolver):
    """AdamW as PyTorch defines it, whatever `type` the file gives."""

    _fixed_type = "AdamW"


_CLASSES = {kind.__name__.removesuffix("Solver"): kind for kind in SGDSolver.__subclasses__()}
_CLASSES["SGD"] = SGDSolver


def get_solver(solver_file: AnyPath | SolverParameter, *, fork: str | None = None) -> Solver:
    """The solver of the `type` that the file, or the message, gives. `fork` is as for `Net`."""
    with fork_stated(fork):
        return solver_from(*given_solver(solver_file))


def solver_from(options: SolverParameter, source: str) -> Solver:
    kind = _CLASSES.get(options.type, Solver)  # The base class reports an unknown type.
    solver = kind.__new__(kind)
    solver._build(options, source)  # noqa: SLF001 (A second constructor.)
    return solver


def first_gpu(options: SolverParameter) -> int:
    """The one that a lone process takes, if the file gives `device_id` several times."""
    return options.device_ids[0] if options.device_ids else options.device_id


def state_of(solver: Solver) -> TrainingState:
    """For the rest of the package. A solver's own members are those that scripts may use."""
    return solver._state  # noqa: SLF001


def _output_lines(phase: str, scores: Scores) -> list[str]:
    return [f"    {phase} net output #{n}: {line}" for n, line in enumerate(scores.lines())]
