import multiprocessing
import sys

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import distributed
from caffe_facade.errors import UsageError
from tests.distributed.nets import make_solver, write_data
from tests.distributed.support import run_ranks, try_ranks
from tests.distributed.test_strategies import Run, joined
from tests.support import assert_all_close, assert_close, layer, weights_of, write

SHAPES = [(), (0, 3), (5, 7), (2**20 + 3,)]


def values_of(rank):
    return [np.random.default_rng(rank).random(shape, np.float32) for shape in SHAPES]


def blobs_of(rank, side):
    blobs = [caffe.Blob(shape) for shape in SHAPES]
    for blob, values in zip(blobs, values_of(rank), strict=True):
        getattr(blob, side)[...] = values
    return blobs


def message_of(call):
    with pytest.raises(caffe.CaffeError) as raised:
        call()
    return str(raised.value)


def use_communicators(gpu):
    if gpu:
        caffe.set_mode_gpu()
    world = distributed.create_communicator()
    rank, seen = world.rank, {"one host": (world.size, world.intra_rank, world.intra_size)}
    for kind in "naive", "flat", "hierarchical":
        comm = distributed.create_communicator(kind, host="xyx"[rank])
        comm.average(blobs := blobs_of(rank, "diff"), diff=True)
        seen[kind] = [blob.diff for blob in blobs]
    comm.broadcast(blobs := blobs_of(rank, "data"), root=2)
    seen["broadcast"], seen["two hosts"] = [b.data for b in blobs], comm.intra_rank
    seen["objects"] = comm.bcast_obj(rank, 1), comm.allgather_obj(-rank), comm.scatter_obj("abc")
    seen["errors"] = [
        message_of(lambda: comm.average([caffe.Blob([1 + rank // 2])])),
        message_of(lambda: comm.scatter_obj("ab")),
        message_of(lambda: comm.bcast_obj(0, root=3)),
        message_of(lambda: distributed.create_communicator(["flat", "naive"][rank % 2])),
    ]
    return seen


def test_communicators_average_broadcast_and_pass_objects(device):
    mean = [np.mean(arrays, 0) for arrays in zip(*map(values_of, range(3)), strict=True)]
    for rank, seen in enumerate(run_ranks(3, use_communicators, device == "gpu")):
        assert (seen["one host"], seen["two hosts"]) == ((3, rank, 3), [0, 0, 1][rank])
        for kind in "naive", "flat", "hierarchical":
            assert_all_close(seen[kind], mean, 1e-6)
        assert_all_close(seen["broadcast"], values_of(2), 0)
        assert seen["objects"] == (1, [0, -1, -2], "abc"[rank])
        expected = "Rank 2 gives blobs of [(2,)]", "3 values", "0 to 2", "the same communicator"
        assert all(part in text for part, text in zip(expected, seen["errors"], strict=True))


def test_an_unknown_communicator_is_refused_before_mpi_starts():
    with pytest.raises(UsageError, match="naive, flat, hierarchical, pure_nccl"):
        distributed.create_communicator("ring")
    assert "mpi4py.MPI" not in sys.modules


def script(solver):
    """What users do between steps. It must come out the same on one rank and on several."""
    for _ in range(3):
        solver.forward_backward()
        solver.compute_update_value()
        solver.update()
        solver.iter += 1
    solver.set_lr_mult("conv1", 0)
    solver.param.weight_decay = 0.01
    solver.step(3)
    with distributed.synchronized(solver):
        solver.net.params["ip1"][0].data[...] *= 0.5
    solver.set_lr_mult("conv1", 1, 3)
    solver.step(2)
    solver.snapshot()
    solver.step(5)  # Back at the same records, as a round takes 5 steps.
    solver.restore("run_iter_8.solverstate")
    solver.step(2)
    solver.clear_history()
    solver.step(2)
    return solver.iter, weights_of(solver.net)


def under_each(runs, work):
    results = []
    for run in runs:
        solver = joined(run)[0]
        results.append(solver and work(solver))
        if solver:
            distributed.finish(solver)
    return results


def test_scripts_can_freeze_edit_restore_and_step_by_hand():
    write_data("small")
    runs = [Run(batch=40), Run("average", batch=40), Run("server", {"servers": 2}, batch=40)]
    results = run_ranks(4, under_each, runs, script)
    expected = script(make_solver("small", 40))
    for iteration, weights in results[0] + results[1]:
        assert iteration == expected[0] == 12
        assert_all_close(weights, expected[1])


def tie_and_train(solver):
    solver.step(1)
    solver.net.params["a"][0] = solver.net.params["e"][0]
    solver.step(3)
    return weights_of(solver.net)


def test_ranks_can_tie_parameters_by_assignment():
    write_data("unshared")
    options = "clip_gradients: 0.5"
    runs = [Run(name, net="unshared", solver=options, batch=12) for name in ("allreduce", "server")]
    expected = tie_and_train(make_solver("unshared", 12, options))
    for weights in run_ranks(3, under_each, runs, tie_and_train)[0]:
        assert_all_close(weights, expected)


def join_badly():
    comm = distributed.create_communicator()
    name = f"rank{comm.rank}"
    solver, unlike = make_solver("small", 4, name=name), ["small", "normalized"][comm.rank]
    errors = [
        message_of(lambda: distributed.multi_node_solver(make_solver(unlike, 4, name=name), comm)),
        message_of(lambda: distributed.multi_node_solver(solver, comm, fp16=comm.rank == 1)),
        message_of(lambda: distributed.multi_node_solver(solver, comm, "server", servers=2)),
    ]
    solver.param.display = comm.rank
    errors.append(message_of(lambda: distributed.multi_node_solver(solver, comm)))
    solver.param.display = 0
    distributed.multi_node_solver(solver, comm)
    solver.set_lr_mult(["conv1", "ip1"][comm.rank], 0)
    return [*errors, message_of(lambda: solver.step(1))]


def test_ranks_that_differ_are_refused_at_the_start_and_after_a_change():
    write_data("small")
    for errors in run_ranks(2, join_badly):
        assert "rank 1 has blob 0 of 'norm', (3,)" in errors[0]
        assert "rank 0 has blob 0 of 'ip1', (7, 12)" in errors[0]
        assert "the same strategy" in errors[1]
        assert "at least one for a worker" in errors[2]
        assert "the same display, but rank 1's solver has 1, and rank 0's 0" in errors[3]
        assert "rank 1 has blob 0 of 'conv1', (3, 1, 3, 3), with lr_mult 1" in errors[4]


def leave_a_barrier(how):
    comm = distributed.create_communicator(timeout=30)
    if comm.rank == 0:
        comm.barrier()
    elif how == "raise":
        raise KeyError("lost it")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "rank 1 failed with KeyError: 'lost it'"),
        ("return", "rank 1 finished early, with rank 0 left waiting"),
    ],
)
def test_a_script_that_abandons_the_others_ends_the_job(how, message):
    job = try_ranks(2, leave_a_barrier, how)
    assert job.returncode != 0
    assert message in job.stderr


def pycaffe_rank(uid, rank, count, net, options):
    """The calls of a multi-GPU script for pycaffe."""
    caffe.set_mode_gpu()
    caffe.set_device(rank)
    caffe.set_solver_count(count)
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)
    options += f' random_seed: {1 + rank} snapshot_prefix: "rank{rank}"'
    solver = make_solver(net, 2, options, f"rank{rank}")
    solver.set_lr_mult("scores", 0)
    nccl = caffe.NCCL(solver, uid)
    solver.set_lr_mult("scores", 1)
    nccl.bcast()
    solver.add_callback(nccl)
    solver.net.after_backward(nccl)
    solver.step(2)
    return weights_of(solver.net)


@pytest.mark.gpu
@pytest.mark.nccl
def test_pycaffes_multi_gpu_scripts_run(tmp_path):
    write_data("shared")
    assert caffe.has_nccl()
    count, uid, options = (
        min(2, caffe.device_count()),
        caffe.NCCL.new_uid(),
        "iter_size: 2 snapshot: 2",
    )
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        calls = [(uid, rank, count, "shared", options) for rank in range(count)]
        results = pool.starmap(pycaffe_rank, calls, chunksize=1)
    assert [path.name for path in tmp_path.glob("*.caffemodel")] == ["rank0_iter_2.caffemodel"]
    (alone := make_solver("shared", 2 * count, options)).step(2)
    for weights in results:
        assert_all_close(weights, alone.net.params_data)


def test_the_solver_rank_and_count_shard_training_data_only():
    write_data("small")
    whole = make_solver("small", 12, "test_iter: 1 test_interval: 1")
    caffe.set_solver_count(3)
    caffe.set_solver_rank(2)
    part = make_solver("small", 4, "test_iter: 1 test_interval: 1")
    for net in whole.net, part.net, *whole.test_nets, *part.test_nets:
        net.forward()
    assert (caffe.solver_rank(), caffe.solver_count()) == (2, 3)
    assert_close(part.net.blobs["data"].data, whole.net.blobs["data"].data[2::3], 0)
    assert_close(*(solver.test_nets[0].blobs["data"].data for solver in (part, whole)), 0)
    caffe.set_solver_rank(3)
    with pytest.raises(UsageError, match="rank is 3, but the solver count is only 3"):
        make_solver("small", 4)


def test_a_pycaffe_rank_reads_all_of_the_arrays_that_it_is_given():
    caffe.set_solver_count(2)
    caffe.set_solver_rank(1)
    options = "memory_data_param { batch_size: 4 channels: 1 height: 1 width: 1 }"
    net = caffe.Net(write(layer("MemoryData", "", "x y", options), "net.prototxt"), caffe.TRAIN)
    rows = np.arange(4, dtype=np.float32)
    net.set_input_arrays(rows.reshape(4, 1, 1, 1), rows)
    assert net.forward()["y"].ravel().tolist() == [0, 1, 2, 3]
