"""Where nets run: the process-wide mode, a thread's override of it, and a net's own place."""

import functools
import operator
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from caffe_facade.backends.cpu import CPU
from caffe_facade.backends.cuda import cublas, driver
from caffe_facade.backends.cuda.device import CudaDevice, open_device, require_device
from caffe_facade.backends.cuda.options import is_on
from caffe_facade.errors import DeviceError, UsageError
from caffe_facade.ops.protocol import Device
from caffe_facade.util import glog


class Mode(NamedTuple):
    on_gpu: bool
    gpu: int  # Remembered in CPU mode too.

    def __str__(self) -> str:
        return f"cuda:{self.gpu}" if self.on_gpu else "cpu"

    @property
    def device(self) -> Device:
        return open_device(self.gpu) if self.on_gpu else CPU


PRECISIONS = ("float32", "tf32", "bf16")
_cached_mode = functools.cache(Mode)  # Every pass asks for it.
_gpu_mode = False
_gpu_index = 0
_override: ContextVar[Mode | None] = ContextVar("caffe_facade.mode", default=None)


def set_mode_cpu() -> None:
    """Run nets on the CPU from their next pass on. This is the default."""
    _set(Mode(False, _mode().gpu))


def set_mode_gpu() -> None:
    """Run nets on the GPU from their next pass on. Raises `DeviceError` if there is none."""
    if not held_to_cpu("set_mode_gpu"):
        require_device(_mode().gpu)
        _set(Mode(True, _mode().gpu))


def set_device(index: int) -> None:
    """Choose the GPU that GPU mode uses. The mode itself does not change."""
    if not held_to_cpu("set_device"):
        open_device(operator.index(index)).context.make_current()
        _set(Mode(_mode().on_gpu, operator.index(index)))


def check_mode_cpu() -> bool:
    """Whether nets run on the CPU."""
    return not _mode().on_gpu


def check_mode_gpu() -> bool:
    """Whether nets run on the GPU."""
    return _mode().on_gpu


def set_precision(precision: str) -> None:
    """Choose "float32" (the default), or let a GPU use its tensor cores, in "tf32" or "bf16".

    In "bf16", a GPU keeps activations in that type too, and a CPU with AVX512-BF16 multiplies in
    it. Parameters and their diffs stay float32.
    """
    if precision not in PRECISIONS:
        raise UsageError(f'The precision is "float32", "tf32" or "bf16", not {precision!r}.')
    CPU.wants_bf16 = precision == "bf16"
    cublas.set_precision(precision)


def wants_direct_sums() -> bool:
    """Whether the nets that are built now are to treat every layer as `engine: CAFFE` does."""
    return is_on("CAFFE_FACADE_DIRECT_SUMS", default=False)


def device_count() -> int:
    """The number of usable GPUs, which is 0 without a driver or the [cuda] extra."""
    try:
        return driver.device_count()
    except DeviceError:
        return 0


def gpu_available() -> bool:
    """Whether there is a usable GPU."""
    return device_count() > 0


def current_device() -> str:
    """Where the mode puts nets that have not been moved: "cpu" or "cuda:N"."""
    return str(_mode())


@contextmanager
def using_device(device: object) -> Iterator[None]:
    """Set the mode for a block, in this thread alone. See `Net.to` for the names of devices."""
    token = _override.set(parse_device(device))
    try:
        yield
    finally:
        _override.reset(token)


def parse_device(device: object) -> Mode:
    """The mode for a device that exists."""
    name = re.fullmatch(r"(cpu)|(?:cuda|gpu)(?::(\d+))?|(\d+)", str(device))
    if not name:
        raise UsageError(f'A device is "cpu", "cuda", "cuda:N" or a GPU\'s number, not {device!r}.')
    mode = Mode(not name[1], int(name[2] or name[3] or _mode().gpu))
    if mode.on_gpu:
        require_device(mode.gpu)
    return mode


class DeviceChoice:
    """The device of a net, or of a solver and its nets: the mode's, until they are moved."""

    def __init__(self) -> None:
        self.own: Mode | None = None

    @property
    def mode(self) -> Mode:
        return self.own or _mode()

    @property
    def device(self) -> Device:
        return (self.own or _mode()).device


def use_gpu(index: int | None) -> None:
    """Set the mode and the GPU together. None stands for the CPU."""
    if index is None:
        set_mode_cpu()
    else:
        set_device(index)
        set_mode_gpu()


def why_no_gpu() -> str | None:
    if _setting() == "cpu":
        return "CAFFE_FACADE_DEVICE is cpu."
    try:
        require_device(_mode().gpu)
    except DeviceError as error:
        return str(error).removesuffix(driver.WAY_OUT).strip()
    return None


def chosen_gpu() -> CudaDevice:
    return open_device(_mode().gpu)


def active_device() -> Device:
    return _mode().device


def _mode() -> Mode:
    return _override.get() or _cached_mode(_gpu_mode, _gpu_index)


def _set(mode: Mode) -> None:
    global _gpu_mode, _gpu_index
    if _override.get():
        _override.set(mode)
    else:
        _gpu_mode, _gpu_index = mode


def _setting() -> str:
    setting = os.environ.get("CAFFE_FACADE_DEVICE", "")
    if setting.lower() not in ("", "cpu"):
        raise UsageError(f"CAFFE_FACADE_DEVICE is {setting!r}, but can only be cpu, or unset.")
    return setting.lower()


def held_to_cpu(call: str) -> bool:
    """Whether the environment forbids a GPU. If so, the log says that `call` is ignored."""
    if held := _setting() == "cpu":
        glog.warning(f"Ignoring {call}, as CAFFE_FACADE_DEVICE is cpu.")
    return held
