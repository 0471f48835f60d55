"""What a stage works with: options, time, child processes and its part of the report."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.gpu.check.jobs import POLL_SECONDS, Job
from tests.gpu.check.packages import ROOT
from tests.gpu.check.report import Section

PROGRAMS = "tests.gpu.check.programs"
_MIB_A_WORKER = 2048  # A context, the libraries' kernels, and a test's own child processes.
_MAX_WORKERS = 32


def program(name: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"{PROGRAMS}.{name}", *arguments]


@dataclass
class Stage:
    options: Namespace
    section: Section
    environment: dict[str, str]
    host: dict[str, Any]  # The results of programs/host.py.
    scratch: Path
    deadline: float
    jobs: list[Job] = field(default_factory=list)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def workers(self) -> int:
        """One for each core, as far as the card's memory goes."""
        cores = len(os.sched_getaffinity(0))
        return max(1, min(cores, self.host["free_mib"] // _MIB_A_WORKER, _MAX_WORKERS))

    def start(
        self,
        name: str,
        command: Sequence[object],
        *,
        seconds: float = float("inf"),
        patience: float = float("inf"),
        settings: Mapping[str, str] | None = None,
        cwd: Path = ROOT,
    ) -> Job:
        job = Job(
            name,
            command,
            folder=self.scratch / f"job{len(self.jobs)}",
            cwd=cwd,
            environment={**self.environment, **(settings or {})},
            deadline=min(self.deadline, time.monotonic() + seconds),
            patience=patience,
        )
        self.jobs.append(job)
        return job

    def finished(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Each job as it ends, with its output put in the log. At most `workers` run at once.

        So `jobs` should be a generator, which starts each only when it is asked for.
        """
        waiting, running = iter(jobs), []
        while True:
            while len(running) < self.workers and (job := next(waiting, None)):
                running.append(job)
            if not running:
                return
            time.sleep(POLL_SECONDS)
            for job in [job for job in running if job.poll()]:
                running.remove(job)
                self.log(job)
                yield job

    def wait(self, job: Job) -> Job:
        job.wait()
        self.log(job)
        return job

    def log(self, job: Job) -> None:
        self.section.log(f"{job.name}, {job.seconds:.0f} s", f"$ {job.command}\n{job.cause()}")

    def require(self, job: Job) -> bool:
        """Whether it succeeded. If not, the report says why."""
        if not job.succeeded:
            self.section.fail(job.name, job.cause())
        return job.succeeded
