"""`caffe-facade train` on several ranks."""

import os
import re
import signal
from pathlib import Path

import pytest

import caffe_facade as caffe
from caffe_facade.cli import main
from caffe_facade.distributed.launcher import mpiexec
from tests.distributed.jobs import (
    ENDLESS,
    TRAIN,
    TROUBLE,
    Job,
    numbers,
    run,
    saved_weights,
    troubled,
)
from tests.distributed.nets import make_solver, solver_file
from tests.solvers.test_tensorboard import assert_as_logged, curves
from tests.support import assert_all_close, layer, write

pytestmark = pytest.mark.usefixtures("job_files")
LOGGED = "max_iter: 12 display: 4 test_interval: 6 test_iter: 7 test_compute_loss: true"


@pytest.mark.parametrize("flags", ["-workers 3", "-workers 2 -strategy server -servers 2"])
def test_the_log_and_the_snapshot_are_those_of_one_process(flags, capfd):
    workers, flags = int(flags.split()[1]), f"{flags} -tensorboard events"
    log = run(*TRAIN, solver_file("small", 24 // workers, LOGGED), *flags.split())
    assert len(os.listdir("events")) == 1
    assert_as_logged(curves()["solver/loss"], ", loss", log)
    assert_as_logged(curves()["test/accuracy"], "accuracy", log)
    together = saved_weights("run_iter_12.caffemodel")
    capfd.readouterr()
    (alone := make_solver("small", 24, LOGGED)).solve()
    assert numbers(log) == pytest.approx(numbers(capfd.readouterr().err), rel=1e-4)
    assert log.count("Optimization Done.") == log.count("Snapshotting to") == 1
    assert_all_close(together, alone.net.params_data)


def test_a_snapshot_resumes_with_other_workers_and_strategies():
    # A round of 200 records takes 10 steps, after which starting the data again changes nothing.
    for stop, workers, flags in (10, 2, "server"), (20, 4, "average"), (30, 1, "server"):
        resume = [f"-snapshot=run_iter_{stop - 10}.solverstate"] * (stop > 10)
        solver = solver_file("small", 20 // workers, f"max_iter: {stop}")
        run(*TRAIN, solver, f"-workers={workers}", f"-strategy={flags}", *resume)
    (alone := make_solver("small", 20)).step(30)
    assert_all_close(saved_weights("run_iter_30.caffemodel"), alone.net.params_data)


def test_the_users_mpiexec_starts_the_ranks():
    log = run(*mpiexec(3), *TRAIN, solver_file("small", 8, "max_iter: 5"), "-strategy=elastic")
    assert "Workers: 2, servers: 1, hosts: 1" in log


@pytest.mark.gpu
@pytest.mark.nccl
def test_each_gpu_gets_a_rank_and_nccl_joins_them(monkeypatch):
    monkeypatch.setenv("GPUSIM_DEVICES", "2")
    count = caffe.device_count()
    log = run(*TRAIN, solver_file("small", 2, "max_iter: 3"), "-gpu", "all")
    assert f"Using GPUs {', '.join(map(str, range(count)))}\n" in log
    assert ("pure_nccl" in log) == (count > 1)
    (alone := make_solver("small", 2 * count)).step(3)
    assert_all_close(saved_weights("run_iter_3.caffemodel"), alone.net.params_data)


@pytest.mark.gpu
@pytest.mark.simulator  # Whose TF32 rounds every product, however small.
def test_every_rank_computes_at_the_precision_asked_for():
    solver = solver_file("small", 4, "max_iter: 2")
    run(*TRAIN, solver, "-workers=2", "-gpu=0", "-precision=tf32")
    together, distances = saved_weights("run_iter_2.caffemodel")[0], {}
    caffe.set_mode_gpu()
    for precision in "float32", "tf32":
        caffe.set_precision(precision)
        (alone := make_solver("small", 8)).step(2)
        distances[precision] = abs(alone.net.params_data[0] - together).max()
    assert distances["tf32"] < distances["float32"] / 10


@pytest.mark.gpu
def test_the_first_rank_takes_the_solvers_device_id(monkeypatch):
    monkeypatch.setenv("GPUSIM_DEVICES", "2")
    last = caffe.device_count() - 1
    solver = solver_file("small", 2, f"solver_mode: GPU device_id: {last}")
    assert f"Using GPUs {last}\n" in run(*TRAIN, solver, "-restarts=1")


@pytest.mark.namespaces
def test_a_run_spans_two_hosts():
    script, solver = Path(__file__).with_name("two_hosts"), solver_file("small", 8, "max_iter: 20")
    log = run(script, mpiexec(1)[0], "--host", "a:2,b:1", "-n", "3", *TRAIN, solver)
    assert "hosts: 2, strategy: allreduce, communicator: hierarchical" in log
    (alone := make_solver("small", 24)).step(20)
    assert_all_close(saved_weights("run_iter_20.caffemodel"), alone.net.params_data)


@pytest.mark.parametrize("strategy", ["allreduce", "elastic"])
def test_signals_snapshot_once_and_ctrl_c_stops(strategy):
    with Job(solver_file("small", 8, ENDLESS), "-workers=2", f"-strategy={strategy}") as job:
        job.process.send_signal(signal.SIGHUP)
        job.wait_for("Snapshotting solver state")
        job.process.send_signal(signal.SIGINT)
        job.rank(1).send_signal(signal.SIGINT)  # As some launchers signal every rank.
        assert job.end() == 0
    assert job.log.count("Snapshotting solver state") == 2
    assert job.log.endswith("Optimization stopped early.\n")


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_snapshots_and_stops_and_the_run_resumes_exactly(workers):
    def solver(options):
        tests = "test_iter: 3 test_interval: 7 average_loss: 9 snapshot_after_train: false"
        dropout = layer("Dropout", "scores", "scores")
        return solver_file("small", 8, f"{tests} {options}", layers=dropout)

    with Job(solver(ENDLESS), f"-workers={workers}") as job:
        job.process.terminate()
        assert job.end() == 0
    (stop,) = map(int, re.findall(r"Snapshotting solver state .*_iter_(\d+)", job.log))
    rest = solver(f"max_iter: {stop + 15} snapshot: {stop + 15} display: 1")
    results = []
    for flags in ["-snapshot=latest"], []:
        log = run(*TRAIN, rest, f"-workers={workers}", *flags)
        weights = Path(f"run_iter_{stop + 15}.caffemodel").read_bytes()
        results.append((numbers(log[log.index(f"Iteration {stop} (") :]), weights))
    assert results[0] == results[1]


def test_a_bad_loss_on_one_rank_ends_the_job_before_a_snapshot():
    write(TROUBLE.replace("exec(self.param_str)", "bottom[0].data[0] = float('nan')"), "trouble.py")
    python = layer(
        "Python", "scores", "scores", 'python_param { module: "trouble" layer: "Trouble" }'
    )
    solver = solver_file("small", 8, "max_iter: 99 snapshot: 35", layers=python)
    log = run(*TRAIN, solver, "-workers=2", status=1)
    assert re.search(r"rank 1: .* the loss is nan at iteration 69\.", log)
    assert [path.name for path in Path().glob("*.solverstate")] == ["run_iter_35.solverstate"]


def test_a_killed_rank_ends_the_job():
    with Job(solver_file("small", 8, ENDLESS), "-workers=2", "-strategy=server") as job:
        job.rank(2).kill()
        assert job.end() != 0


def test_killing_the_command_ends_its_ranks():
    with Job(solver_file("small", 8, ENDLESS), "-workers=2") as job:
        job.process.kill()
        job.end()
    assert "the command that started it is gone" in job.log


@pytest.mark.parametrize("rank", [0, 2])
def test_a_stopped_rank_is_named(rank):
    make_solver("small", 8, "display: 1").step(1)  # Compiles, which could look like a stall.
    with Job(solver_file("small", 8, ENDLESS), "-workers=3", "-timeout=4") as job:
        job.rank(rank).suspend()
        assert job.end() == 1
    assert f"rank {rank} stalled" in job.log


def test_an_exception_on_one_rank_ends_the_job_with_its_message():
    log = run(*TRAIN, troubled("raise KeyError('lost it')"), "-workers=2", status=1)
    assert re.search(r"On rank 1: Traceback.*KeyError: 'lost it'", log, re.DOTALL)


def test_a_rank_that_is_alive_but_stuck_is_named():
    make_solver("small", 8, "display: 1").step(1)
    log = run(*TRAIN, troubled("time.sleep(999)"), "-workers=2", "-timeout=4", status=1)
    assert "rank 1 stalled, keeping the others waiting" in log


def test_a_bad_net_is_one_line_and_no_traceback():
    solver = solver_file("small", 8, layers=layer("ReLU", "nothing", "y"))
    log = run(*TRAIN, solver, "-workers=3", status=1)
    assert "caffe-facade: error: rank" in log
    assert "Traceback" not in log


def test_restarts_resume_from_this_runs_newest_whole_snapshot():
    make_solver("small", 8, "max_iter: 90").solve()  # An earlier run's, which must not be taken.
    action = "os.truncate('run_iter_60.caffemodel', 99); os.kill(os.getpid(), 9)"
    log = run(*TRAIN, troubled(action, "max_iter: 100 snapshot: 20"), "-workers=2", "-restarts=2")
    assert re.findall(r"Resuming from (.*)", log) == ["run_iter_40.solverstate"]
    assert os.path.exists("run_iter_100.caffemodel")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-staleness 2", "staleness is for server or async, not for allreduce"),
        ("-strategy server -fp16", "fp16 is for allreduce, not for server"),
        ("-strategy server -servers 0", "servers is a whole number from 1 up"),
        ("-strategy average -sync_every 4 -sync_hosts_every 6", "must be a multiple"),
        ("-strategy elastic -moving_rate 2", "moving_rate is between 0 and 1"),
        ("-outer_lr 0.7", "outer_lr is for average, not for allreduce"),
        ("-strategy average -outer_lr nan", "outer_lr is a positive number"),
        ("-strategy average -outer_momentum 1", "outer_momentum is from 0 to below 1"),
        ("-strategy async -sync_batch_norm", "sync_batch_norm is for allreduce or average or"),
        ("-workers 2 -min_workers 3", "-min_workers is 3, but the job has only 2"),
        ("-workers 2 -independent", "-independent is one process"),
        ("-gpu 1,1", "names a GPU twice"),
        ("-workers 2 -snapshot a -weights b", "but not both"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, capfd):
    assert main(["train", "-solver", solver_file("small", 8), *flags.split()]) == 1
    assert message in capfd.readouterr().err


def test_ranks_cannot_start_ranks(monkeypatch, capfd):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert main(["train", "-solver", solver_file("small", 8), "-workers", "2"]) == 1
    assert "has started 8 ranks already" in capfd.readouterr().err
