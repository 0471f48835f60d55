"""Calls into the CUDA driver, with its failures turned into exceptions."""

import ctypes
import functools
import os
from typing import Any

from caffe_facade.errors import DeviceError

INSTALL_HINT = "Install the package with its [cuda] extra, or [cuda12] for a driver before 580."
CUDA12_HINT = "Install the package with its [cuda12] extra, in an environment without [cuda]."
WAY_OUT = "To run on the CPU, call set_mode_cpu(), or give the command `-gpu none`."
_FORKED = (
    "CUDA cannot be used in a process forked from one that had started it. "
    'Start workers with multiprocessing.get_context("spawn").'
)
_started_in: int | None = None


class OutOfMemory(DeviceError):
    """Unlike other failures of a GPU, this one may not recur."""


@functools.cache
def api() -> Any:
    """The initialised `cuda.bindings.driver`."""
    global _started_in
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise no_gpu(f"NVIDIA's Python packages are missing ({error}). {INSTALL_HINT}") from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise no_gpu("no NVIDIA driver is installed.") from error
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        # Another library may have started it before a fork. Importing scikit-cuda is enough.
        raise no_gpu(f"the NVIDIA driver answered {status.name}. {_FORKED}")
    if status:
        raise no_gpu(f"the NVIDIA driver answered {status.name}.")
    _, version = driver.cuDriverGetVersion()
    check_driver_version(version, driver.CUDA_VERSION)
    _started_in = os.getpid()
    return driver


def load_library(name: str, hint: str = INSTALL_HINT) -> ctypes.CDLL:
    """One of NVIDIA's libraries, from its wheel or wherever else it is installed."""
    try:
        from cuda import pathfinder

        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"Cannot load NVIDIA's {name} library. {hint}") from error


def check_driver_version(driver: int, packages: int) -> None:
    """Any driver of the packages' major version will do. Versions are as in 12090 for 12.9."""
    if driver // 1000 < packages // 1000:
        remedy = CUDA12_HINT if driver >= 12000 else "The oldest that can work is driver 525."
        raise no_gpu(
            f"the driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, but NVIDIA's "
            f"installed packages are for CUDA {packages // 1000}. {remedy}"
        )


def no_gpu(reason: str) -> DeviceError:
    return DeviceError(f"No GPU can be used: {reason} {WAY_OUT}")


def inherited_by_fork() -> bool:
    return _started_in not in (None, os.getpid())


def refuse_forked_child() -> None:
    if inherited_by_fork():
        raise DeviceError(_FORKED)


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function and return its result, or a list if it has several."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


def failure(action: str, status: Any) -> DeviceError:
    _, text = api().cuGetErrorString(status)
    error = OutOfMemory if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    return error(f"{action} failed with {status.name}: {(text or b'').decode()}")


def device_count() -> int:
    refuse_forked_child()
    return int(call("cuDeviceGetCount"))


def gpu_holding(address: int) -> int:
    ordinal = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call("cuPointerGetAttribute", ordinal, address))
