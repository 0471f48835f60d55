"""Whatever is done to a file, the outcome is a result or one of the package's own errors."""

import os
import signal
from pathlib import Path

import pytest

from tests.mutation import trials
from tests.mutation.targets import TARGETS

# Many mutants of a net need kernels of their own, and a state's trial writes several snapshots.
COUNTS = dict.fromkeys(TARGETS, 400) | {"options": 500, "nets": 200, "states": 100}


def check(target, count, device):
    count = int(os.environ.get("MUTANTS", count))
    stages, reports = trials.run(target, range(count), device)
    assert not reports, "\n\n".join(reports[:5])
    # Mutants that were all refused, or all harmless, would show little.
    assert min(stages["ran"], stages["refused"]) >= count / 10, stages


@pytest.mark.parametrize("target", TARGETS)
def test_a_mutant_runs_or_is_refused(target):
    check(target, COUNTS[target], "cpu")


@pytest.mark.gpu
def test_no_option_makes_a_gpu_kernel_stray():
    check("options", 150, "gpu")


def test_a_foreign_error_and_a_crash_are_both_reported(monkeypatch):
    Path("sitecustomize.py").write_text(
        f"""
import os, caffe_facade
outcomes = iter([lambda: 1 / 0, lambda: os.kill(os.getpid(), {int(signal.SIGKILL)})])
caffe_facade.Net = lambda *arguments: next(outcomes)()
"""
    )
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    _, (error, crash) = trials.run("means", range(2))
    assert "means 0 1" in error and "ZeroDivisionError" in error
    assert "means 1 2" in crash and "Exit status -9" in crash
