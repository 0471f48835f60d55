"""Install PyCUDA, built against this Python's CUDA 12 or 13 wheels. Needs g++, but no toolkit."""

import argparse
import fcntl
import importlib.metadata
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from locations import BuildError, cuda_major, find_toolkit, user_cache

VERSION = "2026.1"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

# PyCUDA includes cudaProfiler.h, which none of our wheels has. This is all it takes from there.
PROFILER_HEADER = """
#pragma once
#include <cuda.h>
enum CUoutput_mode { CU_OUT_KEY_VALUE_PAIR, CU_OUT_CSV };
extern "C" CUresult cuProfilerInitialize(const char*, const char*, CUoutput_mode);
extern "C" CUresult cuProfilerStart();
extern "C" CUresult cuProfilerStop();
"""


def run(step: str, command: list[str | Path]) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(*result.stdout.splitlines()[-20:], sep="\n", file=sys.stderr)
        raise BuildError(f"{step} failed")


def is_installed() -> bool:
    try:
        return importlib.metadata.version("pycuda") == VERSION
    except importlib.metadata.PackageNotFoundError:
        return False


def fetch_source(folder: Path) -> Path:
    download = ["download", "--no-deps", "--no-binary=pycuda", f"pycuda=={VERSION}"]
    run("downloading its source", [*PIP, *download, "--dest", folder])
    with tarfile.open(folder / f"pycuda-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in 3.11.4.
        archive.extractall(folder)
    return folder / f"pycuda-{VERSION}"


def build_wheel(destination: Path) -> None:
    toolkit = find_toolkit("include/cuda.h")
    if not shutil.which("g++"):
        raise BuildError("g++ is not on PATH")
    print(f"Building PyCUDA {VERSION}. This takes a few minutes, once.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        folder = Path(scratch)
        source = fetch_source(folder)
        # The link step only has to record the driver's name, for which one symbol is enough.
        (folder / "driver.cpp").write_text('extern "C" int cuInit(unsigned) { return 1; }')
        stub = ["-shared", folder / "driver.cpp", "-Wl,-soname,libcuda.so.1"]
        run("making a library to link against", ["g++", *stub, "-o", folder / "libcuda.so"])
        (folder / "cudaProfiler.h").write_text(PROFILER_HEADER)
        settings = {
            "CUDA_INC_DIR": [str(toolkit / "include"), str(folder)],
            "CUDA_ROOT": str(toolkit),
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIB_DIR": [str(folder)],
            "CXXFLAGS": ["-O1", "-g0", "-w"],
            "LDFLAGS": ["-s"],
        }
        lines = [f"{name} = {value!r}\n" for name, value in settings.items()]
        (source / "siteconf.py").write_text("".join(lines))
        run("compiling it", [*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source])
        (wheel,) = folder.glob("*.whl")
        wheel.rename(destination / wheel.name)


def cached_wheel() -> Path:
    # A wheel's own name does not tell which CUDA and C library it was linked against.
    host = "-".join([sysconfig.get_config_var("SOABI"), *platform.libc_ver()])
    folder = user_cache() / f"pycuda-{VERSION}-cuda{cuda_major()}-{host}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            build_wheel(folder)
    return next(folder.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel-dir", type=Path, help="only put the wheel in this folder")
    wheel_dir = parser.parse_args().wheel_dir
    try:
        if wheel_dir:
            wheel_dir.mkdir(parents=True, exist_ok=True)
            shutil.copy(cached_wheel(), wheel_dir)
        elif not is_installed():
            run("installing its wheel", [*PIP, "install", cached_wheel()])
    except BuildError as error:
        sys.exit(f"PyCUDA is not available: {error}")


if __name__ == "__main__":
    main()
