"""`sync_batch_norm`: workers that split a batch normalise it as one process does."""

import re

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import distributed
from tests.distributed.jobs import TRAIN, TROUBLE, run
from tests.distributed.nets import make_solver, solver_file, write_data
from tests.distributed.support import run_ranks
from tests.distributed.test_strategies import Run, assert_same_as_one_process
from tests.support import assert_all_close, assert_close, inputs, layer, weights_of, write

SYNCED = {"sync_batch_norm": True}


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_kind_gives_the_weights_and_statistics_of_one_process(ranks):
    runs = [
        Run("allreduce", SYNCED, "norms", batch=48),
        Run("allreduce", SYNCED, "norms", "iter_size: 2", "hierarchical", "aab", 5, 48),
        Run("average", SYNCED, "norms", batch=48),
        Run("server", SYNCED, "norms", batch=48),
    ]
    assert_same_as_one_process(ranks, runs)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flat", pytest.param("pure_nccl", marks=pytest.mark.nccl)])
def test_it_does_so_on_gpus(kind):
    runs = [Run("allreduce", SYNCED, "norms", kind=kind, steps=4, batch=12)]
    assert_same_as_one_process(2 if kind == "flat" else min(2, caffe.device_count()), runs, True)


@pytest.mark.usefixtures("job_files")
def test_the_command_does_so_while_it_reuses_memory():
    options = "max_iter: 10 display: 3 test_iter: 2 test_interval: 5"
    run(*TRAIN, solver_file("norms", 12, options), "-workers=2", "-sync_batch_norm")
    (alone := make_solver("norms", 24, f'{options} snapshot_prefix: "alone"')).solve()
    weights = weights_of(alone.net)
    alone.net.copy_from("run_iter_10.caffemodel")
    assert_all_close(alone.net.params_data, weights)


ROWS = [slice(0, 5), slice(5, 5), slice(5, 7)]
X, DY = np.random.default_rng(0).normal(50, 2, (2, 7, 4, 3)).astype(np.float32)


def normalize_rows():
    comm = distributed.create_communicator()
    text = "force_backward: true " + inputs(x=(1, 4, 3)) + layer("BatchNorm")
    net = write(text, f"net{comm.rank}.prototxt")
    solver = caffe.get_solver(write(f'net: "{net}" lr_policy: "fixed"', f"s{comm.rank}.prototxt"))
    net, rows = distributed.multi_node_solver(solver, comm, **SYNCED).net, ROWS[comm.rank]
    net.blobs["x"].reshape(*X[rows].shape)
    y = net.forward(x=X[rows])["y"].copy()
    dx, variance = net.backward(y=DY[rows])["x"].copy(), net.params["batchnorm"][1].data.copy()
    distributed.finish(solver)
    return y, dx, variance, net.forward()["y"] if comm.rank == 0 else None


def test_batches_may_differ_in_size_or_be_empty_and_finish_leaves_each_net_alone():
    ys, dxs, variances, (alone, *_) = zip(*run_ranks(3, normalize_rows), strict=True)

    def mean(values):
        return values.mean((0, 2), np.float64, keepdims=True)

    def deviation(x):
        return np.sqrt(mean((x - mean(x)) ** 2) + 1e-5)

    y = (X - mean(X)) / deviation(X)
    assert_close(np.concatenate(ys), y)
    assert_close(np.concatenate(dxs), (DY - mean(DY) - y * mean(DY * y)) / deviation(X), 1e-4)
    assert_all_close(variances, [X.var((0, 2), np.float64, ddof=1)] * 3)
    assert_close(alone, (X[:5] - mean(X[:5])) / deviation(X[:5]))


@pytest.mark.usefixtures("job_files")
def test_one_rank_can_replay_its_bad_iteration_alone():
    write_data("norms")
    write(TROUBLE.replace("exec(self.param_str)", "bottom[0].data[0] = float('nan')"), "trouble.py")
    python = 'python_param { module: "trouble" layer: "Trouble" }'
    solver = solver_file(
        "norms", 8, "max_iter: 99", layers=layer("Python", "scores", "scores", python)
    )
    log = run(*TRAIN, solver, "-workers=2", "-sync_batch_norm", status=1)
    assert re.search(r"rank 1: .* the loss is nan at iteration 69\.", log)
