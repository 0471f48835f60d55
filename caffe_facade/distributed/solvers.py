"""Makes a solver one of several that train together."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from caffe_facade import runtime
from caffe_facade.backends.cpu.cgroups import cpu_quota
from caffe_facade.backends.cpu.threads import core_count, usable_cores
from caffe_facade.distributed.comm.communicator import Communicator, group_of
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.options import StrategyOptions
from caffe_facade.distributed.parameter_server.server import Server
from caffe_facade.distributed.parameter_server.shards import Shards
from caffe_facade.distributed.strategies import WORKERS
from caffe_facade.distributed.worker import Worker
from caffe_facade.errors import UsageError
from caffe_facade.solvers.solver import Solver, state_of
from caffe_facade.solvers.strategy import Strategy
from caffe_facade.util import glog

AnySolver = TypeVar("AnySolver", bound=Solver)


def multi_node_solver(
    solver: AnySolver | None, comm: Communicator, strategy: str = "allreduce", **options: Any
) -> AnySolver | None:
    """Have a solver train with those of all other ranks, from rank 0's state, and return it.

    The options are `fp16`, `sync_every`, `sync_hosts_every`, `servers`, `staleness` and
    `moving_rate`. The last `servers` ranks need no solver. They serve here until the workers
    `finish` or exit, and get None.
    """
    return join(solver, group_of(comm), StrategyOptions(strategy, **options))


@contextmanager
def synchronized(solver: Solver) -> Iterator[None]:
    """In the block, every worker's net holds the agreed weights, to save or to change.

    After it, all go on from rank 0's.
    """
    with state_of(solver).strategy.rewriting():
        yield


def finish(solver: Solver) -> None:
    """Let the servers go. Each solver is left on its own, with the agreed weights.

    It keeps its shard of the training data. Rank 0 tests, on all of the test data, and snapshots.
    """
    state = state_of(solver)
    if isinstance(worker := state.strategy, Worker):
        with worker.rewriting():
            pass
        atexit.unregister(worker.leave)
        worker.leave()
        worker.unshard_tests()
        state.strategy = Strategy(state.executor, state.updater)
        state.strategy.leads = worker.leads


def join(solver: AnySolver | None, comm: Group, strategy: StrategyOptions) -> AnySolver | None:
    if len(set(strategies := comm.allgather_obj(strategy))) > 1:
        raise UsageError(f"All ranks need the same strategy, but they ask for {strategies}.")
    workers = worker_count(comm.size, strategy)
    is_worker = comm.rank < workers
    if is_worker and not isinstance(solver, Solver):
        raise UsageError(f"Rank {comm.rank} is a worker, so it needs a solver, not {solver!r}.")
    if solver and isinstance(state_of(solver).strategy, Worker):
        raise UsageError("This solver is already multi-node. Call distributed.finish on it first.")
    _divide_cores(comm, is_worker)
    link, fellows = comm.duplicate(), range(workers) if is_worker else range(workers, comm.size)
    peers = comm.among(fellows) if strategy.server_count else comm
    glog.is_follower = comm.rank > 0
    if not (is_worker and solver):
        mode = (
            state_of(solver).executor.context.choice.mode if solver else runtime.DeviceChoice().mode
        )
        Server(link, peers.mpi, mode).serve()
        return None
    worker = WORKERS[strategy.name](
        state_of(solver), peers, strategy, Shards(link, strategy.server_count)
    )
    worker.join()
    state_of(solver).strategy = worker
    atexit.register(worker.leave)
    return solver


def worker_count(ranks: int, strategy: StrategyOptions) -> int:
    if ranks <= strategy.server_count:
        raise UsageError(
            f"The {strategy.name} strategy needs {strategy.server_count} of the ranks for servers "
            f"and at least one for a worker, but there are {ranks} in all."
        )
    return ranks - strategy.server_count


def _divide_cores(comm: Group, is_worker: bool) -> None:
    """Unless the user has chosen. Servers mostly sleep, so they take no cores from workers."""
    cores, quota = usable_cores(), cpu_quota()
    ranks = comm.allgather_obj((comm.machine, cores, quota, is_worker))
    here = [
        (their_cores, their_quota)
        for machine, their_cores, their_quota, works in ranks
        if machine == comm.machine and (works or not is_worker)
    ]
    share = len(cores) // sum(bool(cores & theirs) for theirs, _ in here)
    if quota:  # Ranks that are bound to different cores may still have one quota.
        share = min(share, quota.cores // sum(quota == theirs for _, theirs in here))
    if share < core_count() and "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("CAFFE_FACADE_THREADS", str(max(1, share)))
