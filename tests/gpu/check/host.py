"""Prints the report's lines about this host, in the environment that the tests get."""

import platform
import sys
from importlib.metadata import version
from pathlib import Path

from caffe_facade import CaffeError, runtime
from caffe_facade.backends.cuda import compiler, cublas, cudnn, driver, nccl

MISSING = "missing, so its tests are left out"
PACKAGES = ["numpy", "numba", "cuda-bindings", "cuda-pathfinder", "pycuda", "scikit-cuda"]


def describe() -> dict[str, str]:
    gpu = runtime.chosen_gpu()
    card = gpu.properties()
    architecture = f"sm_{card['Major revision number']}{card['Minor revision number']}"
    memory = f"{card['Total global memory'] / 2**30:.0f} GiB"
    module = Path("/proc/driver/nvidia/version")
    release = " ".join(module.read_text().splitlines()[0].split()) if module.exists() else "unknown"
    cuda = driver.call("cuDriverGetVersion")
    return {
        "Card": f"{gpu.name}, {architecture}, {memory} ({driver.device_count()} present)",
        "Driver": f"CUDA {cuda // 1000}.{cuda % 1000 // 10}, release {release}",
        "Libraries": "cuBLAS {}.{}, NVRTC {}.{}".format(*cublas.version(), *compiler.version()),
        "cuDNN": "{}.{}".format(*cudnn.version()) if cudnn.available() else MISSING,
        "NCCL": "present" if nccl.available() else MISSING,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Packages": ", ".join(f"{name} {version(name)}" for name in PACKAGES),
    }


if __name__ == "__main__":
    try:
        print(*(f"- {name}: {value}" for name, value in describe().items()), sep="\n")
    except CaffeError as error:
        sys.exit(str(error))
