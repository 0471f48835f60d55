import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import distributed
from tests.distributed.nets import lone_ranks, make_solver, write_data
from tests.distributed.support import run_ranks
from tests.support import assert_all_close, assert_close, weights_of

BATCH = 64


class Run(NamedTuple):
    strategy: str = "allreduce"
    options: dict = {}  # noqa: RUF012
    net: str = "small"
    solver: str = ""
    kind: str = "flat"
    hosts: tuple = ()
    steps: int = 20
    batch: int = BATCH

    @property
    def servers(self):
        return self.options.get("servers", int(self.strategy in ("server", "async", "elastic")))


def joined(run, gpu=False):
    rank = distributed.create_communicator().rank
    comm = distributed.create_communicator(run.kind, host=run.hosts[rank] if run.hosts else None)
    if gpu:
        caffe.set_device(rank % caffe.device_count())
        caffe.set_mode_gpu()
    batch = run.batch // (comm.size - run.servers)
    # Only rank 0's seed may count.
    solver = make_solver(run.net, batch, f"{run.solver} random_seed: {1 + rank}", f"rank{rank}")
    return distributed.multi_node_solver(solver, comm, run.strategy, **run.options), comm


def train_each(runs, gpu=False):
    """For each run: a worker's own weights and then the team's, or None on a server."""
    results = []
    for run in runs:
        if solver := joined(run, gpu)[0]:
            solver.step(run.steps)
            own = weights_of(solver.net)
            distributed.finish(solver)
        results.append(solver and (own, weights_of(solver.net)))
    return results


def train(ranks, runs, gpu=False):
    for run in runs:
        write_data(run.net)
    by_run = zip(*run_ranks(ranks, train_each, runs, gpu), strict=True)
    return [list(filter(None, results)) for results in by_run]


def assert_same_as_one_process(ranks, runs, gpu=False):
    for run, workers in zip(runs, train(ranks, runs, gpu), strict=True):
        alone = make_solver(run.net, run.batch, run.solver)
        start = weights_of(alone.net)
        alone.step(run.steps)
        assert len(workers) == ranks - run.servers
        assert np.abs(alone.net.params_data[0] - start[0]).max() > 1e-3
        for own, _ in workers:
            for actual, expected, first in zip(
                own, alone.net.params_data, workers[0][0], strict=True
            ):
                np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, err_msg=str(run))
                np.testing.assert_array_equal(actual, first)


CLIPPED = "clip_gradients: 0.3"
ADAM = 'type: "Adam" base_lr: 0.002 delta: 0.0001'
ADAMW = 'type: "AdamW" base_lr: 0.002 delta: 0.0001 weight_decay: 0.5'


@pytest.mark.parametrize(
    ("ranks", "runs"),
    [
        (
            2,
            [
                Run("allreduce", net="lenet"),
                Run("average", net="lenet"),
                Run("allreduce", net="shared", steps=4),
                Run("allreduce", net="shared", steps=4, solver="iter_size: 2", kind="naive"),
                Run("allreduce", solver=f"{ADAM} {CLIPPED}"),
                Run("allreduce", solver=f"{ADAMW} {CLIPPED}"),
                Run("server", solver=f"{ADAMW} {CLIPPED}"),
                Run("async", solver=f"{ADAMW} {CLIPPED}"),
            ],
        ),
        (
            4,
            [
                Run("allreduce", net="lenet"),
                Run("average", net="lenet"),
                Run("server", {"servers": 2}, "lenet"),
                Run("average", {"servers": 2}, "lenet"),
                Run("server", {"servers": 2}, solver=f"{ADAM} {CLIPPED}"),
                Run("server", {"servers": 3}, "shared", "iter_size: 2", steps=4),
                Run("async", {"servers": 3}, solver=f"{ADAM} {CLIPPED}"),
                Run("allreduce", kind="hierarchical", hosts="abaa"),
                Run("average", kind="hierarchical"),
            ],
        ),
        (5, [Run("server", net="lenet"), Run("average", {"servers": 1})]),
    ],
)
def test_workers_that_split_a_batch_get_the_weights_of_one_process(ranks, runs):
    assert_same_as_one_process(ranks, runs)


