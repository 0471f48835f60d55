"""Runs trials in a child process, so that a crash or a hang is one more outcome.

A trial is one mutant of one target. The target's name and the trial's number decide all of it.
"""

import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import caffe_facade as caffe
from tests.mutation.caps import cap_memory
from tests.support import ROOT

CPU_SECONDS, SECONDS = 30, 300  # For one trial, with its compiling. The second ends a deadlock.
MAX_SHOWN = 4000
# "memory" alone would also match the driver's "an illegal memory access was encountered".
SHORTAGE = re.compile("out of (pinned )?memory")


class Trial:
    def __init__(self, target, number, journal):
        self.number, self.random = number, Random(f"{target} {number}")
        self._journal = journal
        self.note("start")

    def write(self, name, content):
        """Put the mutant in a file, having first said what it is."""
        self.note("input", f"{name}: {content[:MAX_SHOWN]!r}")
        Path(name).write_bytes(content)
        return name

    def reach(self, stage):
        self.note("stage", stage)

    def note(self, kind, text=""):
        print(json.dumps([self.number, kind, text]), file=self._journal, flush=True)


def run_here(target, numbers, journal, device):
    """The child's side. It writes a line for each event, before anything can go wrong with it."""
    trial, faults = None, []
    sys.unraisablehook = threading.excepthook = lambda event: faults.append(event.exc_value)
    faulthandler.register(signal.SIGPROF, chain=True)
    caffe.forbid_python_layers()  # A mutant could name any module.
    caffe.set_random_seed(0)
    attempt = target()
    if device == "gpu":
        caffe.set_mode_gpu()
    cap_memory(device)
    for number in numbers:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        trial = Trial(target.__name__, number, journal)
        caffe.set_random_seed(number)
        try:
            attempt(trial)
        except caffe.CaffeError as error:
            trial.note("stage", "refused")
            # An error from a device, unless for want of memory, is a kernel's stray access.
            if isinstance(error, caffe.errors.DeviceError) and not SHORTAGE.search(str(error)):
                raise
        except Exception as error:
            faults.append(error)
        while faults:
            trial.note("fault", "".join(traceback.format_exception(faults.pop(), limit=-8)))


def run(target, numbers, device="cpu"):
    """How many trials reached each stage, and a report of each fault."""
    stages, reports = Counter(), []
    while numbers:
        events, job = _run_child(target, numbers, device)
        assert events, job.stderr
        last = events[-1][0]
        if job.returncode:
            events.append([last, "fault", f"Exit status {job.returncode}:\n{job.stderr[-5000:]}"])
        stages.update(text for _, kind, text in events if kind == "stage")
        for number, _, fault in (event for event in events if event[1] == "fault"):
            inputs = [text for n, kind, text in events if (n, kind) == (number, "input")]
            replay = f"python -m tests.mutation {target} {number} {number + 1} {device}"
            reports.append("\n".join([f"To replay: {replay}", *inputs, fault]))
        numbers = range(last + 1, numbers.stop)
    return stages, reports


def _run_child(target, numbers, device):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Each thread, and each of malloc's arenas, would count against the cap on memory.
    settings = {"CAFFE_FACADE_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    settings |= {"PYTHONPATH": paths, "GLOG_minloglevel": "2", "PYTHONFAULTHANDLER": "1"}
    command = ["-m", "tests.mutation", target, str(numbers.start), str(numbers.stop), device]
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(
            [sys.executable, *command],
            cwd=folder,
            env=os.environ | settings | {"TMPDIR": folder},
            capture_output=True,
            text=True,
            errors="replace",
        )
    return [json.loads(line) for line in job.stdout.splitlines()], job
