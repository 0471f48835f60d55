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
from pathlib import Path
from tempfile import TemporaryDirectory

from caffe_facade.distributed.comm.mpi import INSTALL_HINT, LAUNCHER_PIPE
from caffe_facade.distributed.watchdog import abort
from caffe_facade.errors import UsageError
from caffe_facade.solvers.recovery import SnapshotFinder
from caffe_facade.solvers.signals import Effect
from caffe_facade.util import glog

_IMPATIENCE_SECONDS = 2  # One Ctrl-C can arrive twice, so a second counts only after so long.
_FINISHED = ".finished"  # Added to the pipe's path, it names a file that says so.


def mpiexec(ranks: int, fault_tolerant: bool = False) -> list[str]:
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
    if fault_tolerant:
        if "Open MPI" not in version:  # Before release 5 it says OpenRTE.
            raise UsageError(
                f"-min_workers needs Open MPI 5, which {program} is not. {INSTALL_HINT}"
            )
        options += " --with-ft ulfm"
    return [program, *options.split(), "-n", str(ranks)]


def launch(
    arguments: Sequence[str],
    ranks: int,
    restarts: int,
    fault_tolerant: bool,
    snapshots: SnapshotFinder,
    signals: Mapping[str, Effect],
) -> int:
    """Run the `caffe-facade` command with these arguments on each rank. Returns its status."""
    if sys.platform == "win32":
        raise UsageError("On Windows, start the ranks with mpiexec, and leave out -workers.")
    python = [sys.executable] if os.getcwd() in sys.path else [sys.executable, "-P"]
    command = [*mpiexec(ranks, fault_tolerant), *python, "-m", "caffe_facade", *arguments]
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
    """Keeps signals from mpiexec, which would kill the ranks, and passes them to rank 0.

    They go as bytes through a named pipe, whose end also tells rank 0 that we have been killed.
    """

    def __init__(self, signals: Mapping[str, Effect]) -> None:
        super().__init__()
        self._path = os.path.join(self.enter_context(TemporaryDirectory()), "signals")
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR)
        self.callback(os.close, self._pipe)
        self._job: subprocess.Popen[bytes] | None = None
        self._effects = {getattr(signal, name): effect for name, effect in signals.items()}
        self._told_at: float | None = None
        for number in self._effects:
            self.callback(signal.signal, number, signal.signal(number, self._on_signal))

    @property
    def told_to_stop(self) -> bool:
        return self._told_at is not None

    def run(self, command: Sequence[str]) -> int:
        environment = {**os.environ, LAUNCHER_PIPE: self._path}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _kept_from_mpiexec())
        try:
            self._job = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self.told_to_stop:
            self._end_job()
        # Under ULFM, mpiexec reports success even if every rank was killed.
        if not (status := self._job.wait()) and not os.path.exists(self._path + _FINISHED):
            glog.error("The ranks have all died before they could finish.")
            return 1
        return status

    def _on_signal(self, number: int, _: object) -> None:
        effect, now = self._effects[number], time.monotonic()
        if effect is Effect.SNAPSHOT or (effect is Effect.STOP and not self.told_to_stop):
            os.write(self._pipe, bytes([number]))
        if effect is Effect.STOP:
            self._told_at = self._told_at or now
            if now - self._told_at > _IMPATIENCE_SECONDS:
                self._end_job()

    def _end_job(self) -> None:
        # Some launchers only pass SIGINT on, which the ranks would take as one more request.
        os.write(self._pipe, bytes([signal.SIGKILL]))
        if self._job:
            self._job.send_signal(signal.SIGINT)


def _kept_from_mpiexec() -> set[signal.Signals]:
    """Slurm and systemd send these to every process. mpiexec is started with them blocked."""
    return {signal.SIGTERM, signal.SIGHUP}


def unblock_signals() -> None:
    """For each rank, which may have inherited mpiexec's mask."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _kept_from_mpiexec())


def report_success() -> None:
    Path(os.environ[LAUNCHER_PIPE] + _FINISHED).touch()


def obey_launcher() -> None:
    """For a thread of rank 0."""
    path = os.environ[LAUNCHER_PIPE]
    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or this would wait for a dead writer.
    os.set_blocking(pipe, True)
    while number := os.read(pipe, 1):
        os.kill(os.getpid(), number[0])
    with suppress(OSError):
        os.unlink(path)
        os.rmdir(os.path.dirname(path))
    abort("Ending the job, as the command that started it is gone.")