@pytest.mark.gpu
def test_they_do_so_on_gpus():
    kinds = ("naive", "flat", "hierarchical")
    runs = [Run(name, kind=k, hosts="aabb") for name in ("allreduce", "average") for k in kinds]
    runs += [Run("server", {"servers": 2}, solver=CLIPPED), Run("average", {"servers": 2})]
    assert_same_as_one_process(4, [run._replace(batch=8) for run in runs], gpu=True)


@pytest.mark.gpu
@pytest.mark.nccl
def test_they_do_so_over_nccl():
    runs = [Run(name, kind="pure_nccl", batch=8) for name in ("allreduce", "average")]
    runs.append(Run(net="shared", kind="pure_nccl", batch=2, steps=2))
    assert_same_as_one_process(min(2, caffe.device_count()), runs, gpu=True)


def test_half_precision_rounds_the_gradient_and_no_more():
    runs = [
        Run(options={"fp16": True}, kind=k, hosts="aab", batch=48) for k in ("flat", "hierarchical")
    ]
    results, alone = train(3, runs), make_solver("small", 48)
    alone.step(20)
    for (first, _), *others in results:
        assert_all_close(first, alone.net.params_data, 2e-3)
        assert not np.allclose(first[0], alone.net.params_data[0], rtol=0, atol=1e-6)
        assert all(np.array_equal(own[0], first[0]) for own, _ in others)


def average_by_hand(solvers):
    mean = [
        np.mean(arrays, 0) for arrays in zip(*(s.net.params_data for s in solvers), strict=True)
    ]
    for solver in solvers:
        solver.net.params_data = mean


