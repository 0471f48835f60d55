"""Builds the stand-ins unless they are in the cache, and prints their folder."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from locations import BuildError, cuda_major, find_cudnn, find_toolkit, user_cache

HERE = Path(__file__).absolute().parent
TOOLKIT_FILES = (
    "include/crt/host_defines.h",
    "include/cublas_api.h",
    "include/cuda.h",
    "lib/libcublas.so.{major}",
    "lib/libnvrtc.so.{major}",
    "../nccl/include/nccl.h",
    "../nccl/lib/libnccl.so.2",
)
CUDA_ERROR_NOT_SUPPORTED, CUBLAS_STATUS_NOT_SUPPORTED = 801, 15
NCCL_INVALID_USAGE, CUDNN_STATUS_NOT_SUPPORTED = 5, 3000
# What is left to the real cuDNN alone. cudnn/ passes the graph API's calls on to it.
REAL_CUDNN = re.compile(r"cudnnGet(Version|Property|ErrorString|LastErrorString)")


def toolkit_files() -> list[str]:
    return [name.format(major=cuda_major()) for name in TOOLKIT_FILES]


def find_nvcc(toolkit: Path) -> Path:
    """CUDA 12 has no wheel with nvcc, so that of an installed toolkit may stand in."""
    folders = [str(toolkit / "bin"), *os.get_exec_path()]
    others = [folder for folder in folders if not Path(folder).is_relative_to(user_cache())]
    if not (nvcc := shutil.which("nvcc", path=os.pathsep.join(others))):
        raise BuildError("there is no nvcc in NVIDIA's wheels or on PATH")
    return Path(nvcc)


def fingerprint(toolkit: Path, cudnn: Path | None, compiler: Path) -> str:
    """Covers all that the build depends on, including the CPU, for which it is tuned."""
    digest = hashlib.sha256()
    sources = [HERE / "build.py", HERE / "exports.py"]
    for part in ("cudnn", "device", "host", "kernels"):
        sources += HERE.glob(f"{part}/*.*")
    sources += [cudnn / "include/cudnn_version.h"] if cudnn else []
    for source in sorted(sources):
        digest.update(source.read_bytes())
    tools = [compiler, Path(sys.executable), find_nvcc(toolkit)]
    tools += [toolkit / name for name in toolkit_files()]
    tools += [cudnn / "lib/libcudnn.so.9"] if cudnn else []
    digest.update(repr([(tool.resolve(), tool.stat().st_size) for tool in tools]).encode())
    with open("/proc/cpuinfo") as cpu:
        digest.update(next((line for line in cpu if line.startswith("flags")), "").encode())
    return digest.hexdigest()[:16]


def compile_in(folder: Path, source: str, *arguments: str | Path) -> None:
    log = folder / "build.log"
    result = subprocess.run(["g++", *arguments], input=source, capture_output=True, text=True)
    with log.open("a") as file:
        file.write(result.stderr)
    if result.returncode != 0:
        raise BuildError(f"g++ failed; see {log}")


def script_command(folder: Path, script: str) -> list[str]:
    return [str(Path(sys.executable).resolve()), "-E", "-S", str(folder / "kernels" / script)]


def write_launcher(path: Path, command: list[str]) -> None:
    path.write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)


def build(folder: Path, toolkit: Path, cudnn: Path | None) -> None:
    import exports  # Needed only here, and a cached run should start quickly.

    for part in ("bin", "generated", "lib", "modules", "cubins/caffe_facade", "cubins/pycuda"):
        (folder / part).mkdir(parents=True)
    shutil.copytree(HERE / "kernels", folder / "kernels")
    write_launcher(
        folder / "bin/nvcc", [*script_command(folder, "nvcc.py"), str(find_nvcc(toolkit))]
    )
    write_launcher(folder / "build_module", script_command(folder, "build_module.py"))

    sources = sorted(HERE.glob("host/*.cpp")) + ([HERE / "cudnn/convolution.cpp"] if cudnn else [])
    results = r"CUresult|cublasStatus_t|cudnnStatus_t|nvrtcResult|ncclResult_t|const char\*"
    definition = re.compile(rf"^(?:{results}) (\w+)\(", re.MULTILINE)
    written = {name for source in sources for name in definition.findall(source.read_text())}
    major = cuda_major()
    nvrtc = toolkit / f"lib/libnvrtc.so.{major}"
    (folder / "generated/driver_tables.inc").write_text(exports.driver_tables(toolkit, written))
    (folder / "generated/paths.inc").write_text(
        exports.path_constants(
            kCardDescription=shutil.copy(HERE / "cudnn/h100.json", folder),
            kDeviceProgram=folder / "gpusim-device",
            kModuleBuilder=folder / "build_module",
            kModuleFolder=folder / "modules",
            kRealCudnn=(cudnn or Path()) / "lib/libcudnn.so.9",
            kRealNvrtc=nvrtc,
            kRealNvrtcBuiltins=max(toolkit.glob(f"lib/libnvrtc-builtins.so.{major}.*")),
        )
    )

    cxx = ["-std=c++20", "-O2", "-march=native", "-Wall", "-isystem", toolkit / "include"]
    device = [HERE / "device/main.cpp", "-pthread", "-ldl", "-o", folder / "gpusim-device"]
    compile_in(folder, "", *cxx, *device)

    def link(name: str, source: str, *arguments: str | Path) -> None:
        output = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / "lib" / name]
        compile_in(folder, source, *output, *arguments)

    # All that is written by hand is one library, and one translation unit for a quick build.
    unit = "".join(f'#include "{source}"\n' for source in sources)
    core = ["-I", folder / "generated", "-fno-semantic-interposition", "-Wl,-Bsymbolic,-z,defs"]
    core += ["-isystem", toolkit / "../nccl/include"]
    core += ["-isystem", cudnn / "include"] if cudnn else []
    link("libgpusim.so", unit, *cxx, *core, "-x", "c++", "-", "-pthread", "-ldl")

    # Each library with a real name holds the other exports, and finds those through its link.
    driver = exports.driver_symbols(toolkit) - written
    cublas = exports.exported_by(toolkit / f"lib/libcublas.so.{major}", "cublas") - written
    nccl = exports.exported_by(toolkit / "../nccl/lib/libnccl.so.2", "nccl") - written
    fronts = {
        "libcuda.so.1": exports.failing_stubs(driver, CUDA_ERROR_NOT_SUPPORTED),
        f"libcublas.so.{major}": exports.failing_stubs(cublas, CUBLAS_STATUS_NOT_SUPPORTED),
        f"libcublasLt.so.{major}": "",
        "libnccl.so.2": exports.failing_stubs(nccl, NCCL_INVALID_USAGE),
        f"libnvrtc.so.{major}": exports.forwarders(
            "nvrtc", exports.exported_by(nvrtc, "nvrtc") - written
        ),
    }
    if cudnn:
        others = exports.exported_by(cudnn / "lib/libcudnn.so.9", "cudnn") - written
        real = set(filter(REAL_CUDNN.fullmatch, others))
        stubs = exports.failing_stubs(others - real, CUDNN_STATUS_NOT_SUPPORTED)
        fronts["libcudnn.so.9"] = exports.forwarders("cudnn", real) + stubs
    for name, source in fronts.items():
        link(name, source, "-x", "c", "-", "-L", folder / "lib", "-Wl,--no-as-needed", "-lgpusim")
    (folder / "preload").write_text(" ".join(fronts))


def built_folder() -> Path:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise BuildError("it needs Linux on x86-64")
    compiler = shutil.which("g++")
    if not compiler:
        raise BuildError("g++ is not on PATH")
    toolkit, cudnn = find_toolkit(*toolkit_files()), find_cudnn()
    folder = user_cache() / "gpusim" / fingerprint(toolkit, cudnn, Path(compiler))
    ready = folder / "ready"
    if not ready.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready.exists():
                shutil.rmtree(folder, ignore_errors=True)  # What an interrupted build left.
                build(folder, toolkit, cudnn)
                ready.touch()
    return folder


if __name__ == "__main__":
    try:
        print(built_folder())
    except (BuildError, OSError) as error:
        sys.exit(f"gpusim: cannot be built: {error}")
