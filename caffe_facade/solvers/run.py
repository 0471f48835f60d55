"""A whole training run, as the `train` command describes it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from caffe_facade import runtime
from caffe_facade.errors import CaffeError, UsageError, located
from caffe_facade.formats.definitions import read_solver
from caffe_facade.formats.files import AnyPath
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers.nets import reload_untrained_layers
from caffe_facade.solvers.paths import snapshot_prefix, weight_files
from caffe_facade.solvers.recovery import LATEST, find_state
from caffe_facade.solvers.signals import Effect, signal_effects
from caffe_facade.solvers.solver import Solver, first_gpu, solver_from, state_of
from caffe_facade.util import glog, trace
from caffe_facade.util.progress import progress_bar


@dataclass(frozen=True)
class Overrides:
    """What the command line may say beyond the solver file."""

    gpus: Sequence[int] | None = None  # None leaves it to the file, and none means the CPU.
    snapshot: str = ""
    weights: str = ""
    level: int | None = None
    stages: Sequence[str] = ()
    signals: Mapping[str, Effect] = field(default_factory=dict)
    allow_nan: bool = False
    trace: str | None = None
    tensorboard: str | None = None


def train(
    solver_file: AnyPath, overrides: Overrides, options: SolverParameter | None = None
) -> Solver:
    """`options` are from `read_options`, if the caller has had to read them already."""
    options, source = options or read_options(solver_file, overrides), os.fsdecode(solver_file)
    _choose_device(options, source, overrides.gpus)
    solver = start(options, source, overrides)
    with trace.recording_to(overrides.trace), optimizing(solver, overrides.signals):
        solver.solve(allow_nan=overrides.allow_nan)
    return solver


def read_options(solver_file: AnyPath, overrides: Overrides) -> SolverParameter:
    if overrides.snapshot not in ("", LATEST) and overrides.weights:
        raise UsageError("Give -snapshot to resume a run, or -weights to start one, but not both.")
    options = read_solver(solver_file)
    if overrides.level is not None:
        options.train_state.level = overrides.level
    options.train_state.stage.extend(overrides.stages)
    if overrides.weights:
        options.weights[:] = [overrides.weights]
    return options


def start(options: SolverParameter, source: str, overrides: Overrides) -> Solver:
    """With the snapshot `latest`, one command both starts a run and resumes it."""
    snapshot = overrides.snapshot
    state = find_state(snapshot, options, source) if snapshot else None
    starting_weights = weight_files(options, source)
    if state:
        del options.weights[:]
    elif snapshot:
        prefix = snapshot_prefix(options, source)
        glog.warning(f"There is no snapshot {prefix}_iter_N.solverstate yet, so this run is new.")
    solver = solver_from(options, source).reuse_memory()  # No script can look at the blobs.
    if state:
        reload_untrained_layers(solver.net, solver.test_nets, starting_weights)
        glog.info(f"Resuming from {state}")
        solver.restore(state)
    if overrides.tensorboard is not None:
        solver.log_to_tensorboard(overrides.tensorboard)
    return solver


@contextmanager
def optimizing(solver: Solver, signals: Mapping[str, Effect]) -> Iterator[None]:
    """For a block that solves: it obeys the signals, and shows its progress."""
    state = state_of(solver)
    if state.strategy.leads and not solver.param.snapshot_after_train:
        try:
            state.snapshots.check_writable()
        except CaffeError as error:  # Only a signal would ask for one, so the run may go ahead.
            glog.warning(f"A signal will not be able to save this run: {error}")
    with signal_effects(state.strategy.request, signals):
        glog.info("Starting Optimization")
        with progress_bar("Training", solver.max_iter, solver.iter) as advance:
            state.show_progress = advance
            yield


def asks_for_gpu(options: SolverParameter) -> bool:
    """GPU is the field's default, but counts only where the file states it."""
    return options.HasField("solver_mode") and options.solver_mode == options.GPU


def listed_gpus(options: SolverParameter, overrides: Overrides) -> Sequence[int] | None:
    """Those of -gpu, or else of a file that gives `device_id` several times."""
    is_left_to_a_list = overrides.gpus is None and options.device_ids and asks_for_gpu(options)
    if is_left_to_a_list and not runtime.held_to_cpu("solver_mode"):
        return list(options.device_ids)
    return overrides.gpus


def _choose_device(options: SolverParameter, source: str, gpus: Sequence[int] | None) -> None:
    if gpus is None and asks_for_gpu(options):
        with located(f"{source} has `solver_mode: GPU`"):
            runtime.use_gpu(first_gpu(options))
    else:
        runtime.use_gpu(gpus[0] if gpus else None)
    if runtime.check_mode_cpu():
        glog.info("Use CPU.")
    else:
        gpu = runtime.chosen_gpu()
        glog.info(f"Using GPUs {gpu.context.index}")
        glog.info(f"GPU {gpu.context.index}: {gpu.name}")
