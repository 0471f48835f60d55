"""Runs `caffe-facade train`, watches it, and makes trouble for it."""

import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

import caffe_facade as caffe
from tests.distributed.nets import solver_file
from tests.support import layer, write

TRAIN = [sys.executable, "-m", "caffe_facade", "train", "-solver"]
ENDLESS = "max_iter: 100000000 display: 50"


def run(*command, status=0):
    job = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert job.returncode == status, job.stderr[-4000:]
    return job.stderr + job.stdout


def saved_weights(path):
    net = caffe.Net(solver_file("small", 1, name="reader").replace(".p", "_net.p"), caffe.TRAIN)
    net.copy_from(path)
    return net.params_data


def numbers(log):
    return [float(value) for value in re.findall(r"(?:loss|accuracy|lr) = (\S+)", log)]


class Job:
    """Runs in the background until its log shows that training is under way."""

    def __init__(self, solver, *flags, launcher=()):
        with open("log", "w") as log:
            command = [*launcher, *TRAIN, solver, *flags]
            self.process = subprocess.Popen(command, stderr=log, stdout=log)
        self.seen = set()

    def __enter__(self):
        self.wait_for("Iteration 50 ")
        return self

    def __exit__(self, *_):
        for process in filter(psutil.Process.is_running, self.seen):
            process.kill()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return Path("log").read_text()

    def wait_for(self, text, times=1):
        while self.log.count(text) < times:
            assert self.process.poll() is None, self.log
            time.sleep(0.05)
        self.seen.update(psutil.Process(self.process.pid).children(recursive=True))

    def rank(self, rank):
        variables = "OMPI_COMM_WORLD_RANK", "PMI_RANK"
        processes = psutil.Process(self.process.pid).children(recursive=True)
        return next(p for p in processes if str(rank) in map(p.environ().get, variables))

    def end(self):
        """The exit status, once no process is left."""
        status = self.process.wait(120)
        _, left = psutil.wait_procs(self.seen, 20)
        assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
        return status


TROUBLE = """
import os, time, caffe_facade as caffe

class Trouble(caffe.Layer):
    passes = 0
    def forward(self, bottom, top):
        self.passes += 1
        if self.passes == 70 and caffe.solver_rank() == caffe.solver_count() - 1:
            exec(self.param_str)
    def backward(self, top, propagate_down, bottom):
        pass
"""


def troubled(action, options=ENDLESS):
    write(TROUBLE, "trouble.py")
    python = f'python_param {{ module: "trouble" layer: "Trouble" param_str: "{action}" }}'
    return solver_file("small", 8, options, layers=layer("Python", "label", "", python))
