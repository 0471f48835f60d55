"""SphereFace's layer rescales its stored weights in each pass, on every rank."""

import numpy as np

from caffe_facade import distributed
from tests.distributed.support import run_ranks, try_ranks
from tests.layers.test_faces import face_solver, write_faces
from tests.support import assert_all_close, weights_of

TESTED = "test_iter: 1 test_interval: 2"


def train_a_share():
    comm = distributed.create_communicator()
    solver = face_solver(TESTED, 6 // comm.size, name=f"rank{comm.rank}")
    solver = distributed.multi_node_solver(solver, comm, "allreduce")
    solver.step(5)
    weights = weights_of(solver.net)
    distributed.finish(solver)
    return weights


def test_ranks_stay_equal_and_train_as_one_process_does():
    write_faces()
    first, second = run_ranks(2, train_a_share)
    alone = face_solver()
    alone.step(5)
    assert_all_close(first, alone.net.params_data)
    assert all(map(np.array_equal, first, second))


def train_on_a_server():
    comm = distributed.create_communicator()
    distributed.multi_node_solver(face_solver(name=f"rank{comm.rank}"), comm, "server")


def test_a_parameter_server_is_refused():
    write_faces()
    job = try_ranks(2, train_on_a_server)
    assert job.returncode and "rescales its weights in each pass" in job.stderr
