"""The `train` command, on however many ranks."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from caffe_facade import ranks, runtime
from caffe_facade.backends.cuda import nccl
from caffe_facade.backends.cuda.device import require_device
from caffe_facade.distributed import launcher, watchdog
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.communicator import create_communicator, group_of
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.options import StrategyOptions
from caffe_facade.distributed.solvers import join, worker_count
from caffe_facade.errors import CaffeError, UsageError, located
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers import run
from caffe_facade.solvers.paths import snapshot_prefix
from caffe_facade.solvers.recovery import SnapshotFinder
from caffe_facade.solvers.run import Overrides
from caffe_facade.solvers.signals import INTERRUPTED_STATUS
from caffe_facade.util import glog


@dataclass(frozen=True)
class Job:
    solver_file: str
    overrides: Overrides
    strategy: StrategyOptions = field(default_factory=StrategyOptions)
    communicator: str | None = None  # None chooses the one that suits the machines.
    timeout: float = watchdog.DEFAULT_TIMEOUT


def run_job(job: Job, command_line: Sequence[str], workers: int | None, restarts: int) -> int:
    """Train in this process, as one rank, or by starting the ranks. Returns the exit status."""
    gpus, size = job.overrides.gpus or (), mpi.launched_size()
    if gpus and len(set(gpus)) < len(gpus):
        raise UsageError("-gpu names a GPU twice. For more workers than GPUs, give -workers.")
    if mpi.under_own_launcher() or (size or 1) > 1:
        if not mpi.under_own_launcher() and (workers or restarts):
            raise UsageError(
                f"mpiexec or srun has started {size} ranks already, so -workers and -restarts "
                "cannot start any. Leave them out."
            )
        _run_rank(job)
        return 0
    workers = workers or len(gpus) or 1
    if workers + job.strategy.server_count == 1 and not restarts:
        run.train(job.solver_file, job.overrides)
        return 0
    options = run.read_options(job.solver_file, job.overrides)
    snapshots = SnapshotFinder(snapshot_prefix(options, job.solver_file))
    size = workers + job.strategy.server_count
    return launcher.launch(command_line, size, restarts, snapshots, job.overrides.signals)


def _run_rank(job: Job) -> None:
    """Any failure ends the process, and with it all others."""
    comm = group_of(create_communicator(timeout=job.timeout))
    glog.is_follower = comm.rank > 0
    try:
        if comm.rank == 0 and mpi.under_own_launcher():
            threading.Thread(target=launcher.obey_launcher, daemon=True).start()
        _train(job, comm)
    except KeyboardInterrupt:
        watchdog.abort("", INTERRUPTED_STATUS)
    except Exception as error:
        watchdog.let_rank_0_speak_first()
        if isinstance(error, CaffeError):
            print(f"caffe-facade: error: rank {comm.rank}: {error}", file=sys.stderr)
        else:
            print(f"On rank {comm.rank}: {traceback.format_exc()}", end="", file=sys.stderr)
        watchdog.abort("")


def _train(job: Job, comm: Group) -> None:
    overrides, workers = job.overrides, worker_count(comm.size, job.strategy)
    if comm.rank:  # Rank 0 sends them on, so only its host needs these files.
        overrides = replace(overrides, snapshot="", weights="")
    options = run.read_options(job.solver_file, overrides)
    if comm.rank:
        del options.weights[:]
    places = comm.allgather_obj((comm.machine, _choose_gpu(comm, options, job)))[:workers]
    comm = comm.among(range(comm.size), job.communicator or _best_kind(comm, places))
    if comm.rank >= workers:
        _ignore(overrides.signals)  # A launcher may signal every rank.
        join(None, comm, job.strategy)
        return
    gpus = ", ".join(str(gpu) for _, gpu in places if gpu is not None)
    glog.info(f"Using GPUs {gpus}" if gpus else "Use CPU.")
    glog.info(
        f"Workers: {workers}, servers: {comm.size - workers}, hosts: {len(set(comm.hosts))}, "
        f"strategy: {job.strategy.name}, communicator: {comm.kind}"
    )
    ranks.set_solver_count(workers)  # For Python layers that read data.
    ranks.set_solver_rank(comm.rank)
    solver = run.start(options, job.solver_file, overrides.snapshot)
    join(solver, comm, job.strategy)
    _ignore(overrides.signals)  # Once training is over, so that a late one cannot fail the job.
    run.optimize(solver, overrides)


def _ignore(signals: Iterable[str]) -> None:
    for name in signals:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def _choose_gpu(comm: Group, options: SolverParameter, job: Job) -> int | None:
    gpus = job.overrides.gpus
    if gpus is None and run.asks_for_gpu(options) and not runtime.held_to_cpu("solver_mode"):
        first, count = options.device_id, runtime.device_count()
        with located(f"{job.solver_file} has `solver_mode: GPU`"):
            require_device(first)
        gpus = [*range(first, count), *range(first)]
    runtime.use_gpu(gpus[comm.intra_rank % len(gpus)] if gpus else None)
    return runtime.chosen_gpu().context.index if runtime.check_mode_gpu() else None


def _best_kind(comm: Group, places: list[tuple[int, int | None]]) -> str:
    own_gpus = all(gpu is not None for _, gpu in places) and len(set(places)) == len(places) > 1
    if own_gpus and all(comm.allgather_obj(nccl.available())[: len(places)]):
        return "pure_nccl"
    return "hierarchical" if 1 < len({host for host, _ in places}) < len(places) else "flat"
