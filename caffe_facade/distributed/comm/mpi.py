"""Starts MPI, which is an optional extra, and tells whether a launcher has started this process."""

import atexit
import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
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


def is_fault_tolerant() -> bool:
    """Whether mpiexec was given `--with-ft ulfm`, and so lets ranks outlive one that dies."""
    return os.environ.get("OMPI_MCA_mpi_ft_enable", "").lower() in ("1", "true")  # noqa: SIM112


def launched_size() -> int | None:
    """How many processes mpiexec or srun has started, or None if neither started this one."""
    # A shell from `srun --pty` is the only task that runs, whatever the step's size.
    names = _SIZE_VARIABLES[: -1 if "SLURM_PTY_PORT" in os.environ else None]
    sizes = (os.environ.get(name, "") for name in names)
    return next((int(size) for size in sizes if size.isdecimal()), None)


def job_size() -> int | None:
    """As `launched_size`, but a plain PMIx launcher tells only MPI, which is then started."""
    is_pmix = "PMIX_RANK" in os.environ and "SLURM_PTY_PORT" not in os.environ
    if (size := launched_size()) is None and is_pmix:
        return int(api().COMM_WORLD.size)
    if (size or 1) == 1:
        _refuse_torchrun()
    return size


def _refuse_torchrun() -> None:
    size = os.environ.get("WORLD_SIZE", "")
    if "TORCHELASTIC_RUN_ID" in os.environ and size.isdecimal() and int(size) > 1:
        raise UsageError(
            f"torchrun has started {size} processes, which MPI cannot join, so each would train "
            "alone. Start them with mpiexec or srun. For separate runs, give -independent."
        )


@functools.cache
def api() -> Any:
    """The initialised `mpi4py.MPI`."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        # The later lines name each library that was tried, and why it would not load.
        reasons = "; ".join(line.strip() for line in str(error).splitlines() if line.strip())
        raise UsageError(f"Several processes need MPI ({reasons}). {INSTALL_HINT}") from error
    if MPI.COMM_WORLD.size == 1:
        if (size := launched_size() or 1) > 1:
            raise UsageError(
                f"{size} processes were started, but {MPI.get_vendor()[0]} sees each on its own. "
                "Use the mpiexec of the MPI that mpi4py loads, or give srun its --mpi option."
            )
        _refuse_torchrun()
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UsageError("MPI was started without MPI_THREAD_MULTIPLE, which is needed.")
    # MPI_Finalize begins by deleting this communicator's attributes, while calls still work.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _wind_up()), None)
    atexit.register(_wind_up)
    return MPI


def forgo_finalizing() -> None:
    """Before `api`. Once a rank has died, MPI_Finalize may wait for it for ever."""
    with suppress(ImportError):  # `api` reports it.
        import mpi4py

        mpi4py.rc.finalize = False


@functools.cache
def is_cuda_aware() -> bool:
    """Whether MPI takes device memory. Open MPI and MPICH say so through the same extension."""
    query = getattr(ctypes.CDLL(api().__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


before_finalizing: list[Callable[[], None]] = []  # They are called once, the latest first.


def _wind_up() -> None:
    while before_finalizing:
        before_finalizing.pop()()
