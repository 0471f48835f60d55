import importlib.util
import os
import shutil
import signal

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import runtime, user_code
from caffe_facade.backends.cuda import cudnn, nccl
from caffe_facade.layer_types import registry
from caffe_facade.util import glog
from tests import gpusim
from tests.distributed.support import CUDA_AWARE_MPI, can_make_hosts, can_run_slurm
from tests.gpu.check.peers import torch_is_for_cuda


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, which its children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # ONNX Runtime reads this when a test, or a process that one starts, first imports it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(config, items):
    """Leave out the tests whose device or peer is missing. A mark expression insists on a GPU."""
    missing = set() if gpusim.active() else {"simulator"}
    if not config.option.markexpr and runtime.why_no_gpu():
        missing.add("gpu")
    missing.update(name for name in ("torch", "cupy") if not importlib.util.find_spec(name))
    if not CUDA_AWARE_MPI.exists():
        missing.add("cuda_aware_mpi")
    if not shutil.which("dot"):
        missing.add("graphviz")
    for name, library in ("cudnn", cudnn), ("nccl", nccl):
        if any(item.get_closest_marker(name) for item in items) and not library.available():
            missing.add(name)
    if gpusim.active():
        missing.add("hardware")
        if torch_is_for_cuda():
            missing.add("torch")
    for name, is_possible in ("namespaces", can_make_hosts), ("slurm", can_run_slurm):
        if any(item.get_closest_marker(name) for item in items) and not is_possible():
            missing.add(name)
    left_out = [item for item in items if any(map(item.get_closest_marker, missing))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if not any(map(item.get_closest_marker, missing))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test starts on the CPU, seeded, in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GLOG_minloglevel", raising=False)
    monkeypatch.delenv("CAFFE_FACADE_FORK", raising=False)
    monkeypatch.setattr(runtime, "_gpu_index", 0)
    monkeypatch.setattr(glog, "settings", {})
    monkeypatch.setattr(glog, "_warned_of", set())
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    monkeypatch.setattr(user_code, "registered_types", set(user_code.registered_types))
    caffe.set_solver_count(1)
    caffe.set_solver_rank(0)
    caffe.set_mode_cpu()
    caffe.set_precision("float32")
    caffe.set_random_seed(0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, clean_slate):
    """Runs a test on each back end."""
    if request.param == "gpu":
        caffe.set_mode_gpu()
    return request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)
