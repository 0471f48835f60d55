"""The `train` command, on however many ranks."""

import functools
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
from caffe_facade.distributed.one_run import require_one_net, require_one_solver
from caffe_facade.distributed.parameter_server.server import Server
from caffe_facade.distributed.solvers import connect, join, worker_count
from caffe_facade.distributed.strategies.options import StrategyOptions
from caffe_facade.distributed.strategies.worker import Worker
from caffe_facade.distributed.survivors import Survivors
from caffe_facade.distributed.traces import tracing
from caffe_facade.errors import CaffeError, UsageError, located
from caffe_facade.proto.caffe_pb2 import SolverParameter
from caffe_facade.solvers import run
from caffe_facade.solvers.paths import snapshot_prefix
from caffe_facade.solvers.recovery import SnapshotFinder
from caffe_facade.solvers.run import Overrides
from caffe_facade.solvers.signals import INTERRUPTED_STATUS
from caffe_facade.solvers.solver import Solver, state_of
from caffe_facade.util import glog


@dataclass(frozen=True)
class Job:
    solver_file: str
    overrides: Overrides
    strategy: StrategyOptions = field(default_factory=StrategyOptions)
    communicator: str | None = None  # None chooses the one that suits the machines.
    timeout: float = watchdog.DEFAULT_TIMEOUT
    is_independent: bool = False  # Of the other processes that its launcher has started.
    min_workers: int | None = None  # None ends the job when any rank dies.


def run_job(job: Job, command_line: Sequence[str], workers: int | None, restarts: int) -> int:
    """Train in this process, as one rank, or by starting the ranks. Returns the exit status."""
    gpus = job.overrides.gpus or ()
    if job.is_independent:
        _require_enough(1, job)
        if (workers or len(gpus) or 1) + job.strategy.server_count > 1 or restarts:
            raise UsageError("-independent is one process, with no -workers, servers or -restarts.")
        run.train(job.solver_file, job.overrides)
        return 0
    size = mpi.job_size()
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
    options = run.read_options(job.solver_file, job.overrides)
    workers = workers or len(run.listed_gpus(options, job.overrides) or ()) or 1
    _require_enough(workers, job)
    if workers + job.strategy.server_count == 1 and not restarts:
        run.train(job.solver_file, job.overrides, options)
        return 0
    snapshots = SnapshotFinder(snapshot_prefix(options, job.solver_file))
    size = workers + job.strategy.server_count
    tolerant, signals = bool(job.min_workers), job.overrides.signals
    return launcher.launch(command_line, size, restarts, tolerant, snapshots, signals)


def _require_enough(workers: int, job: Job) -> None:
    if workers < (job.min_workers or 0):
        raise UsageError(f"-min_workers is {job.min_workers}, but the job has only {workers}.")


def _run_rank(job: Job) -> None:
    """Any failure ends the process, and with it all others."""
    if job.min_workers:
        mpi.forgo_finalizing()
    comm = group_of(create_communicator(timeout=job.timeout))
    glog.is_follower = comm.rank > 0
    try:
        if mpi.under_own_launcher():
            launcher.unblock_signals()
        if comm.rank == 0:
            _obey_launcher()
        _take_part(job, comm)
        if mpi.under_own_launcher():
            launcher.report_success()
    except KeyboardInterrupt:
        watchdog.abort("", INTERRUPTED_STATUS)
    except Exception as error:
        watchdog.let_rank_0_speak_first()
        if isinstance(error, CaffeError):
            print(f"caffe-facade: error: rank {comm.rank}: {error}", file=sys.stderr)
        else:
            print(f"On rank {comm.rank}: {traceback.format_exc()}", end="", file=sys.stderr)
        watchdog.abort("")


@functools.cache
def _obey_launcher() -> None:
    if mpi.under_own_launcher():
        threading.Thread(target=launcher.obey_launcher, daemon=True).start()


