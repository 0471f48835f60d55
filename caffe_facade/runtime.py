"""The process-wide mode, GPU and precision."""

import operator
from typing import TYPE_CHECKING

from caffe_facade.backends.cpu import CPU
from caffe_facade.backends.cuda import cublas, driver
from caffe_facade.backends.cuda.device import CudaDevice, open_device, require_device
from caffe_facade.errors import DeviceError, UsageError

if TYPE_CHECKING:
    from caffe_facade.backends.protocol import Device

_gpu_mode = False
_gpu_index = 0


def set_mode_cpu() -> None:
    """Run all nets on the CPU from their next pass on. This is the default."""
    global _gpu_mode
    _gpu_mode = False


def set_mode_gpu() -> None:
    """Run all nets on the GPU from their next pass on. Raises `DeviceError` if there is none."""
    global _gpu_mode
    require_device(_gpu_index)
    _gpu_mode = True


def set_device(index: int) -> None:
    """Choose the GPU that GPU mode uses. The mode itself does not change."""
    global _gpu_index
    open_device(operator.index(index)).context.make_current()
    _gpu_index = operator.index(index)


def check_mode_cpu() -> bool:
    """Whether nets run on the CPU."""
    return not _gpu_mode


def check_mode_gpu() -> bool:
    """Whether nets run on the GPU."""
    return _gpu_mode


def set_precision(precision: str) -> None:
    """Choose "float32" (the default), or "tf32" to let cuBLAS use tensor cores."""
    if precision not in ("float32", "tf32"):
        raise UsageError(f'The precision is "float32" or "tf32", not {precision!r}.')
    cublas.allow_tf32(precision == "tf32")


def use_gpu(index: int | None) -> None:
    """Set the mode and the GPU together. None stands for the CPU."""
    if index is None:
        set_mode_cpu()
    else:
        set_device(index)
        set_mode_gpu()


def why_no_gpu() -> str | None:
    try:
        require_device(_gpu_index)
    except DeviceError as error:
        return str(error).removesuffix(driver.WAY_OUT).strip()
    return None


def chosen_gpu() -> CudaDevice:
    return open_device(_gpu_index)


def active_device() -> "Device":
    return chosen_gpu() if _gpu_mode else CPU
