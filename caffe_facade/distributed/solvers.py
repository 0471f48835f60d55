"""Makes a solver one of several that train together."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from caffe_facade import glog, runtime
from caffe_facade.backends.cpu.threads import usable_cores
from caffe_facade.distributed.communicator import Communicator
from caffe_facade.distributed.server import Server
from caffe_facade.distributed.shards import Shards
from caffe_facade.distributed.strategies import WORKERS
from caffe_facade.distributed.strategy import Strategy
from caffe_facade.distributed.worker import Worker
from caffe_facade.errors import UsageError
from caffe_facade.solvers import Solver
from caffe_facade.solvers.team import Team

AnySolver = TypeVar("AnySolver", bound=Solver)


def multi_node_solver(
    solver: AnySolver | None, comm: Communicator, strategy: str = "allreduce", **options: Any
) -> AnySolver | None:
    """Have a solver train with those of all other ranks, from rank 0's state, and return it.

    The options are `fp16`, `sync_every`, `sync_hosts_every`, `servers`, `staleness` and
    `moving_rate`. The last `servers` ranks need no solver. They serve here until the workers
    `finish` or exit, and get None.
    """
    return join(solver, comm, Strategy(strategy, **options))


@contextmanager
def synchronized(solver: Solver) -> Iterator[None]:
    """In the block, every worker's net holds the team's weights, to save or to change.

    After it, all go on from rank 0's.
    """
    with solver._team.rewriting():
        yield


def finish(solver: Solver) -> None:
    """Let the servers go. Each solver is left on its own, with the team's weights.

    It keeps its shard of the training data. Rank 0 tests, on all of the test data, and snapshots.
    """
    if isinstance(worker := solver._team, Worker):
        with worker.rewriting():
            pass
        atexit.unregister(worker.leave)
        worker.leave()
        worker.unshare_tests()
        solver._team = Team(solver._passes, solver._updater)
        solver._team.leads = worker.leads


def join(solver: AnySolver | None, comm: Communicator, strategy: Strategy) -> AnySolver | None:
    if len(set(strategies := comm.allgather_obj(strategy))) > 1:
        raise UsageError(f"All ranks need the same strategy, but they ask for {strategies}.")
    workers = worker_count(comm.size, strategy)
    is_worker = comm.rank < workers
    if is_worker and not isinstance(solver, Solver):
        raise UsageError(f"Rank {comm.rank} is a worker, so it needs a solver, not {solver!r}.")
    if solver and isinstance(solver._team, Worker):
        raise UsageError("This solver is already multi-node. Call distributed.finish on it first.")
    _divide_cores(comm, is_worker)
    link, fellows = comm._private(), range(workers) if is_worker else range(workers, comm.size)
    team = comm._among(fellows) if strategy.server_count else comm
    glog.is_follower = comm.rank > 0
    if not (is_worker and solver):
        mode = solver._engines.placement.mode if solver else runtime.Placement().mode
        Server(link, team._mpi, mode).serve()
        return None
    worker = WORKERS[strategy.name](solver, team, strategy, Shards(link, strategy.server_count))
    worker.join()
    solver._team = worker
    atexit.register(worker.leave)
    return solver


def worker_count(ranks: int, strategy: Strategy) -> int:
    if ranks <= strategy.server_count:
        raise UsageError(
            f"The {strategy.name} strategy needs {strategy.server_count} of the ranks for servers "
            f"and at least one for a worker, but there are {ranks} in all."
        )
    return ranks - strategy.server_count


def _divide_cores(comm: Communicator, is_worker: bool) -> None:
    """Unless the user has chosen. Servers mostly sleep, so they take no cores from workers."""
    cores = usable_cores()
    ranks = comm.allgather_obj((comm._machine, cores, is_worker))
    rivals = sum(
        machine == comm._machine and bool(cores & theirs) and (works or not is_worker)
        for machine, theirs, works in ranks
    )
    if rivals > 1 and "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("CAFFE_FACADE_THREADS", str(max(1, len(cores) // rivals)))
