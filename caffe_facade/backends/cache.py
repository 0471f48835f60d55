"""Where compiled kernels are kept between processes."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

from caffe_facade import glog


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


@functools.cache
def cache_folder(backend: str, version: str) -> Path:
    """A writable folder for one back end's kernels, which may be deleted between runs."""
    root = os.environ.get("CAFFE_FACADE_CACHE") or platformdirs.user_cache_path("caffe_facade")
    chosen = os.environ.get(f"CAFFE_FACADE_CACHE_{backend.upper()}") or Path(root, backend)
    folder = Path(chosen, version).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        glog.warning(
            f"Cannot keep compiled kernels in {folder} ({error.strerror}), so every run will "
            "compile them again. Set CAFFE_FACADE_CACHE to a writable folder."
        )
        folder = Path(tempfile.mkdtemp(prefix="caffe_facade-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def store(path: Path, content: bytes) -> None:
    """Write a cache entry so that another process sees all of it or none."""
    _announce_compiling(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(content)
    os.replace(partial.name, path)


@functools.cache
def _announce_compiling(folder: Path) -> None:
    glog.info(f"Compiling kernels for this machine. Later runs will find them in {folder}")