def _take_part(job: Job, comm: Group) -> None:
    overrides, workers = job.overrides, worker_count(comm.size, job.strategy)
    _require_enough(workers, job)
    if job.min_workers and not mpi.is_fault_tolerant():
        raise UsageError(
            "-min_workers needs ranks that outlive one another. Start them with -workers, or with "
            "Open MPI 5's `mpiexec --with-ft ulfm`."
        )
    options = run.read_options(job.solver_file, overrides)
    require_one_solver(comm, options, job.solver_file, overrides.snapshot)
    if comm.rank:  # Rank 0 sends their contents on, so only its host needs these files.
        overrides = replace(overrides, snapshot="")
        del options.weights[:]
    places = comm.allgather_obj((comm.machine, _choose_gpu(comm, options, job)))[:workers]
    comm = comm.among(range(comm.size), job.communicator or _best_kind(comm, places))
    survivors = Survivors(comm, job.strategy.server_count, job.min_workers is not None)
    with tracing(overrides.trace, comm, lambda: not survivors.lost):
        solver = None
        if comm.rank < workers:
            _log_places(comm, places, job)
            _set_rank(comm.rank, workers)
            solver = run.start(options, job.solver_file, overrides)
        require_one_net(comm, state_of(solver).graph if solver else None)
        member = join(solver, comm, job.strategy)
        # A launcher may signal the servers too, and a late signal must not fail the job.
        _ignore(overrides.signals)
        if isinstance(member, Server):
            _serve(member, survivors, job)
        elif solver:
            _train(solver, member, survivors, job)
    survivors.part()


def _serve(server: Server, survivors: Survivors, job: Job) -> None:
    def rejoin(comm: Group) -> None:
        link, peers = connect(comm, job.strategy.server_count)
        server.rejoin(link, peers.mpi)

    survivors.outlast(server.serve, rejoin)


def _train(solver: Solver, worker: Worker, survivors: Survivors, job: Job) -> None:
    def solve() -> None:
        solver.solve(allow_nan=job.overrides.allow_nan)
        worker.leave()

    def rejoin(comm: Group) -> None:
        link, peers = connect(comm, job.strategy.server_count)
        _set_rank(peers.rank, peers.size)
        owes_snapshot, are_too_few = worker.rejoin(peers, link), peers.size < (job.min_workers or 0)
        loss = f"Lost so far: {watchdog.rank_names(survivors.lost)}. Workers left: {peers.size}"
        if peers.rank == 0:
            _obey_launcher()
            glog.warning(f"{loss}, at iteration {solver.iter}.")
        interval = solver.snapshot_interval  # The death may have come between a step and this.
        if (
            owes_snapshot
            or are_too_few
            or (interval and solver.iter and solver.iter % interval == 0)
        ):
            solver.snapshot()
        if are_too_few:
            raise CaffeError(
                f"{loss}, but -min_workers is {job.min_workers}. Start again with -snapshot latest."
            )

    if job.min_workers:
        worker.note_position()
    with run.optimizing(solver, job.overrides.signals):
        survivors.outlast(solve, rejoin)


def _set_rank(rank: int, workers: int) -> None:
    """For Python layers that read data."""
    ranks.set_solver_count(workers)
    ranks.set_solver_rank(rank)


def _log_places(comm: Group, places: list[tuple[int, int | None]], job: Job) -> None:
    gpus = ", ".join(str(gpu) for _, gpu in places if gpu is not None)
    glog.info(f"Using GPUs {gpus}" if gpus else "Use CPU.")
    glog.info(
        f"Workers: {len(places)}, servers: {job.strategy.server_count}, "
        f"hosts: {len(set(comm.hosts))}, strategy: {job.strategy.name}, communicator: {comm.kind}"
    )


def _ignore(signals: Iterable[str]) -> None:
    for name in signals:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def _choose_gpu(comm: Group, options: SolverParameter, job: Job) -> int | None:
    gpus = run.listed_gpus(options, job.overrides)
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
