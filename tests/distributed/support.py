"""Starts real ranks on this machine."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from caffe_facade.distributed.launcher import mpiexec
from tests.support import ROOT

CUDA_AWARE_MPI = ROOT / "build/cuda-aware-mpi"  # From `make cuda-aware-mpi`.
ENVIRONMENT = {
    # On an offline GPU host, some of the dependencies are found only through the inherited path.
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "CAFFE_FACADE_THREADS": "1",
    "GPUSIM_DEVICES": "4",
}


def try_ranks(count, function, *arguments):
    """Call a module-level function on each rank, in the working folder. Returns the process."""
    Path("call.pickle").write_bytes(pickle.dumps(arguments))
    command = [
        *mpiexec(count),
        sys.executable,
        "-m",
        __name__,
        function.__module__,
        function.__name__,
    ]
    return subprocess.run(
        command,
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_ranks(count, function, *arguments):
    """As `try_ranks`, but returns what each rank returned."""
    job = try_ranks(count, function, *arguments)
    assert job.returncode == 0, job.stderr[-6000:]
    return [pickle.loads(Path(f"rank{rank}.pickle").read_bytes()) for rank in range(count)]


def can_make_hosts():
    probe = "unshare --map-root-user --net --mount --pid --fork --mount-proc ip link add type veth"
    is_allowed = subprocess.run(probe, shell=True, capture_output=True).returncode == 0
    return is_allowed and "--bind-to" in mpiexec(1)


def can_run_slurm():
    has_programs = all(map(shutil.which, ["slurmctld", "slurmd", "sbatch"]))
    return has_programs and os.geteuid() == 0 and can_make_hosts()


def world_rank():
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


if __name__ == "__main__":
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    result = function(*pickle.loads(Path("call.pickle").read_bytes()))
    Path(f"rank{world_rank()}.pickle").write_bytes(pickle.dumps(result))
