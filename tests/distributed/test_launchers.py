"""`caffe-facade train` under launchers and schedulers."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from caffe_facade.cli import main
from caffe_facade.distributed.launcher import mpiexec
from tests.distributed.jobs import ENDLESS, TRAIN, Job, run
from tests.distributed.nets import solver_file
from tests.docs.pages import blocks
from tests.support import layer, run_python, write

pytestmark = pytest.mark.usefixtures("job_files")


def test_sigterm_to_every_process_leaves_a_snapshot():
    with Job(solver_file("small", 8, ENDLESS), "-workers=2", "-strategy=server") as job:
        for process in job.process, *job.seen:
            process.send_signal(signal.SIGTERM)
        assert job.end() == 0
    assert len(list(Path().glob("*.solverstate"))) == 1


def side_by_side(first, second, status=0):
    return run(*mpiexec(1), *TRAIN, *first, ":", "-n", "1", *TRAIN, *second, status=status)


def test_unrelated_runs_are_refused_unless_they_are_independent():
    solvers = [
        solver_file("small", 8, f'max_iter: 3 random_seed: {n} snapshot_prefix: "s{n}"', f"s{n}")
        for n in (1, 2)
    ]
    log = side_by_side(solvers[:1], solvers[1:], status=1)
    assert "ranks 0 and 1 differ in net, random_seed, snapshot path, snapshot_prefix" in log
    side_by_side(*([solver, "-independent"] for solver in solvers))
    assert len({path.read_bytes() for path in Path().glob("s?_iter_3.caffemodel")}) == 2


@pytest.mark.parametrize("share_snapshots", [False, True])
def test_the_same_solver_text_in_two_folders_is_refused(share_snapshots):
    prefix = os.path.abspath("run") if share_snapshots else "run"
    dropout = layer("Dropout", "scores", "scores", "include { stage: 'a' }")
    solver = solver_file("small", 8, f'snapshot_prefix: "{prefix}"', layers=dropout)
    os.mkdir("other")
    write(
        Path("solver_net.prototxt").read_text() + "state { stage: 'a' }",
        "other/solver_net.prototxt",
    )
    for name in solver, "db6":
        os.symlink(os.path.abspath(name), f"other/{name}")
    command = *mpiexec(1), *TRAIN, solver, ":", "-n", "1", "-wdir", "other", *TRAIN, solver
    difference = "layer 'dropout'" if share_snapshots else "snapshot path"
    assert f"of ranks 0 and 1 differ in {difference}" in run(*command, status=1)


def test_a_plain_pmix_launcher_makes_one_job():
    launcher = Path(mpiexec(1)[0]).with_name("prterun"), "--allow-run-as-root", "-n", "2"
    log = run(*launcher, "--map-by", ":OVERSUBSCRIBE", *TRAIN, solver_file("small", 8))
    assert "Workers: 2" in log
    assert log.count("Optimization Done.") == 1


def test_torchrun_is_refused_unless_its_processes_are_independent(monkeypatch, capfd):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    command = ["train", "-solver", solver_file("small", 8)]
    assert main(command) == 1
    assert "torchrun has started 2 processes" in capfd.readouterr().err
    assert main([*command, "-independent"]) == 0


def test_an_mpi_that_will_not_load_says_why(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", write("not a library" * 9, os.path.abspath("libmpi.so")))
    job = run_python("-c", "import caffe; caffe.distributed.create_communicator()")
    assert re.search("Several processes need MPI .*invalid ELF header", job.stderr)


def test_one_trace_shows_every_rank():
    solver = solver_file("small", 8, "max_iter: 4")
    run(*TRAIN, solver, "-workers=2", "-strategy=server", "-trace=t.json")
    events = json.loads(Path("t.json").read_text())
    names = [[event["name"] for event in events if event["pid"] == rank] for rank in range(3)]
    assert [own.count("iteration") for own in names] == [4, 4, 0]
    assert [names[2].count(f"Push from rank {rank}") for rank in range(2)] == [4, 4]
    assert "wait for other ranks" in names[1]
    assert json.loads(Path("t.rank1.json").read_text()) == [e for e in events if e["pid"] == 1]


WATCH = """
until_log_has() { until [ "$(grep -sc "$1" log)" -ge "$2" ] 2> /dev/null; do sleep 0.1; done; }
until_gone() { while [ -n "$(squeue -h)" ]; do sleep 0.1; done; }
sbatch --output=log --nodes=1 --ntasks-per-node=2 --gpus-per-node=0 train.sbatch
until_log_has "Iteration 50 " 1
scancel --batch --signal=USR1 1  # What --signal sends before the time limit.
until [ "$(squeue -h -o %T)" = PENDING ]; do sleep 0.1; done
scontrol update job=1 StartTime=now  # Slurm holds a requeued job back for two minutes.
until_log_has "Starting Optimization" 2
scancel 1
until_gone
"""


@pytest.mark.slurm
def test_the_batch_script_of_the_manual_survives_its_time_limit_and_scancel(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    (script,) = [block.text for block in blocks("bash") if block.place == "docs/clusters.md#slurm"]
    write(script.replace(" -gpu all", "").replace(" -weights start.caffemodel", ""), "train.sbatch")
    solver_file("small", 8, ENDLESS)
    run(Path(__file__).with_name("slurm_cluster"), "timeout", "50", "bash", "-c", WATCH)
    log = Path("log").read_text()
    first, second = re.findall(r"Snapshotting solver state .* (\S+)", log)
    assert re.findall(r"Resuming from (\S+)", log) == [first]
    assert Path(second).exists()
    assert log.count("Workers: 2") == log.count("Optimization stopped early.") == 2
