"""Compiles CUDA source to cubins with NVRTC, and keeps them on disk.

A cubin for the exact architecture loads on any driver of the same major version, whereas PTX
from a newer NVRTC would be refused.
"""

import functools
import os
from collections.abc import Sequence
from importlib import resources
from math import gcd
from pathlib import Path
from typing import Any

from caffe_facade.backends.cache import cache_folder, cached, digest, store
from caffe_facade.backends.cuda import driver, options
from caffe_facade.errors import DeviceError
from caffe_facade.ops.array import DType

C_TYPES = {DType.FLOAT32: "float", DType.BFLOAT16: "bf16"}
_WIDEST_LOAD = 16  # In bytes.


@functools.cache
def kernel_source(name: str, *helpers: str, **macros: int | str) -> str:
    """One of the files in kernels/."""
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return defines + with_helpers(_read(name), *helpers)


def with_helpers(source: str, *helpers: str) -> str:
    """After the prelude that all kernels use, and those other files."""
    return "".join(map(_read, ("prelude", *helpers))) + source


def widest_pack(count: int, arrays: Sequence[tuple[int, DType]]) -> int:
    """How many of `count` neighbours a `Pack` can take, from arrays at those addresses."""
    lanes = gcd(count, _WIDEST_LOAD // min(dtype.size for _, dtype in arrays))
    while any(address % min(_WIDEST_LOAD, lanes * dtype.size) for address, dtype in arrays):
        lanes //= 2
    return lanes


@functools.cache
def _read(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cu").read_text("utf-8")


def version() -> tuple[int, int]:
    major, minor = _nvrtc("nvrtcVersion")
    return major, minor


def cubin(source: str, architecture: int) -> bytes:
    folder = cache_folder("cuda", "nvrtc-{}.{}".format(*version()))
    name = digest(source)
    if not options.debugging():
        return cached(
            folder / f"{name}.sm_{architecture}", lambda: compile_source(source, architecture)
        )
    listing = folder / f"{name}.cu"  # What the line numbers refer to.
    store(listing, source.encode())
    path = folder / f"{name}.lineinfo.sm_{architecture}"
    return cached(path, lambda: compile_source(source, architecture, listing))


def require_architecture(architecture: int) -> None:
    (supported,) = _nvrtc("nvrtcGetSupportedArchs")
    if architecture in supported:
        return
    remedy = "The oldest that can work is sm_60."
    if architecture > min(supported):
        remedy = "Install the package with its [cuda] extra, and upgrade NVIDIA's packages."
    elif architecture >= 60:
        remedy = driver.CUDA12_HINT
    raise driver.no_gpu(
        f"this one is sm_{architecture}, and the installed NVRTC compiles for "
        f"sm_{min(supported)} to sm_{max(supported)}. {remedy}"
    )


def compile_source(source: str, architecture: int, listing: Path | None = None) -> bytes:
    """With a `listing`, which is a file of the source, the cubin has its line numbers."""
    require_architecture(architecture)
    name = os.fsencode(listing or "caffe_facade.cu")
    (program,) = _nvrtc("nvrtcCreateProgram", source.encode(), name, 0, [], [])
    try:
        # NVRTC's own cache would start the driver, and we have one already.
        flags = [f"--gpu-architecture=sm_{architecture}".encode(), b"--no-cache"]
        flags += [b"--generate-line-info"] if listing else []
        (status,) = _api().nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _output(program, "nvrtcGetProgramLog").rstrip(b"\0").decode()
            raise DeviceError(f"NVRTC failed with {status.name} for sm_{architecture}:\n{log}")
        return _output(program, "nvrtcGetCUBIN")
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def _output(program: Any, getter: str) -> bytes:
    (size,) = _nvrtc(f"{getter}Size", program)
    content = bytearray(size)
    _nvrtc(getter, program, content)
    return bytes(content)


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"Cannot load NVIDIA's nvrtc library. {driver.INSTALL_HINT}") from error
    return nvrtc


def _nvrtc(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return list(results)
