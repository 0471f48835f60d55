"""Keeps compiled kernels between processes, in files that may be deleted at any time."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from caffe_facade.util import glog

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


@functools.cache
def cache_folder(backend: str, version: str) -> Path:
    """The folder for one back end's kernels. It need not exist, or be writable."""
    root = os.environ.get("CAFFE_FACADE_CACHE") or platformdirs.user_cache_path("caffe_facade")
    chosen = os.environ.get(f"CAFFE_FACADE_CACHE_{backend.upper()}") or Path(root, backend)
    return Path(chosen, version).absolute()


def cached(path: Path, build: Callable[[], bytes]) -> bytes:
    """The code that `build` makes, which is called only if `path` does not hold it intact."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        code, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:  # Damaged code would crash the process.
            return code
    _announce_compiling(path.parent)
    code = build()
    store(path, code + hashlib.sha256(code).digest())
    return code


def store(path: Path, content: bytes) -> None:
    try:
        _write_atomically(path, content)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


def _write_atomically(path: Path, content: bytes) -> None:
    """Another process sees all of the file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _announce_compiling(folder: Path) -> None:
    glog.info(f"Compiling kernels for this machine. Later runs will find them in {folder}")


@functools.cache
def _warn_unwritable(folder: Path, reason: str | None) -> None:
    glog.warning(
        f"Cannot keep compiled kernels in {folder} ({reason}), so every run will "
        "compile them again. Set CAFFE_FACADE_CACHE to a writable folder."
    )
