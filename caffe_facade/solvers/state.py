"""All that a solver holds, and the steps that make up one of its iterations."""

from collections.abc import Callable, Iterator
from itertools import chain

from caffe_facade import rng
from caffe_facade.blob import Blob
from caffe_facade.errors import DefinitionError, located
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.names import suggestion
from caffe_facade.formats.unsupported_fields import located_in
from caffe_facade.net.average_precision import AP_VERSIONS
from caffe_facade.net.executor import Backward, Executor, Forward, Step, end_segment
from caffe_facade.net.net import executor_of
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.connectivity import Connectivity
from caffe_facade.solvers.divergence import DivergenceWatch
from caffe_facade.solvers.losses import LossWindow
from caffe_facade.solvers.nets import build_nets, load_starting_weights
from caffe_facade.solvers.paths import snapshot_prefix, weight_files
from caffe_facade.solvers.positions import Positions
from caffe_facade.solvers.rules import RULES
from caffe_facade.solvers.schedules import Schedule
from caffe_facade.solvers.snapshots import Snapshots
from caffe_facade.solvers.strategy import Strategy
from caffe_facade.solvers.tensorboard import Curves
from caffe_facade.solvers.updater import Updater
from caffe_facade.util import glog
from caffe_facade.util.fork_safety import cached_property


class TrainingState:
    def __init__(self, options: SolverParameter, source: str) -> None:
        """`source` says where the options came from, for errors and for relative paths."""
        self.options, self.source = options, source
        if options.snapshot and not options.HasField("snapshot_prefix"):
            options.snapshot_prefix = snapshot_prefix(options, source)
        with located_in(source):
            _check(options)
            if options.random_seed >= 0:
                rng.seed_new_streams(options.random_seed)
            self.net, self.test_nets = build_nets(options, source)
            self.executor = executor = executor_of(self.net)
            self.graph = graph = executor.graph
            parameters = graph.parameters.learnable
            self.updater = Updater(options, parameters, graph.faults, executor.context)
            self._connectivity = Connectivity(graph, self.updater)
            self.strategy = Strategy(executor, self.updater)
            self.schedule = Schedule(options)
            self.snapshots = Snapshots(options, source, graph, self.updater, self.schedule)
            if options.snapshot and self.strategy.leads:
                self.snapshots.check_writable()
            load_starting_weights([self.net, *self.test_nets], weight_files(options, source))
        for tester in self.test_executors:
            tester.logs_debug_info = options.debug_info
        self.losses = LossWindow(options.average_loss, executor)
        self.positions = Positions(executor, self.test_executors, self.losses)
        self.watch = DivergenceWatch(options, source, executor, self.schedule)
        self.iteration = 0
        # That of model averaging's outer step, on its way to or from a snapshot. It is kept under
        # its iteration, and so lapses when training goes on.
        self.outer_state: dict[int, list[HostArray]] = {}
        self.train_loss: float | None = 0.0  # None while it has not been fetched.
        self.show_progress: Callable[[], object] = lambda: None  # It must not look at the nets.
        self.curves: Curves | None = None
        glog.info("Solver scaffolding done.")

    @property
    def test_executors(self) -> list[Executor]:
        return [executor_of(net) for net in self.test_nets]

    @cached_property
    def history_blobs(self) -> list[Blob]:
        blobs = [Blob(tensor.shape) for tensor in self.updater.history]
        context = self.executor.context
        for blob, tensor in zip(blobs, self.updater.history, strict=True):
            blob.values, tensor.choice, tensor.segments = tensor, context.choice, context.segments
        return blobs

    def gradient_steps(self, clears: bool = True) -> Iterator[Step]:
        """Sum the gradients of `iter_size` batches in the parameters' diffs, and note the loss."""
        executor, batches = self.executor, self.options.iter_size
        self.strategy.begin_iteration()
        sets_grads = clears and executor.may_set_grads
        layers = len(self.graph.nodes)
        executor.require_room(Forward(0, layers, True), Backward(0, layers, sets_grads))
        if clears:
            yield executor.clear_step(sets_grads)
        for batch in range(batches):
            yield from executor.forward_steps(add_to_loss=batch > 0)
            if batch == batches - 1:
                yield from self.strategy.backward_steps(sets_grads)
            else:
                yield from executor.backward_steps(sets_grads=sets_grads)
                yield end_segment  # Before the data layers overwrite this batch.
            sets_grads = False
        self.train_loss = None
        yield self.losses.prepare(batches)
        if self.schedule.needs_loss(self.iteration):
            yield self._tell_schedule_the_loss

    def smoothed_loss(self) -> float:
        """The mean over all ranks, each of which must ask."""
        losses = self.strategy.gather(self.losses.smoothed())
        return sum(losses) / len(losses)

    def _tell_schedule_the_loss(self) -> None:
        self.graph.faults.check()
        self.schedule.note_loss(self.iteration, self.smoothed_loss())

    def update_steps(self, and_apply: bool) -> Iterator[Step]:
        """Turn the diffs into the step to subtract, and subtract it if `and_apply`."""
        with located(self.source):
            rate = self.schedule.advance(self.iteration)
        update = self.strategy.update_steps(self.iteration, rate, and_apply)
        return chain(self._connectivity.steps(), update)

    def count_update(self) -> None:
        self.iteration += 1
        self.outer_state.clear()
        self.strategy.after_update(self.iteration)

    def save(self) -> None:
        with self.strategy.consensus(with_history=True):
            self.watch.check_weights(self.iteration)
            positions = self.positions.gather(self.iteration, self.strategy)
            if self.strategy.leads:
                with located(self.source):
                    outer = self.outer_state.get(self.iteration, [])
                    self.snapshots.save(self.iteration, positions, outer)

    def restore(self, state_file: AnyPath) -> None:
        with self.strategy.rewriting():
            saved = self.snapshots.restore(state_file)
            self.iteration, self.outer_state = saved.iteration, {saved.iteration: saved.outer}
        self.positions.resume(self.iteration, saved.extras.rank, self.strategy)
        if self.curves:
            self.curves.restart()


def _check(options: SolverParameter) -> None:
    if options.type not in RULES:
        raise DefinitionError(
            f"unknown solver type {options.type!r}. {suggestion(options.type, RULES)}"
            f"The types are: {', '.join(RULES)}."
        )
    choices = {"eval_type": ["classification", "detection"], "ap_version": list(AP_VERSIONS)}
    for name, known in choices.items():
        if (given := getattr(options, name)) not in known:
            raise DefinitionError(
                f"{name} is {given!r}. {suggestion(given, known)}"
                f"It must be one of: {', '.join(known)}."
            )
    for name in ("average_loss", "iter_size"):
        if (value := getattr(options, name)) < 1:
            raise DefinitionError(f"{name} is {value}, but must be at least 1.")
