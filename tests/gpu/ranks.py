"""Runs a script as the ranks of an NCCL communicator, a process for each."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from caffe_facade.backends.cuda import nccl
from caffe_facade.backends.cuda.memory import CudaMemory
from tests.support import ROOT

PATIENCE_SECONDS = 120
PRELUDE = """
import os, signal, sys
import numpy as np
from caffe_facade.backends.cuda.device import open_device
from caffe_facade.backends.cuda.nccl import Nccl
from caffe_facade.errors import DeviceError
from tests.gpu.ranks import hear, holding, read, tell, wait_until
name, (rank, size, gpu) = bytes.fromhex(sys.argv[1]), map(int, sys.argv[2:])
context = open_device(gpu).context
comm = Nccl(context, name, rank, size)
"""


def holding(context, values):
    values = np.asarray(values, np.float32)
    memory = CudaMemory(context, values.size)
    memory.upload(values)
    return memory


def read(memory):
    memory.download(values := np.empty(memory.count, np.float32))
    return values


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def tell(news):
    Path(news).touch()


def hear(news):
    wait_until(Path(news).exists)


@contextmanager
def started(script, gpus, **settings):
    name, source = nccl.unique_id().hex(), PRELUDE + textwrap.dedent(script)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", source, name, *map(str, (rank, len(gpus), gpu))],
            env=os.environ | {"PYTHONPATH": path, "NCCL_DEBUG": ""} | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, gpu in enumerate(gpus)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def printed_by(process):
    output, errors = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 0, errors
    assert "Traceback" not in errors
    return output.strip()


def outputs_of(script, gpus, **settings):
    with started(script, gpus, **settings) as processes:
        return [printed_by(process) for process in processes]
