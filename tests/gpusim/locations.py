"""Where the CUDA toolkit's wheels are, and where what is built from them is kept."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

# Where, under nvidia/, the wheel of each CUDA release puts cuda.h.
_RUNTIME_FOLDERS = {13: "cu13", 12: "cuda_runtime"}


class BuildError(Exception):
    """Something cannot be built. The message is one line."""


def user_cache() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root).absolute() / "caffe_facade-dev"


def find_cudnn() -> Path | None:
    """The folder of cuDNN's wheel, without which the simulator has no cuDNN."""
    folders = (Path(entry, "nvidia", "cudnn").absolute() for entry in sys.path)
    return next((folder for folder in folders if (folder / "lib/libcudnn.so.9").exists()), None)


def cuda_major() -> int:
    """12 or 13: that of cuda-bindings, which the product follows, or else of NVIDIA's wheels."""
    for entry in sys.path:
        for bindings in Path(entry).glob("cuda_bindings-*.dist-info"):
            return int(bindings.name.removeprefix("cuda_bindings-").partition(".")[0])
    for major in _RUNTIME_FOLDERS:
        if _wheels_folder(major):
            return major
    raise BuildError(f"{sys.executable} has no CUDA wheels; run `make gpu-env`")


def find_toolkit(*needed: str) -> Path:
    """The folder with the `include` and `lib` of NVIDIA's wheels. It must hold `needed`."""
    major = cuda_major()
    wheels = _wheels_folder(major)
    if not wheels:
        raise BuildError(f"{sys.executable} has no CUDA {major} wheels; run `make gpu-env`")
    toolkit = wheels / "cu13" if major == 13 else _merged(wheels)
    for name in needed:
        if not (toolkit / name).exists():
            raise BuildError(f"the CUDA {major} wheels have no {name}; run `make gpu-env`")
    return toolkit


def _wheels_folder(major: int) -> Path | None:
    folders = (Path(entry, "nvidia").absolute() for entry in sys.path)
    return next((folder for folder in folders if (folder / _RUNTIME_FOLDERS[major]).is_dir()), None)


def _merged(wheels: Path) -> Path:
    """CUDA 12's wheels have a folder each. This links them into one, as CUDA 13's are laid out."""
    links = {"nccl": wheels / "nccl"}
    for wheel in ("cublas", "cuda_cccl", "cuda_nvcc", "cuda_nvrtc", "cuda_runtime"):
        for part in ("include", "lib"):
            links |= {f"cu12/{part}/{path.name}": path for path in wheels.glob(f"{wheel}/{part}/*")}
    name = hashlib.sha256(repr(sorted(links.items())).encode()).hexdigest()[:16]
    root = user_cache() / "toolkits" / name
    for link, target in links.items():
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (root / link).symlink_to(target)
    return root / "cu12"
