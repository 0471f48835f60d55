"""Runs the package's compiler on CUDA 12's NVRTC, whichever CUDA this Python has.

The two cannot share a process. So CUDA 12's packages go into the tests' cache at their first use,
and a child process imports them from there.
"""

import ctypes
import fcntl
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig

import pytest

from caffe_facade.backends.cuda import compiler
from tests.gpusim.locations import user_cache
from tests.support import ROOT

PACKAGES = ["cuda-bindings==12.9.*", "nvidia-cuda-nvrtc-cu12==12.9.*"]
FOLDER = user_cache() / f"nvrtc-12.9-{sysconfig.get_config_var('SOABI')}"


def compile_all(sources, architectures):
    """NVRTC's version, and the cubins of the sources for each architecture."""
    without_simulator = os.environ | {"LD_PRELOAD": ""}
    _install(without_simulator)
    paths = os.pathsep.join([str(FOLDER / "packages"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((sources, architectures)),
        env=without_simulator | {"PYTHONPATH": paths},
        capture_output=True,
    )
    assert child.returncode == 0, child.stderr.decode()
    return pickle.loads(child.stdout)


def _install(environment):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (FOLDER / "packages").exists():
            return
        draft = FOLDER / "draft"
        shutil.rmtree(draft, ignore_errors=True)  # What an interrupted installation left.
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", draft, *PACKAGES]
        result = subprocess.run(pip, env=environment, capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"NVRTC 12 cannot be installed: {result.stderr[-500:]}")
        draft.rename(FOLDER / "packages")


def _main():
    # cuda-pathfinder prefers a library that is already loaded to the newest that it can find.
    libraries = FOLDER / "packages/nvidia/cuda_nvrtc/lib"
    for name in ("libnvrtc-builtins.so.12.9", "libnvrtc.so.12"):
        ctypes.CDLL(str(libraries / name))
    sources, architectures = pickle.load(sys.stdin.buffer)
    cubins = {a: [compiler.compile_source(source, a) for source in sources] for a in architectures}
    pickle.dump((compiler.version(), cubins), sys.stdout.buffer)


if __name__ == "__main__":
    _main()
