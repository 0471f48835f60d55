"""The pytest plugin of a pool's worker. It runs each test that no other worker has claimed.

A kernel's fault is sticky: every later CUDA call of that process fails too. So the GPU is tried
after each test. If it fails, so does that test, and the worker ends for a new one to take over.
"""

import hashlib
import itertools
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest

from caffe_facade.backends.cuda.device import open_device
from caffe_facade.errors import DeviceError
from tests.gpu.check.findings import PREFIX, PRINT_LIMIT
from tests.gpu.check.packages import OPTIONAL_MODULES
from tests.gpu.check.records import emit

_NEEDS = ("cudnn", "cupy", "graphviz", "hardware", "namespaces", "nccl", "torch")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--claims", type=Path, help="the folder that the workers of a pool share")
    parser.addoption("--sample", type=int, help="run only so many tests of each file")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Worker())


def sampled(items: list[pytest.Item], count: int) -> list[pytest.Item]:
    """From each file, tests that are evenly spaced."""
    chosen = []
    for _, group in itertools.groupby(items, lambda item: item.path):
        tests = list(group)
        chosen += tests[:: -(-len(tests) // count)]
    return chosen


def claim(item: pytest.Item) -> bool:
    name = hashlib.sha256(item.nodeid.encode()).hexdigest()
    try:
        (item.config.option.claims / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def device_fault() -> str | None:
    try:
        open_device(0).synchronize()
    except DeviceError as error:
        return f"The test left the GPU unusable for its process.\nDeviceError: {error}"
    return None


class Worker:
    def __init__(self) -> None:
        self._causes: list[str] = []
        self._left_out: Counter[str] = Counter()
        self._unimportable: list[str] = []
        self._output = Path(os.readlink("/proc/self/fd/1"))
        self._read = self._sanitizer_lines = 0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            missing = re.search(r"No module named '(\w+)", report.longreprtext)
            if missing and missing[1] in OPTIONAL_MODULES:
                self._unimportable.append(f"{report.nodeid} (no {missing[1]})")
            else:
                emit(uncollectable=report.nodeid, cause=report.longreprtext)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        for item in items:
            needs = " and ".join(filter(item.get_closest_marker, _NEEDS))
            if (
                needs
                and item.get_closest_marker("gpu")
                and not item.get_closest_marker("simulator")
            ):
                self._left_out[needs] += 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.passed:
            self._causes.append(report.longreprtext)
            error = call.excinfo and call.excinfo.value
            if isinstance(error, subprocess.SubprocessError) and getattr(error, "stderr", None):
                self._causes.append(os.fsdecode(error.stderr))  # Its message leaves this out.
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        sample = session.config.option.sample
        items = sampled(session.items, sample) if sample else session.items
        open_device(0)  # A worker that cannot do this must claim no test.
        left_out = [f"{count} marked {needs}" for needs, count in self._left_out.items()]
        emit(collected=[item.nodeid for item in items], left_out=left_out + self._unimportable)
        for item in filter(claim, items):
            if not self._run(item):
                emit(spoiled=True)
                break
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Failed tests have their records. The status is for what goes wrong outside of them.
        if session.exitstatus in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.OK

    def _run(self, item: pytest.Item) -> bool:
        """Returns whether this process is fit for another test."""
        self._causes, began = [], time.monotonic()
        emit(began=item.nodeid, offset=self._read_output())
        # The next test is not known yet, so all fixtures are torn down.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        fault = device_fault()
        cause = "\n".join(filter(None, [*self._causes, fault]))
        seconds = time.monotonic() - began
        emit(finished=item.nodeid, cause=cause, seconds=seconds, offset=self._read_output())
        # A sanitizer falls silent at its limit, and would hide what later tests do.
        return not fault and self._sanitizer_lines < PRINT_LIMIT

    def _read_output(self) -> int:
        """Returns how many bytes have been printed."""
        with self._output.open("rb") as output:
            output.seek(self._read)
            self._sanitizer_lines += output.read().count(PREFIX.encode())
            self._read = output.tell()
        return self._read
