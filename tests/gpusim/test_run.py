"""The `run` script, the settings and the counters."""

import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from tests import gpusim
from tests.gpusim.client import (
    Blas,
    CudaError,
    allocate,
    compile_cubin,
    cu,
    download,
    launch,
    load,
    upload,
)

pytestmark = pytest.mark.simulator

RUN = Path(__file__).with_name("run")
SET_SEVEN = 'extern "C" __global__ void set_seven(float* x) { *x = 7; }'


def run_afresh(*command, cwd=None, **settings):
    """Calls `run` as if from outside the simulator."""
    inherited = ("GPUSIM", "LD_PRELOAD", "LD_LIBRARY_PATH")
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    return subprocess.run(
        [RUN, *command], cwd=cwd, env=env | settings, capture_output=True, text=True
    )


def test_command_keeps_its_output_and_status(tmp_path):
    result = run_afresh("sh", "-c", "echo $GPUSIM; echo oops >&2; exit 3", cwd=tmp_path)
    assert (result.stdout, result.stderr, result.returncode) == ("1\n", "oops\n", 3)


def test_grandchild_in_another_folder_finds_the_device(tmp_path):
    script = "from cuda.bindings.driver import *; cuInit(0); print(cuDeviceGetName(64, 0))"
    result = run_afresh("sh", "-c", '"$0" -I -c "$1"; true', sys.executable, script, cwd=tmp_path)
    assert "Simulated GPU" in result.stdout, result.stderr


def test_check_is_silent_or_gives_one_line(tmp_path):
    result = run_afresh("--check")
    assert (result.stdout, result.stderr, result.returncode) == ("", "", 0)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    result = run_afresh("--check", GPUSIM_PYTHON=str(tmp_path / "bin/python"), PYTHONPATH="")
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert "no CUDA wheels" in line


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"GPUSIM_DEVICES": "3"}, "3 devices"),
        ({"GPUSIM_DEVICES": "0"}, "CUDA_ERROR_NO_DEVICE"),
        ({"GPUSIM_SCHEDULE": "eagre"}, "must be deferred or eager"),
    ],
)
def test_settings(run_python, settings, expected):
    result = run_python("cu.Init(0); print(cu.DeviceGetCount(), 'devices')", **settings)
    assert expected in result.stdout + result.stderr


def test_saved_cubin_runs_in_a_process_that_compiles_nothing(run_python, tmp_path):
    path = tmp_path / "saved.cubin"
    path.write_bytes(compile_cubin(SET_SEVEN, "-arch=sm_90"))
    result = run_python(f"""
        from tests.gpusim import counters
        with own_context():
            x = allocate(1)
            launch(cu.ModuleLoadData(open({str(path)!r}, "rb").read()), "set_seven", x)
            print(download(x, 1), counters().nvrtc_compiles)
    """)
    assert result.stdout == "[7.] 0\n", result.stderr


def test_nvrtc_initialises_cuda_unless_its_cache_is_off(run_python):
    result = run_python("""
        from tests.gpusim import counters
        for options in ([b"--no-cache"], []):
            program = nvrtc.CreateProgram(b"", b"k.cu", 0, [], [])
            nvrtc.CompileProgram(program, len(options), options)
            print(counters().inits)
    """)
    assert result.stdout == "0\n1\n", result.stderr


def test_counters_count_each_kind_of_work(context):
    before = gpusim.counters()
    cu.Init(0)
    x, y = upload([1, 2, 3]), allocate(5)  # An upload waits twice.
    launch(load(SET_SEVEN, "-DCOUNTED"), "set_seven", x)
    Blas()("Sscal_v2", 3, 2.0, x, 1)
    cu.MemsetD32Async(y, 0, 5, 0)
    cu.MemcpyDtoDAsync(y, x, 8, 0)
    download(y, 1)
    cu.MemFree(x)
    assert asdict(gpusim.counters() - before) == {
        "inits": 1,
        "launches": 1,
        "blas_calls": 1,
        "memsets": 1,
        "syncs": 3,
        "allocations": 2,
        "frees": 1,
        "live_bytes": 20,
        "bytes_to_device": 12,
        "bytes_to_host": 4,
        "bytes_on_device": 8,
        "nvrtc_compiles": 1,
        "cudnn_calls": 0,
        "captures": 0,
        "graph_launches": 0,
        "graph_nodes": 0,
        "live_graphs": 0,
    }


def test_unimplemented_call_prints_its_name_and_fails(context, capfd):
    with pytest.raises(CudaError, match="NOT_SUPPORTED"):
        cu.MemAllocManaged(4, 1)
    assert capfd.readouterr().err == "gpusim: cuMemAllocManaged is not implemented\n"


def test_runtime_api_gives_its_version_quietly_but_cannot_allocate(run_python):
    result = run_python("""
        from cuda.pathfinder import load_nvidia_dynamic_lib
        runtime = ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)
        print(runtime.cudaRuntimeGetVersion(ctypes.byref(ctypes.c_int())) == 0)
        print(runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4)) == 0)
    """)
    assert (result.stdout, result.stderr) == ("True\nFalse\n", "")
