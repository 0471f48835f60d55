"""Starts MPI, which is an optional extra, and tells whether a launcher has started this process."""

import functools
import os
from typing import Any

from caffe_facade.errors import UsageError

# mpi4py's objects, which cannot be named without starting MPI.
MpiComm = Any
Request = Any

INSTALL_HINT = "Install the package with its [mpi] extra."
LAUNCHER_PIPE = "CAFFE_FACADE_LAUNCHER_PIPE"
# Open MPI's, MPICH's and Slurm's. A batch script that runs no `srun` has none of them.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def under_own_launcher() -> bool:
    return LAUNCHER_PIPE in os.environ


def launched_size() -> int | None:
    """How many processes mpiexec or srun has started, or None if neither started this one."""
    # A shell from `srun --pty` is the only task that runs, whatever the step's size.
    names = _SIZE_VARIABLES[: -1 if "SLURM_PTY_PORT" in os.environ else None]
    sizes = (os.environ.get(name, "") for name in names)
    return next((int(size) for size in sizes if size.isdecimal()), None)


@functools.cache
def api() -> Any:
    """The initialised `mpi4py.MPI`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"Several processes need MPI ({reason}). {INSTALL_HINT}") from error
    if MPI.COMM_WORLD.size == 1 < (size := launched_size() or 1):
        raise UsageError(
            f"{size} processes were started, but {MPI.get_vendor()[0]} sees each on its own. Use "
            "the mpiexec of the MPI that mpi4py loads, or give srun its --mpi option."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UsageError("MPI was started without MPI_THREAD_MULTIPLE, which is needed.")
    return MPI
