"""Child processes that can neither hang the check nor outlive it."""

import ctypes
import json
import os
import resource
import shlex
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tests.gpu.check import records

POLL_SECONDS = 0.1
_DUMP_SECONDS = 3  # For a process that is being stopped to print its stacks.
_START_SECONDS = 60  # Added to the patience for the first record, as imports may be slow.
_PR_SET_PDEATHSIG = 1


def _prepare_child() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A CUDA process would dump gigabytes.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _groups_below(root: int) -> set[int]:
    """The process groups of its descendants. MPI's launcher, for one, starts its own."""
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            _, parent, group, *_ = stat.read_bytes().rpartition(b")")[2].split()
            children[int(parent)].append((int(stat.parent.name), int(group)))
    found = children.pop(root, [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return {group for _, group in found}


class Job:
    """A command, stopped at `deadline` or once it has emitted no record for `patience` seconds.

    Its output and its records go to files in `folder`, which is made here.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        *,
        folder: Path,
        cwd: Path,
        environment: Mapping[str, str],
        deadline: float,
        patience: float = float("inf"),
    ) -> None:
        self.name, self.command = name, shlex.join(map(str, command))
        self.records: list[dict[str, Any]] = []
        self.cut_off = False  # Whether the deadline came.
        self.seconds = 0.0
        self._deadline, self._patience = deadline, patience
        self._began = time.monotonic()
        self._heard_at = self._began + _START_SECONDS
        self._stopped_at: float | None = None
        self._ended = False
        folder.mkdir(parents=True)
        self._log, self._records, self._read = folder / "output", folder / "records", 0
        self._records.touch()
        settings = {records.VARIABLE: str(self._records), "PYTHONFAULTHANDLER": "1"}
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env={**environment, **settings},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
                preexec_fn=_prepare_child,
            )
        self._groups = {self._process.pid}

    def poll(self) -> bool:
        """Read new records and enforce the limits. Returns whether the job has ended."""
        if self._ended:
            return True
        now, exited = time.monotonic(), self._process.poll() is not None
        self._read_records(now)
        self.seconds = now - self._began
        if exited or (self._stopped_at and now > self._stopped_at + _DUMP_SECONDS):
            self.kill()
        elif not self._stopped_at and now > min(self._deadline, self._heard_at + self._patience):
            self._stopped_at, self.cut_off = now, now > self._deadline
            # Python's fault handler answers with every thread's stack, even from inside C code.
            self._signal(signal.SIGABRT)
        return self._ended

    def wait(self) -> None:
        try:
            while not self.poll():
                time.sleep(POLL_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        """End it and its children. There is no wait, as the driver may hold a process for good."""
        if not self._ended:
            self._ended = True
            self._signal(signal.SIGKILL)

    @property
    def stopped(self) -> bool:
        return self._stopped_at is not None

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0 and not self.stopped

    @property
    def results(self) -> dict[str, Any]:
        """All its records in one."""
        return {key: value for record in self.records for key, value in record.items()}

    def output(self, start: int = 0, stop: int | None = None) -> str:
        with self._log.open("rb") as log:
            log.seek(start)
            return log.read(-1 if stop is None else stop - start).decode(errors="replace")

    def ending(self) -> str:
        status = self._process.returncode
        if self.cut_off:
            return "The time limit stopped it."
        if self.stopped:
            return f"It was stopped after {self._patience:g} s without a result."
        if status is not None and status < 0:
            return f"It was killed by signal {-status} ({signal.strsignal(-status)})."
        return f"It ended with status {status}."

    def cause(self, start: int = 0) -> str:
        """Why it failed: how it ended, and what it printed from byte `start` on."""
        return f"{self.ending()}\n{self.output(start)}"

    def _read_records(self, now: float) -> None:
        with self._records.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        if lines:
            self._read += sum(map(len, lines))
            self._heard_at = now
            self.records += map(json.loads, lines)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            self._groups |= _groups_below(self._process.pid)
        for group in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)
