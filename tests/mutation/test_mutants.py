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


@pytest.fixture
def run_planted(monkeypatch):
    """Runs a trial for each statement, which takes the place of building the net."""

    def run(*statements, device="cpu"):
        Path("sitecustomize.py").write_text(
            f"""
import os, numpy, caffe_facade as caffe
statements = iter({statements!r})
caffe.Net = lambda *arguments: exec(next(statements))
"""
        )
        monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
        return trials.run("means", range(len(statements)), device)

    return run


def test_a_foreign_error_and_a_crash_are_both_reported(run_planted):
    _, (error, crash) = run_planted("1 / 0", f"os.kill(os.getpid(), {int(signal.SIGKILL)})")
    assert "means 0 1" in error and "ZeroDivisionError" in error
    assert "means 1 2" in crash and "Exit status -9" in crash


def test_a_stray_access_is_not_taken_for_a_want_of_memory(run_planted):
    words = "CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered"  # The driver's.
    _, (report,) = run_planted(f"raise caffe.errors.DeviceError({words!r})")
    assert words in report


@pytest.mark.simulator
def test_a_trial_on_a_gpu_cannot_take_gigabytes_there_or_on_the_host(run_planted):
    on_gpu, on_host = "caffe.runtime.chosen_gpu().allocate(2**29)", "numpy.empty(5 * 2**30, 'u1')"
    stages, (report,) = run_planted(on_gpu, on_host, device="gpu")
    assert stages["refused"] == 1
    assert "means 1 2" in report and "MemoryError" in report
