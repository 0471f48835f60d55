"""A communicator's calls on arrays of every kind."""

import sys

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import distributed
from caffe_facade.distributed.comm import buffers
from caffe_facade.distributed.launcher import mpiexec
from tests.distributed import support
from tests.distributed.jobs import run
from tests.distributed.nets import make_solver, write_data
from tests.distributed.support import CUDA_AWARE_MPI, run_ranks
from tests.distributed.test_api import message_of
from tests.support import assert_all_close, weights_of


def values_of(rank, is_large):
    shapes = (5, 7), (2**20 + 3 if is_large else 3,)  # A large one takes two messages.
    return [np.random.default_rng(rank).random(shape, np.float32) for shape in shapes]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def hold(form, values):
    """What to give the communicator, and a function that reads the values back."""
    if form in ("blobs", "gpuarrays", "gpu dlpack"):
        blobs = [caffe.Blob(array.shape) for array in values]
        for blob, array in zip(blobs, values, strict=True):
            blob.data[...] = array
        given = {"layer": blobs}
        if form == "gpuarrays":
            given = [blob.data_as_pycuda_gpuarray() for blob in blobs]
        if form == "gpu dlpack":
            given = [OnlyDlpack(blob.data_view) for blob in blobs]
        return given, lambda: [blob.data.copy() for blob in blobs]
    arrays = [np.asfortranarray(array) for array in values]
    return arrays if form == "numpy" else list(map(OnlyDlpack, arrays)), lambda: arrays


def make_every_call(kinds, forms, gpu=False):
    from mpi4py import MPI

    rank, seen = MPI.COMM_WORLD.rank, {}
    if gpu:
        caffe.set_device(rank % caffe.device_count())
        caffe.set_mode_gpu()
    for kind in kinds:
        comm = distributed.create_communicator(kind, host="xyx"[rank])
        calls = {
            "average": comm.average,
            "sum": comm.sum,
            "broadcast": lambda given, comm=comm: comm.broadcast(given, root=1),
            "relay": lambda given, comm=comm: relay(comm, given),
            "split": comm.split(rank == 1).sum,
        }
        for form in forms:
            for name, call in calls.items():
                is_large = (kind, form) == (kinds[-1], forms[0])
                given, read = hold(form, values_of(rank, is_large))
                call(given)
                seen[kind, form, name, is_large] = read()
    return seen


def relay(comm, given):
    """From rank 2 to 0, and from there to 1."""
    if comm.rank < 2:
        assert comm.recv(given, [None, 0][comm.rank]) == [2, 0][comm.rank]
    if comm.rank != 1:
        comm.send(given, (comm.rank + 1) % 3)


def assert_every_call_worked(results):
    for rank, seen in enumerate(results):
        split = [1] if rank == 1 else [0, 2]
        sources = {"broadcast": [1], "relay": [2], "split": split}
        assert seen
        for (_, _, call, is_large), arrays in seen.items():
            terms = (values_of(source, is_large) for source in sources.get(call, range(3)))
            share = 1 / 3 if call == "average" else 1
            assert_all_close(arrays, [sum(each) * share for each in zip(*terms, strict=True)], 1e-6)


OVER_MPI = ["naive", "flat", "hierarchical"]


def test_every_call_works_in_place_on_the_host():
    assert_every_call_worked(run_ranks(3, make_every_call, OVER_MPI, ["blobs", "numpy", "dlpack"]))


@pytest.mark.gpu
def test_lent_gpuarrays_go_through_every_call():
    assert_every_call_worked(run_ranks(3, make_every_call, OVER_MPI, ["gpuarrays"], True))


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.simulator  # For three GPUs.
def test_nccl_takes_arrays_of_every_kind():
    forms = ["gpuarrays", "gpu dlpack", "blobs", "numpy"]
    assert_every_call_worked(run_ranks(3, make_every_call, ["pure_nccl"], forms, True))


def make_calls_without_staging():
    buffers.PinnedArray = None
    return make_every_call(["flat"], ["gpuarrays"], True)


@pytest.mark.gpu
@pytest.mark.cuda_aware_mpi
def test_a_cuda_aware_mpi_gets_the_device_memory_itself(monkeypatch):
    # Over TCP, as the simulator cannot share memory between processes.
    settings = {
        "opal_cuda_support": "1",
        "pml": "ob1",
        "btl": "self,tcp",
        "btl_tcp_if_include": "lo",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"OMPI_MCA_{name}", value)
    monkeypatch.setenv("MPI4PY_LIBMPI", str(CUDA_AWARE_MPI / "lib/libmpi.so.40"))
    monkeypatch.setattr(
        support, "mpiexec", lambda n: [CUDA_AWARE_MPI / "bin/mpiexec", *mpiexec(n)[1:]]
    )
    assert_every_call_worked(run_ranks(3, make_calls_without_staging))


@pytest.mark.gpu
def test_a_nets_parameters_can_be_assigned_from_gpuarrays():
    write_data("small")
    caffe.set_mode_gpu()
    source, target = (make_solver("small", 2, f"random_seed: {seed}").net for seed in (1, 2))
    target.params_data = [b.data_as_pycuda_gpuarray() for bs in source.params.values() for b in bs]
    assert_all_close(target.params_data, weights_of(source), 0)


def misuse():
    comm = distributed.create_communicator()
    good, other = np.zeros(3, np.float32), 1 - comm.rank
    pass_on = comm.recv if comm.rank else comm.send
    errors = [
        message_of(lambda: comm.sum([good, np.zeros(3)][comm.rank])),
        message_of(lambda: comm.sum(np.broadcast_to(good, (2, 3)))),
        message_of(lambda: comm.sum([1.5])),
        message_of(lambda: [comm.sum, comm.average][comm.rank](good)),
        message_of(lambda: pass_on(good[comm.rank :], other)),
        message_of(lambda: pass_on(good, comm.rank)),
    ]
    pass_on(values := np.full(2, 5 + comm.rank, np.float32), other)
    return errors, values.tolist()


def test_a_mistake_raises_on_both_sides_and_leaves_the_communicator_usable():
    parts = "float64", "read-only", "allgather_obj", "asks to average", "Nothing was sent", "itself"
    for errors, values in run_ranks(2, misuse):
        assert [part for part, text in zip(parts, errors, strict=True) if part not in text] == []
        assert values == [5, 5]


def work_on_own_communicator():
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    world = distributed.create_communicator()
    comm = distributed.create_communicator(mpi_comm=MPI.COMM_WORLD.Split(rank % 2, -rank))
    comm.sum(values := np.array([rank + 1], np.float32))
    world.barrier()
    return comm.rank, comm.size, values.item()


def test_a_communicator_wraps_one_of_mpi4pys():
    assert run_ranks(3, work_on_own_communicator) == [(1, 2, 4), (0, 1, 2), (0, 2, 4)]


FINALIZING = """
import caffe_facade as caffe
from mpi4py import MPI
from tests.distributed.nets import make_solver
comm = caffe.distributed.create_communicator()
solver = make_solver("small", 4, name=f"rank{comm.rank}")
if caffe.distributed.multi_node_solver(solver, comm, "server"):
    solver.step(2)
MPI.Finalize()
print("finalized")
"""


@pytest.mark.usefixtures("job_files")
def test_a_script_may_finalize_mpi():
    assert run(*mpiexec(3), sys.executable, "-c", FINALIZING).count("finalized") == 3
