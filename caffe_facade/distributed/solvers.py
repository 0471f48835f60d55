"""Makes a solver one of several that train together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from caffe_facade import runtime
from caffe_facade.backends.cpu.cgroups import cpu_quota
from caffe_facade.backends.cpu.threads import core_count, usable_cores
from caffe_facade.distributed.comm import mpi, waiting
from caffe_facade.distributed.comm.communicator import Communicator, group_of
from caffe_facade.distributed.comm.group import Group
from caffe_facade.distributed.parameter_server.server import Server
from caffe_facade.distributed.parameter_server.shards import Shards
from caffe_facade.distributed.strategies.allreduce import AllReduce
from caffe_facade.distributed.strategies.averaging import ElasticAveraging, ModelAveraging
from caffe_facade.distributed.strategies.options import StrategyOptions
from caffe_facade.distributed.strategies.server import AsynchronousServer, ParameterServer
from caffe_facade.distributed.strategies.worker import Worker
from caffe_facade.errors import UsageError
from caffe_facade.solvers.solver import Solver, state_of
from caffe_facade.solvers.strategy import Strategy
from caffe_facade.util import glog

AnySolver = TypeVar("AnySolver", bound=Solver)
_WORKERS: dict[str, type[Worker]] = {
    "allreduce": AllReduce,
    "average": ModelAveraging,
    "server": ParameterServer,
    "async": AsynchronousServer,
    "elastic": ElasticAveraging,
}


def multi_node_solver(
    solver: AnySolver | None, comm: Communicator, strategy: str = "allreduce", **options: Any
) -> AnySolver | None:
    """Have a solver train with those of all other ranks, from rank 0's state, and return it.

    The options are `fp16`, `sync_batch_norm`, `sync_every`, `sync_hosts_every`, `outer_lr`,
    `outer_momentum`, `servers`, `staleness` and `moving_rate`. The last `servers` ranks need no
    solver. They serve here until the workers `finish` or exit, and get None.
    """
    member = join(solver, group_of(comm), StrategyOptions(strategy, **options))
    if isinstance(member, Server):
        member.serve()
        return None
    return solver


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
        mpi.before_finalizing.remove(worker.leave)
        worker.leave()
        worker.unshard_tests()
        state.strategy = Strategy(state.executor, state.updater)
        state.strategy.leads = worker.leads


def join(solver: Solver | None, comm: Group, strategy: StrategyOptions) -> Worker | Server:
    if len(set(strategies := comm.allgather_obj(strategy))) > 1:
        raise UsageError(f"All ranks need the same strategy, but they ask for {strategies}.")
    workers = worker_count(comm.size, strategy)
    is_worker = comm.rank < workers
    if is_worker and not isinstance(solver, Solver):
        raise UsageError(f"Rank {comm.rank} is a worker, so it needs a solver, not {solver!r}.")
    if solver and isinstance(state_of(solver).strategy, Worker):
        raise UsageError("This solver is already multi-node. Call distributed.finish on it first.")
    _divide_cores(comm, is_worker)
    link, peers = connect(comm, strategy.server_count)
    if not (is_worker and solver):
        mode = (
            state_of(solver).executor.context.choice.mode if solver else runtime.DeviceChoice().mode
        )
        return Server(link, peers.mpi, mode)
    worker = _WORKERS[strategy.name](
        state_of(solver), peers, strategy, Shards(link, strategy.server_count)
    )
    worker.join()
    state_of(solver).strategy = worker
    mpi.before_finalizing.append(worker.leave)
    return worker


def connect(comm: Group, servers: int) -> tuple[mpi.MpiComm, Group]:
    """The link between workers and servers, and the group of the ranks of this one's kind."""
    workers, glog.is_follower = comm.size - servers, comm.rank > 0
    fellows = range(workers) if comm.rank < workers else range(workers, comm.size)
    return comm.duplicate(), comm.among(fellows) if servers else comm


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
    neighbours = sum(machine == comm.machine for machine, *_ in ranks)
    waiting.has_own_core = share > 0 and neighbours == len(here)  # No server needs one too.
    if share < core_count() and "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("CAFFE_FACADE_THREADS", str(max(1, share)))