def test_local_steps_are_averaged_within_hosts_and_less_often_between_them():
    # Tests and snapshots between two exchanges must leave each worker's own state as it was.
    looks = "test_iter: 2 test_interval: 3 snapshot: 5"
    options = {"sync_every": 2, "sync_hosts_every": 6}
    (workers,) = train(4, [Run("average", options, solver=looks, hosts="abab", steps=11)])
    solvers = lone_ranks(4, "small", BATCH // 4)
    for step in range(1, 12):
        for solver in solvers:
            solver.step(1)
        if step % 2 == 0:
            for group in [solvers] if step % 6 == 0 else [solvers[::2], solvers[1::2]]:
                average_by_hand(group)
    for (own, _), solver in zip(workers, solvers, strict=True):
        assert_all_close(own, solver.net.params_data)
    average_by_hand(solvers)
    assert_all_close(workers[1][1], solvers[0].net.params_data)


OUTER = {"sync_every": 3, "outer_lr": 0.7, "outer_momentum": 0.9}


@pytest.mark.torch
def test_the_outer_step_is_pytorchs_nesterov_step_on_the_mean_change(device):
    import torch

    looks = "test_iter: 2 test_interval: 4 snapshot: 5"
    runs = [Run("average", OUTER, solver=looks, steps=11, batch=12)]
    runs.append(runs[0]._replace(options=OUTER | {"servers": 1}))
    results = train(3, runs, device == "gpu")
    caffe.set_mode_cpu()
    for workers in results:
        solvers = lone_ranks(len(workers), "small", 12 // len(workers))
        shared = [torch.tensor(array) for array in solvers[0].net.params_data]
        outer = torch.optim.SGD(shared, lr=0.7, momentum=0.9, nesterov=True)
        for steps in 3, 3, 3, 2:
            for solver in solvers:
                solver.net.params_data = [tensor.numpy() for tensor in shared]
                solver.step(steps)
            for tensor, *own in zip(shared, *(s.net.params_data for s in solvers), strict=True):
                tensor.grad = tensor - torch.tensor(np.mean(own, 0))
            outer.step()
        for (own, _), solver in zip(workers, solvers, strict=True):
            assert_all_close(own, solver.net.params_data)


def resume_outer_steps(run):
    """From the middle of a round. A lone worker's mean is its own state, so nothing may change."""
    results = []
    for restores in "never", "before joining", "after joining":
        solver = make_solver(run.net, run.batch, run.solver)
        if restores == "before joining":
            solver.restore("latest")
        distributed.multi_node_solver(solver, distributed.create_communicator(), "average", **OUTER)
        solver.step(7 * (restores != "before joining") + 2 * (restores == "after joining"))
        if restores == "never":
            solver.snapshot()
        elif restores == "after joining":
            solver.restore("latest")
        solver.step(13 - solver.iter)
        results.append(weights_of(solver.net))
    return results


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_a_snapshot_holds_the_outer_steps_state_and_any_solver_resumes_from_it(kind):
    write_data("small")
    run = Run(solver=f"snapshot_format: {kind}", batch=8)
    ((unbroken, *resumed),) = run_ranks(1, resume_outer_steps, run)
    for weights in resumed:
        assert_all_close(weights, unbroken, 1e-6)
    (alone := make_solver("small", 8)).restore("latest")
    assert alone.iter == 7


def push_in_turn(run):
    """Worker 1 makes all its steps, and only then worker 0."""
    solver, comm = joined(run)
    if solver:
        while comm.rank == 0 and not Path("done").exists():
            time.sleep(0.01)
        solver.step(run.steps)
        Path("done").touch()
        distributed.finish(solver)
    return solver and weights_of(solver.net)


def test_asynchronous_servers_apply_each_gradient_as_it_comes():
    write_data("small")
    run = Run("async", {"servers": 2}, solver=f'lr_policy: "fixed" {CLIPPED}', steps=3, batch=16)
    result = run_ranks(4, push_in_turn, run)[0]
    server = make_solver("small", 8, f"{run.solver} base_lr: 0.01")  # Half the workers' rate.
    for worker in reversed(lone_ranks(2, "small", 8, run.solver)):
        for _ in range(3):  # Worker 0's first gradient is from the weights at the start.
            worker.forward_backward()
            server.net.params_diff = worker.net.params_diff
            server.apply_update()
            worker.net.params_data = server.net.params_data
    assert_all_close(result, server.net.params_data)


def test_an_elastic_worker_and_the_centre_move_towards_each_other(device):
    options = {"sync_every": 3, "servers": 2, "moving_rate": 0.25}
    run = Run("elastic", options, solver="test_iter: 1 test_interval: 4", steps=10, batch=8)
    (((own, team),),) = train(3, [run], device == "gpu")
    caffe.set_mode_cpu()
    solver = make_solver("small", 8)
    centre = weights_of(solver.net)
    for _ in range(3):
        solver.step(3)
        for weights, middle in zip(solver.net.params_data, centre, strict=True):
            move = 0.25 * (weights - middle)
            weights -= move
            middle += move
    solver.step(1)
    assert_all_close(own, solver.net.params_data)
    assert_all_close(team, centre)


def run_ahead_of_a_held_worker(run, expected):
    """Worker 0 holds its first step back. Returns how many steps worker 1 has begun by then."""
    solver, comm = joined(run)
    begun, name = [], f"{run.strategy}{expected}_"

    def hold():
        if solver.iter == 0:
            while not Path(f"{name}{expected}").exists():
                time.sleep(0.01)
            time.sleep(0.5)
            begun.extend(Path().glob(f"{name}*"))

    if solver:
        mark = lambda: Path(f"{name}{solver.iter + 1}").touch()  # noqa: E731
        solver.add_callback(mark if comm.rank else hold, lambda: None)
        solver.step(run.steps)
        distributed.finish(solver)
    return len(begun)


def run_ahead_in_each(runs):
    return [run_ahead_of_a_held_worker(*run) for run in runs]


def test_workers_run_apart_by_the_staleness_or_else_by_any_distance():
    write_data("small")
    runs = [
        (Run("server", {"staleness": 3, "servers": 2}), 4),
        (Run("elastic", {"servers": 2}), 20),
        (Run("async", {"staleness": 2, "servers": 2}), 3),
        (Run("async", {"servers": 2}), 20),
    ]
    assert run_ranks(4, run_ahead_in_each, runs)[0] == [4, 20, 3, 20]


EVERY_STRATEGY = [
    Run("allreduce"),
    Run("average", {"sync_every": 4}),
    Run("average", {"servers": 1}),
    Run("server"),
    Run("server", {"staleness": 2}),
    Run("elastic", {"sync_every": 2}),
    Run("async", {"staleness": 1}),
    Run("average", {"sync_every": 4, "outer_lr": 0.7, "outer_momentum": 0.5}),
]


def solve_each(runs):
    results = []
    for run in runs:
        if solver := joined(run)[0]:
            solver.solve()
            statistics = [blob.data.copy() for blob in solver.net.params["norm"]]
            distributed.finish(solver)
        results.append(solver and (solver.val_accuracy, statistics))
    return results


def test_every_strategy_trains_a_net_with_batch_norm_and_clipping():
    write_data("normalized")
    options = f"{CLIPPED} base_lr: 0.1 max_iter: 60 test_iter: 20 test_interval: 30 display: 20"
    runs = [run._replace(net="normalized", solver=options, batch=48) for run in EVERY_STRATEGY]
    for run, first, second, _ in zip(runs, *run_ranks(3, solve_each, runs), strict=True):
        assert first[0] == second[0] > 0.95, run
        assert_all_close(first[1], second[1], 0)
        assert_close(first[1][2], [sum(0.999**step for step in range(61))], 1e-3)


def test_statistics_are_the_mean_of_what_each_worker_saw():
    runs = [
        Run(name, net="normalized", solver="base_lr: 0", steps=5, batch=48)
        for name in ("server", "elastic")
    ]
    results, solvers = train(3, runs), lone_ranks(2, "normalized", 24, "base_lr: 0")
    for solver in solvers:
        solver.step(5)
    for workers in results:
        for (own, _), solver in zip(workers, solvers, strict=True):
            assert_all_close(own, solver.net.params_data)
    average_by_hand(solvers)
    for workers in results:
        assert_all_close(workers[0][1], solvers[0].net.params_data)


def score_train_and_finish(runs):
    """Test losses at the start and after `finish`, and the worker's own weights and diffs."""
    results = []
    for run in runs:
        if solver := joined(run)[0]:
            solver.run_test()
            first = solver.val_loss
            solver.step(run.steps)
            own = weights_of(solver.net), [diff.copy() for diff in solver.net.params_diff]
            distributed.finish(solver)
            solver.run_test()
        results.append(solver and (first, solver.val_loss, *own))
    return results


def test_frozen_and_recurrent_nets_and_tests_of_fewer_batches_than_workers():
    write_data("small")
    common = "clip_gradients: 0.01 test_interval: 99 test_initialization: false snapshot_diff: true"
    runs = [
        Run(strategy, net=net, solver=f"{common} test_iter: {batches}", steps=3, batch=12)
        for net, batches, strategies in [
            ("recurrent", 4, ["allreduce", "server"]),
            ("frozen", 2, ["allreduce", "average", "server", "elastic"]),
            ("small", 2, ["server"]),
        ]
        for strategy in strategies
    ]
    for run, first, second, _ in zip(
        runs, *run_ranks(3, score_train_and_finish, runs), strict=True
    ):
        alone = make_solver(run.net, run.batch, run.solver)
        alone.run_test()
        assert first[0] == second[0] == pytest.approx(alone.val_loss, rel=1e-6), run
        assert_all_close(first[2], second[2], 0)
        if run.net == "frozen":
            assert first[1] == pytest.approx(alone.val_loss, rel=1e-6), run
        if run.net == "small":
            alone.step(run.steps)
            np.testing.assert_allclose(first[3][-1], alone.net.params_diff[-1], rtol=0, atol=1e-7)
