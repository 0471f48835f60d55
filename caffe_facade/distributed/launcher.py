"""Starts the ranks of a job on this machine, and again if it fails."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec

from caffe_facade import glog
from caffe_facade.distributed.mpi import INSTALL_HINT, LAUNCHER_MARK
from caffe_facade.errors import UsageError
from caffe_facade.solvers.recovery import SnapshotFinder
from caffe_facade.solvers.signals import Effect

_IMPATIENCE_SECONDS = 2  # One Ctrl-C can arrive twice, so a second counts only after so long.


def mpiexec(ranks: int) -> list[str]:
    """A command that starts ranks here, for any user and any number of cores."""
    # mpi4py prefers the MPI in its own environment, which need not be on PATH.
    program = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if not (program and find_spec("mpi4py")):
        raise UsageError(f"Several processes need mpi4py and mpiexec. {INSTALL_HINT}")
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    options = ""
    if "Open MPI" in version or "OpenRTE" in version:
        options = (
            f"--host localhost:{ranks} --allow-run-as-root --oversubscribe --bind-to none "
            "--mca mpi_yield_when_idle 1"
        )
    elif "HYDRA" in version:
        options = "-hosts localhost -launcher fork"
    return [program, *options.split(), "-n", str(ranks)]


def launch(
    arguments: Sequence[str],
    ranks: int,
    restarts: int,
    snapshots: SnapshotFinder,
    signals: Mapping[str, Effect],
) -> int:
    """Run the `caffe-facade` command with these arguments on each rank. Returns its status."""
    python = [sys.executable] if os.getcwd() in sys.path else [sys.executable, "-P"]
    command = [*mpiexec(ranks), *python, "-m", "caffe_facade", *arguments]
    resume: list[str] = []
    with _Supervisor(signals) as supervisor:
        while (status := supervisor.run([*command, *resume])) and restarts:
            if supervisor.told_to_stop:
                break
            restarts -= 1
            if state := snapshots.newest():
                resume = [f"-snapshot={state}", "-weights="]
            origin = f"from {state}" if state else "as it began, since it has left no snapshot"
            glog.warning(f"The job failed. Starting it again {origin}. Restarts left: {restarts}")
    return status if status >= 0 else 128 - status


class _Supervisor(ExitStack):
    """Keeps signals from mpiexec, which would kill the ranks, and passes them to rank 0."""

    def __init__(self, signals: Mapping[str, Effect]) -> None:
        super().__init__()
        self._job: subprocess.Popen[bytes] | None = None
        self._effects = {getattr(signal, n): e for n, e in signals.items() if hasattr(signal, n)}
        self._told_at: float | None = None
        for number in {*self._effects, signal.SIGTERM}:
            self.callback(signal.signal, number, signal.signal(number, self._on_signal))

    @property
    def told_to_stop(self) -> bool:
        return self._told_at is not None

    def run(self, command: Sequence[str]) -> int:
        environment = {**os.environ, LAUNCHER_MARK: "1"}
        with subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, env=environment, start_new_session=True
        ) as job:
            self._job = job
            if self.told_to_stop:
                job.terminate()
            return job.wait()

    def _on_signal(self, number: int, _: object) -> None:
        job, effect, now = self._job, self._effects.get(number), time.monotonic()
        if effect in (Effect.STOP, None) and self._told_at is None:
            self._told_at = now
        if not (job and job.stdin) or job.poll() is not None:
            return
        if effect is None or (
            effect is Effect.STOP and now - (self._told_at or now) > _IMPATIENCE_SECONDS
        ):
            job.terminate()
        elif effect is not Effect.NONE:
            with suppress(OSError):  # The job is ending already.
                job.stdin.write(bytes([number]))
