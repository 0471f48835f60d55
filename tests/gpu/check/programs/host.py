"""Describes this host, in the environment that the stages get."""

import os
import platform
import shutil
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from caffe_facade import CaffeError, runtime
from caffe_facade.backends.cuda import compiler, cublas, cudnn, driver, nccl
from tests.gpu.check.packages import installed
from tests.gpu.check.peers import torch_is_for_cuda
from tests.gpu.check.records import emit

MISSING = "missing, so its tests are left out"
PACKAGES = (
    *("numpy", "numba", "cuda-bindings", "cuda-pathfinder", "pycuda", "scikit-cuda", "pytest"),
    *("torch", "cupy-cuda12x", "cupy-cuda13x"),
)


def card() -> str:
    gpu = runtime.chosen_gpu()
    properties = gpu.properties()
    architecture = "sm_{Major revision number}{Minor revision number}".format_map(properties)
    with gpu.context.entered():
        free, total = driver.call("cuMemGetInfo")
    emit(free_mib=free >> 20)
    memory = f"{total / 2**30:.0f} GiB of which {free / 2**30:.0f} are free"
    return f"{gpu.name}, {architecture}, {memory} ({driver.device_count()} present)"


def driver_version() -> str:
    module = Path("/proc/driver/nvidia/version")
    release = " ".join(module.read_text().splitlines()[0].split()) if module.exists() else "unknown"
    cuda = driver.call("cuDriverGetVersion")
    return f"CUDA {cuda // 1000}.{cuda % 1000 // 10}, release {release}"


def packages() -> str:
    versions = installed()
    return ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)


def settings() -> str:
    names = sorted(name for name in os.environ if name.startswith(("CAFFE_FACADE", "CUDA_")))
    return ", ".join(f"`{name}={os.environ[name]}`" for name in names) or "none"


FACTS: dict[str, Callable[[], str]] = {
    "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
    "Cores": lambda: str(len(os.sched_getaffinity(0))),
    "Packages": packages,
    "Settings": settings,
    "nvcc": lambda: shutil.which("nvcc") or "missing, so PyCUDA cannot compile kernels",
    "Card": card,
    "Driver": driver_version,
    "NVRTC": lambda: "{}.{}".format(*compiler.version()),
    "cuBLAS": lambda: "{}.{}".format(*cublas.version()),
    "cuDNN": lambda: ".".join(map(str, cudnn.version())) if cudnn.available() else MISSING,
    "NCCL": lambda: "present" if nccl.available() else MISSING,
}


def main() -> None:
    try:
        emit(torch=metadata.version("torch"), torch_is_for_cuda=torch_is_for_cuda())
    except metadata.PackageNotFoundError:
        emit(torch=None)
    for name, find in FACTS.items():
        try:
            emit(fact=name, value=find())
        except CaffeError as error:
            sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
