"""What the check needs, for the CUDA release that a host or a wheelhouse has."""

import configparser
import re
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[3]
WHEELHOUSE = ROOT / "wheelhouse"
FOR_THE_TESTS = ["markdown-it-py", "psutil", "pytest>=8"]
# Only tests of the CPU's tools import these. Without one, those files are left out.
OPTIONAL_MODULES = {"matplotlib", "onnx", "onnxruntime", "skimage"}
_EXTRAS = ["draw", "leveldb", "mpi"]
_CUDA_EXTRAS = ["cuda", "pycuda", "cudnn", "nccl"]
# These stand for NVIDIA's libraries, which may also come from an installed toolkit.
_METAPACKAGES = {"caffe-facade", "cuda-toolkit"}


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def wheels_in(wheelhouse: Path) -> dict[str, str]:
    """The version of each, by its package's name."""
    parts = (wheel.name.split("-") for wheel in sorted(wheelhouse.glob("*.whl")))
    return {name_of(name): version for name, version, *_ in parts}


def requirements(cuda: int) -> list[str]:
    """Those of setup.cfg and of the tests. Of NVIDIA's libraries, only cuDNN and NCCL are named."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = _EXTRAS + [f"{name}12" if cuda == 12 else name for name in _CUDA_EXTRAS]
    lists = [setup["options.extras_require"][name] for name in extras]
    lines = "\n".join([setup["options"]["install_requires"], *lists, *FOR_THE_TESTS]).splitlines()
    return [line for line in lines if line and name_of(line) not in _METAPACKAGES]


def is_nvidia_library(requirement: str) -> bool:
    return name_of(requirement).startswith("nvidia-")


def cuda_of(versions: dict[str, str]) -> int | None:
    """The major CUDA release that a set of packages is for, if any of them shows it."""
    for name in ("cuda-bindings", "nvidia-cublas", "nvidia-cublas-cu12"):
        if name in versions:
            return int(versions[name].partition(".")[0])
    return None


def installed() -> dict[str, str]:
    """This Python's packages. Of two with one name, the one that is imported counts."""
    found = [package.metadata for package in metadata.distributions()]
    return {name_of(each["Name"]): each["Version"] for each in found[::-1] if "Name" in each}
