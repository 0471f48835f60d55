"""`-min_workers`: a job goes on when workers die."""

import re
import signal
from pathlib import Path

import pytest

from caffe_facade.distributed.launcher import mpiexec
from tests.distributed.jobs import ENDLESS, TRAIN, Job, run, saved_weights, troubled
from tests.distributed.nets import lone_ranks, make_solver, solver_file
from tests.distributed.test_strategies import average_by_hand
from tests.support import assert_all_close, layer, write

pytestmark = pytest.mark.usefixtures("job_files")

MORTAL = """
import os, time, caffe_facade as caffe

class Mortal(caffe.Layer):
    passes = 0
    def forward(self, bottom, top):
        self.passes += self.phase == caffe.TRAIN
        if self.passes == eval(self.param_str).get(int(os.environ["OMPI_COMM_WORLD_RANK"])):
            time.sleep(1)  # So that all the others have finished the step before.
            os.kill(os.getpid(), 9)
    def backward(self, top, propagate_down, bottom):
        pass
"""


def mortal(deaths, options, batch=8, net="small"):
    """`deaths` says for some ranks in which of their forward passes, from 1, they are killed."""
    write(MORTAL, "mortal.py")
    python = f'python_param {{ module: "mortal" layer: "Mortal" param_str: "{deaths}" }}'
    return solver_file(net, batch, options, layers=layer("Python", "label", "", python))


def trained_alone(*stages, net="small"):
    """One process, whose batch changes: so many records a step until such an iteration."""
    for number, (batch, stop) in enumerate(stages):
        solver = make_solver(net, batch, 'snapshot_prefix: "alone"', name="alone")
        if number:
            solver.restore("latest")
        solver.step(stop - solver.iter)
        solver.snapshot()
    return solver.net.params_data


@pytest.mark.parametrize(
    ("flags", "victim"),
    [("-strategy=allreduce", 0), ("-strategy=server -servers=2", 0)],
)
def test_the_others_share_out_the_records_from_the_last_whole_iteration(flags, victim):
    solver = mortal({victim: 8}, "max_iter: 20 display: 5")
    log = run(*TRAIN, solver, "-workers=3", "-min_workers=2", *flags.split())
    assert f"Lost so far: rank {victim}. Workers left: 2, at iteration 7." in log
    assert log.count("Optimization Done.") == 1
    expected = trained_alone((24, 7), (16, 20))
    assert_all_close(saved_weights("run_iter_20.caffemodel"), expected)


def test_averaging_workers_keep_the_local_steps_and_the_snapshot_that_was_due():
    solver = mortal({0: 4}, "max_iter: 5 snapshot: 4")
    run(*TRAIN, solver, "-workers=3", "-min_workers=2", "-strategy=average", "-sync_every=4")
    survivors = lone_ranks(3, "small", 8)[1:]
    for solver in survivors:
        solver.step(4)
    average_by_hand(survivors)
    assert_all_close(saved_weights("run_iter_4.caffemodel"), survivors[0].net.params_data)


def test_workers_die_one_after_another_under_the_users_mpiexec():
    # The pass that a death breaks is run again, so it counts twice.
    solver = mortal({0: 4, 1: 10, 3: 10}, "max_iter: 15")
    run(*mpiexec(4, fault_tolerant=True), *TRAIN, solver, "-min_workers=1", "-sync_batch_norm")
    expected = trained_alone((32, 3), (24, 8), (8, 15))
    assert_all_close(saved_weights("run_iter_15.caffemodel"), expected)


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.simulator  # For three GPUs.
def test_nccl_connects_the_survivors_anew():
    log = run(*TRAIN, mortal({1: 3}, "max_iter: 5", 2), "-gpu=0,1,2", "-min_workers=2")
    assert "pure_nccl" in log
    assert_all_close(saved_weights("run_iter_5.caffemodel"), trained_alone((6, 2), (4, 5)))


@pytest.mark.parametrize(
    "flags",
    [
        "-strategy=average -sync_every=7 -outer_momentum=0.5",
        "-strategy=async",
        "-strategy=elastic -servers=2",
    ],
)
def test_rank_0_is_killed_at_any_point_and_its_heir_takes_the_signals(flags):
    solver = solver_file("small", 8, f"{ENDLESS} test_iter: 20 test_interval: 50")
    with Job(solver, "-workers=3", "-min_workers=2", *flags.split()) as job:
        job.rank(0).kill()
        job.wait_for("Workers left: 2")
        job.wait_for("accuracy = ", job.log.count("accuracy = ") + 5)
        job.process.send_signal(signal.SIGTERM)
        assert job.end() == 0
    assert float(re.findall(r"accuracy = (\S+)", job.log)[-1]) > 0.9
    assert job.log.count("Snapshotting solver state") == 1


def test_too_few_workers_save_their_work_and_the_same_command_goes_on_with_all():
    command = *TRAIN, mortal({0: 4, 2: 9}, "max_iter: 10"), "-workers=3", "-min_workers=2"
    log = run(*command, "-snapshot=latest", status=1)
    assert "Workers left: 1, but -min_workers is 2" in log
    assert [path.name for path in Path().glob("*.solverstate")] == ["run_iter_7.solverstate"]
    assert "Workers: 3" in run(*command, "-snapshot=latest")
    expected = trained_alone((24, 3), (16, 7), (24, 10))
    assert_all_close(saved_weights("run_iter_10.caffemodel"), expected)


def test_a_job_whose_ranks_have_all_died_has_failed():
    solver = mortal({0: 3, 1: 6}, "max_iter: 10")
    assert "have all died" in run(*TRAIN, solver, "-workers=2", "-min_workers=1", status=1)


def test_a_dead_server_ends_the_job():
    flags = "-workers=2", "-min_workers=1", "-strategy=server"
    with Job(solver_file("small", 8, ENDLESS), *flags) as job:
        job.rank(2).kill()
        assert job.end() == 1
    assert "The server at rank 2 has died" in job.log


def test_a_rank_that_is_frozen_when_another_dies_ends_the_job():
    make_solver("small", 8, "display: 1").step(1)  # Compiles, which could look like a stall.
    with Job(solver_file("small", 8, ENDLESS), "-workers=3", "-min_workers=1", "-timeout=4") as job:
        job.rank(1).suspend()
        job.rank(2).kill()
        assert job.end() == 1
    assert "have not regrouped within 4 s" in job.log


def test_an_exception_is_no_death_and_ends_the_job():
    log = run(*TRAIN, troubled("raise KeyError('bad')"), "-workers=2", "-min_workers=1", status=1)
    assert "KeyError: 'bad'" in log
    assert "Workers left" not in log


def test_a_launcher_that_would_kill_the_survivors_is_refused():
    log = run(*mpiexec(2), *TRAIN, solver_file("small", 8), "-min_workers=1", status=1)
    assert "mpiexec --with-ft ulfm" in log
