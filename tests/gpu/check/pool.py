"""Runs pytest's tests in many processes, and replaces each that hangs, crashes or is spoiled.

Every worker collects the same tests, and claims one at a time: see programs/worker.py.
pytest-xdist would not do here. It cannot start each worker under a sanitizer, and when a worker
dies, what its test had printed is lost.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tests.gpu.check.jobs import POLL_SECONDS, Job
from tests.gpu.check.stage import PROGRAMS, Stage

_MAX_FALSE_STARTS = 3
_SETTINGS = {
    "CI": "1",  # Makes a skip a failure.
    "OMP_NUM_THREADS": "1",  # The workers fill the cores already.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Some of a host's plugins import JAX, or open the GPU.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or JAX takes most of the card's memory.
}


@dataclass
class _Worker:
    job: Job
    handled: int = 0  # How many of its records.
    test: str | None = None  # The last that it began.
    offset: int = 0  # Where that test's output starts.


@dataclass
class Pool:
    """One selection of tests."""

    stage: Stage
    name: str
    arguments: Sequence[object]  # For pytest.
    settings: Mapping[str, str] = field(default_factory=dict)
    wrapper: Sequence[object] = ()  # A command to run each worker under.
    # Is given all that each test printed, after the test's name.
    read_output: Callable[[str, str], None] = lambda test, output: None
    # Whether the time limit may keep a test from finishing, without that being a failure.
    is_optional: Callable[[str], bool] = lambda test: False

    def __post_init__(self) -> None:
        self.running: list[_Worker] = []
        self.ended: list[Job] = []
        self._tests: list[str] | None = None
        self._begun: set[str] = set()
        self._passed: dict[str, bool] = {}
        self._seconds: dict[str, float] = {}
        self._false_starts = 0
        self._folder = self.stage.scratch / self.name
        (self._folder / "claims").mkdir(parents=True)

    @property
    def wants_worker(self) -> bool:
        if self._false_starts >= _MAX_FALSE_STARTS or self.stage.seconds_left <= 0:
            return False
        starting = sum(worker.test is None for worker in self.running)
        return self._tests is None or len(self._tests) - len(self._begun) > starting

    def start_worker(self) -> None:
        number = len(self.running) + len(self.ended)
        pytest = [sys.executable, "-m", "pytest", "-m", "gpu and not simulator", "-qq", "-rN"]
        pytest += ["--capture=no", "--tb=short", "--no-summary", "-p", "no:cacheprovider"]
        pytest += ["-p", f"{PROGRAMS}.worker", f"--claims={self._folder / 'claims'}"]
        job = self.stage.start(
            f"{self.name}, worker {number}",
            [*self.wrapper, *pytest, f"--basetemp={self._folder / str(number)}", *self.arguments],
            patience=self.stage.options.test_seconds,
            settings={**_SETTINGS, **self.settings},
        )
        self.running.append(_Worker(job))

    def poll(self) -> None:
        for worker in list(self.running):
            has_ended = worker.job.poll()
            for record in worker.job.records[worker.handled :]:
                self._take(worker, record)
            worker.handled = len(worker.job.records)
            if has_ended:
                self._retire(worker)

    def close(self) -> None:
        section = self.stage.section
        times = sorted(self._seconds.items(), key=lambda pair: -pair[1])
        section.log(f"{self.name}: seconds", "\n".join(f"{s:6.1f} {test}" for test, s in times))
        left = [t for t in self._tests or () if t not in self._passed and not self.is_optional(t)]
        if self.stage.seconds_left <= 0 and (left or self._tests is None):
            # Those that were running come first, as one of them may have hung.
            listed = [f"{test} (running)" for test in left if test in self._begun]
            listed += [test for test in left if test not in self._begun]
            section.fail(self.name, "\n".join(["The time limit stopped the tests.", *listed]))
        elif left:
            section.fail(self.name, "\n".join(["No worker ran these tests:", *left]))
        elif not self._passed and not self._false_starts:
            section.fail(self.name, "No test ran.")
        self._count()

    def _take(self, worker: _Worker, record: dict[str, Any]) -> None:
        section = self.stage.section
        match record:
            case {"collected": tests, "left_out": left_out} if self._tests is None:
                self._tests = tests
                if left_out:
                    section.note(f"{self.name}, left out", ", ".join(left_out))
            case {"uncollectable": file, "cause": cause}:
                section.fail(file, cause)
            case {"began": test, "offset": offset}:
                self._hand_over_output(worker, offset)
                worker.test, worker.offset = test, offset
                self._begun.add(test)
            case {"finished": test, "cause": cause, "seconds": seconds, "offset": offset}:
                self._passed[test], self._seconds[test] = not cause, seconds
                if cause:
                    section.fail(self.label(test), cause, worker.job.output(worker.offset, offset))
                self._count()

    def _retire(self, worker: _Worker) -> None:
        job, test, section = worker.job, worker.test, self.stage.section
        self.running.remove(worker)
        self.ended.append(job)
        self._hand_over_output(worker, None)
        if job.cut_off:
            section.log(f"{job.name}, cut off in {test}", job.output(worker.offset))
        elif test and test not in self._passed:
            self._passed[test] = False
            section.fail(self.label(test), job.cause(worker.offset))
            self._count()
        elif not (job.succeeded or job.results.get("spoiled")):
            when = f"after {test}" if test else "before its first test"
            section.fail(f"{self.name}, a worker {when}", job.cause(worker.offset))
            self._false_starts += test is None

    def _hand_over_output(self, worker: _Worker, stop: int | None) -> None:
        name = self.label(worker.test or "before the first test")
        self.read_output(name, worker.job.output(worker.offset, stop))

    def label(self, test: str) -> str:
        return test if self.name == self.stage.section.name else f"{self.name}: {test}"

    def _count(self) -> None:
        passes = sum(self._passed.values())
        counts = f"{passes} passed, {len(self._passed) - passes} failed"
        if left := len(self._tests or ()) - len(self._passed):
            counts += f", {left} not finished"
        self.stage.section.note(self.name, counts)


def run_pools(stage: Stage, pools: list[Pool]) -> None:
    """They share the stage's workers evenly."""
    stage.section.note("Workers", stage.workers)
    while True:
        for pool in pools:
            pool.poll()
        busy = sum(len(pool.running) for pool in pools)
        wanting = [pool for pool in pools if pool.wants_worker]
        if wanting and busy < stage.workers:
            min(wanting, key=lambda pool: len(pool.running)).start_worker()
        elif busy:
            time.sleep(POLL_SECONDS)
        else:
            break
    for pool in pools:
        pool.close()
