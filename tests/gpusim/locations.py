"""Where the CUDA toolkit's wheels are, and where what is built from them is kept."""

import os
import sys
from pathlib import Path


class BuildError(Exception):
    """Something cannot be built. The message is one line."""


def user_cache() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root).absolute() / "caffe_facade-dev"


def find_cudnn() -> Path | None:
    """The folder of cuDNN's wheel, without which the simulator has no cuDNN."""
    folders = (Path(entry, "nvidia", "cudnn").absolute() for entry in sys.path)
    return next((folder for folder in folders if (folder / "lib/libcudnn.so.9").exists()), None)


def find_toolkit(*needed: str) -> Path:
    """The folder that NVIDIA's wheels share, which must hold the `needed` files."""
    for entry in sys.path:
        toolkit = Path(entry, "nvidia", "cu13").absolute()
        if toolkit.is_dir():
            for name in needed:
                if not (toolkit / name).exists():
                    raise BuildError(f"{toolkit} has no {name}; run `make gpu-env`")
            return toolkit
    raise BuildError(f"{sys.executable} has no CUDA 13 wheels; run `make gpu-env`")
