"""A solver's state, and the separate calls that make up an iteration."""

import operator
import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import ClassVar, Self

from caffe_facade import glog, rng, runtime
from caffe_facade.engine.plan import Work
from caffe_facade.errors import DefinitionError, UsageError, located
from caffe_facade.formats.definitions import read_solver
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.refusals import located_in, refuse_solver_fields
from caffe_facade.formats.spelling import suggestion
from caffe_facade.net import Net
from caffe_facade.net.freezing import set_lr_mults
from caffe_facade.net.movable import Movable
from caffe_facade.net.scores import Scores
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.divergence import DivergenceWatch
from caffe_facade.solvers.finetuning import load_starting_weights
from caffe_facade.solvers.losses import LossWindow
from caffe_facade.solvers.marks import Marks
from caffe_facade.solvers.nets import build_nets
from caffe_facade.solvers.paths import snapshot_prefix, weight_files
from caffe_facade.solvers.rules import RULES
from caffe_facade.solvers.schedules import Schedule
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.snapshots import Snapshots
from caffe_facade.solvers.team import Team
from caffe_facade.solvers.updater import Updater


class StepwiseSolver(Movable):
    """`forward_backward`, `compute_update_value`, `update` and `iter += 1` make one step."""

    _fixed_type: ClassVar[str | None] = None

    def __init__(self, solver_file: AnyPath) -> None:
        self._build(read_solver(solver_file), os.fsdecode(solver_file))

    def _build(self, options: SolverParameter, source: str) -> None:
        self.param, self._source = options, source
        options.type = self._fixed_type or options.type
        if options.snapshot and not options.HasField("snapshot_prefix"):
            options.snapshot_prefix = snapshot_prefix(options, source)
        with located_in(source):
            refuse_solver_fields(options)
            _check(options)
            if options.random_seed >= 0:
                rng.seed_new_streams(options.random_seed)
            self.net, self.test_nets = build_nets(options, source)
            self._graph, self._passes = self.net._graph, self.net._passes
            self._engines = self.net._engines
            self._updater = Updater(
                options, self._graph.parameters.learnable, self._graph.faults, self._engines
            )
            self._team = Team(self._passes, self._updater)
            self._schedule = Schedule(options)
            self._snapshots = Snapshots(options, source, self._graph, self._updater, self._schedule)
            if options.snapshot and self._team.leads:
                self._snapshots.check_writable()
            load_starting_weights([self.net, *self.test_nets], weight_files(options, source))
        for net in self.test_nets:
            net._passes.logs_debug_info = options.debug_info
        self._losses = LossWindow(options.average_loss, self._passes)
        self._marks = Marks(self.net, self.test_nets, self._losses)
        self._watch = DivergenceWatch(options, source, self.net, self._schedule)
        self._iter = 0
        self._saved_at: int | None = None
        self._train_loss: float | None = 0.0  # None while it has not been fetched.
        self.train_accuracy = self.val_loss = self.val_accuracy = 0.0
        self.train_info = ""
        glog.info("Solver scaffolding done.")

    @property
    def iter(self) -> int:
        """The number of updates so far."""
        return self._iter

    @iter.setter
    def iter(self, iteration: int) -> None:
        self._iter = operator.index(iteration)

    @property
    def train_loss(self) -> float:
        """The loss of the latest iteration. Only reading it makes the host wait for the GPU."""
        if self._train_loss is None:
            self._graph.faults.check()
            self._train_loss = self._losses.latest()
        return self._train_loss

    @train_loss.setter
    def train_loss(self, loss: float) -> None:
        self._train_loss = float(loss)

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

    def init_solve(self, state_file: AnyPath | None = "") -> None:
        """Apply `solver_mode` and `device_id` where the file states them; resume, or start at 0."""
        options = self.param
        stated = options.HasField("solver_mode")
        on_gpu = options.solver_mode == options.GPU if stated else runtime.check_mode_gpu()
        with located(self._source):
            if not on_gpu:
                runtime.set_mode_cpu()  # Which must not fail for want of the GPU in device_id.
            elif options.HasField("device_id"):
                runtime.use_gpu(options.device_id)
            else:
                runtime.set_mode_gpu()
        if not state_file:
            self._iter = self._schedule.step = 0
        self._begin_solving(state_file)

    def forward_backward(self) -> None:
        """Clear the parameters' diffs, and sum the gradients of `iter_size` batches into them."""
        self._find_gradients()

    def compute_update_value(self) -> None:
        """Turn the diffs, in place, into the step to subtract: clipping, decay, rate, momentum."""
        self._compute_update(and_apply=False)

    def update(self) -> None:
        """data -= diff, for every parameter."""
        self._updater.apply()
        self._team.after_update(self._iter + 1)

    def get_learning_rate(self) -> float:
        """The rate of an update at the present `iter`."""
        with located(self._source):
            return self._schedule.rate(self._iter)

    @property
    def lr(self) -> float:
        """The same as `get_learning_rate()`."""
        return self.get_learning_rate()

    def share_weights(self, net: Net) -> None:
        """Have `net` use the very weights that this solver trains."""
        net.share_with(self.net)

    def reuse_memory(self, keep: Iterable[str] = ()) -> Self:
        """Have the blobs of all its nets take turns with the same memory. Returns the solver.

        Only inputs, outputs, losses and the blobs in `keep` stay readable.
        """
        names, nets = [keep] if isinstance(keep, str) else list(keep), [self.net, *self.test_nets]
        known = {name for net in nets for name in net.blobs}
        if unknown := [name for name in names if name not in known]:
            hint = suggestion(str(unknown[0]), known)
            raise UsageError(f"{self._source}: no net has a blob {unknown[0]!r}. {hint}".rstrip())
        for net in nets:
            wanted = {*net.inputs, *net.outputs, *names}
            kept = [blob for name, blob in net.blobs.items() if name in wanted]
            if net is self.net or not net._passes.reuse:
                net._passes.reuse_memory(kept, for_training=net is self.net)
        return self

    def clear_history(self) -> None:
        """Forget the momentum."""
        with self._team.rewriting():
            self._updater.clear_history()

    def set_lr_mult(self, layer: str, *multipliers: float) -> None:
        """Set a layer's `lr_mult`: one for all of its blobs, or one for each. Zero freezes."""
        set_lr_mults(self._graph, layer, multipliers)
        self._passes.plans.forget()
        self._updater.follow_multipliers()

    def run_test(self) -> None:
        """Run the test nets. The first with outputs `loss` or `accuracy` sets `val_...` of them."""
        self._graph.faults.check()
        found: dict[str, float] = {}
        with self._team.consensus(with_history=False):
            for index in range(len(self.test_nets)):
                if (scores := self._test(index)) is None:
                    break
                for name in ("loss", "accuracy"):
                    if (mean := scores.mean(name)) is not None:
                        found.setdefault(name, mean)
        self.val_loss = found.get("loss", self.val_loss)
        self.val_accuracy = found.get("accuracy", self.val_accuracy)

    test = run_test

    def calculate_train_info(self) -> None:
        """Set `train_info` and `train_accuracy` from the train net's present outputs."""
        self._note_train_scores(Scores.of_last_batch(self._graph))

    def output_train_info(self) -> None:
        """Log `train_info`."""
        glog.info(self.train_info)

    def output_train_loss(self) -> None:
        """Log `train_loss`."""
        glog.info(f"Iteration {self._iter}, loss = {self.train_loss:g}")

    def output_learning_rate(self) -> None:
        """Log the present rate."""
        glog.info(f"Iteration {self._iter}, lr = {self.get_learning_rate():g}")

    def output_finish(self) -> None:
        """Log the end of training."""
        glog.info("Optimization Done.")

    def snapshot(self) -> None:
        """Write PREFIX_iter_N.caffemodel and PREFIX_iter_N.solverstate."""
        with self._team.consensus(with_history=True):
            self._watch.check_weights(self._iter)
            marks = self._marks.gather(self._iter, self._team)
            if self._team.leads:
                with located(self._source):
                    self._snapshots.save(self._iter, marks)

    def restore(self, state_file: AnyPath) -> None:
        """Load a solver state and its weights, and take the data and the random streams there.

        `"latest"`, or a folder, stands for the newest whole snapshot with this solver's prefix.
        """
        with self._team.rewriting():
            self._iter, marks = self._snapshots.restore(state_file)
        self._marks.resume(self._iter, marks, self._team)

    def _note_train_scores(self, scores: Scores) -> None:
        self.train_info = "\n".join(_output_lines("Train", scores))
        if (accuracy := scores.mean("accuracy")) is not None:
            self.train_accuracy = accuracy

    def _begin_solving(self, state_file: AnyPath | None) -> None:
        glog.info(f"Solving {self._graph.name}")
        glog.info(f"Learning Rate Policy: {self.param.lr_policy}")
        if state_file:
            glog.info(f"Restoring previous solver status from {os.fsdecode(state_file)}")
            self.restore(state_file)

    @property
    def _can_run_as_one(self) -> bool:
        return self._team.is_alone and self._passes.can_run_as_one

    def _find_gradients(self, clears: bool = True) -> None:
        if clears and self._can_run_as_one:
            self._run_as_one()
            return
        self._team.begin_iteration()
        for batch in range(self.param.iter_size):
            with self._passes.fresh_gradients() if clears and not batch else nullcontext():
                self._passes.forward(add_to_loss=batch > 0)
                (self._passes if batch + 1 < self.param.iter_size else self._team).backward()
        self._losses.add(self.param.iter_size)
        self._train_loss = None

    def _run_as_one(self, update: Work | None = None) -> None:
        """One plan for each batch. The last also notes the loss, and makes the update."""
        batches = self.param.iter_size
        for batch in range(batches - 1):
            self._passes.run_as_one(batch == 0, None)
        ending = self._losses.prepare(batches)
        self._passes.run_as_one(batches == 1, ending.then(update) if update else ending)
        self._train_loss = None

    def _compute_update(self, and_apply: bool) -> None:
        with located(self._source):
            self._team.compute_update(self._iter, self._schedule.advance(self._iter), and_apply)

    def _test(self, index: int) -> Scores | None:
        """Returns None if a signal cut the test short."""
        glog.info(f"Iteration {self._iter}, Testing net (#{index})")
        net, batches = self.test_nets[index], self.param.test_iter[index]
        net.share_with(self.net)
        scores, loss = Scores(net._graph), 0.0
        for _ in self._team.test_batches(index, batches):
            self._team.keep_alive()
            # The last display has run another pass since the final snapshot, which must stand.
            if self._take_request(Effect.SNAPSHOT) and self._saved_at != self._iter:
                self._snapshot_in_loop()
            if Effect.STOP in self._team.requests:
                glog.info("Test interrupted.")
                return None
            net._passes.forward()
            scores.add_batch()
            if self.param.test_compute_loss:
                loss += net._passes.read_loss() / batches
        if self.param.test_compute_loss:
            glog.info(f"Test loss: {sum(self._team.gather(loss)):g}")
        scores = scores.pooled(self._team.gather)
        glog.info("\n".join(_output_lines("Test", scores)))
        return scores

    def _snapshot_in_loop(self) -> None:
        self.snapshot()
        self._saved_at = self._iter

    def _take_request(self, effect: Effect) -> bool:
        if requested := effect in self._team.requests:
            self._team.requests.discard(effect)
        return requested


def _output_lines(phase: str, scores: Scores) -> list[str]:
    return [f"    {phase} net output #{n}: {line}" for n, line in enumerate(scores.lines())]


def _check(options: SolverParameter) -> None:
    if options.type not in RULES:
        raise DefinitionError(
            f"unknown solver type {options.type!r}. {suggestion(options.type, RULES)}"
            f"The types are: {', '.join(RULES)}."
        )
    for name in ("average_loss", "iter_size"):
        if (value := getattr(options, name)) < 1:
            raise DefinitionError(f"{name} is {value}, but must be at least 1.")
