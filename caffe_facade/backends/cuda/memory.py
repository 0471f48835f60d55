"""Device memory, and the transfers to and from it."""

import ctypes
import functools
import gc
from collections import deque

import numpy as np

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.driver import call
from caffe_facade.backends.protocol import FLOAT_BYTES, HostArray
from caffe_facade.errors import DeviceError

_STAGING_BUFFERS = 2


class CudaMemory:
    def __init__(self, context: Context, count: int) -> None:
        self._context, self.count = context, count
        self._staging: deque[_PinnedBuffer] = deque()
        with context.entered():
            self.address = _allocate(context, max(1, count) * FLOAT_BYTES)
        context.release_with(self, functools.partial(call, "cuMemFree", self.address))
        self.fill(0.0)

    def upload(self, values: HostArray) -> None:
        self._copy_and_wait("cuMemcpyHtoDAsync", self.address, values.ctypes.data, values.nbytes)

    def download(self, out: HostArray) -> None:
        self._copy_and_wait("cuMemcpyDtoHAsync", out.ctypes.data, self.address, out.nbytes)

    def feed(self, values: HostArray) -> None:
        with self._context.entered():
            if len(self._staging) < _STAGING_BUFFERS:
                self._staging.appendleft(_PinnedBuffer(self._context, self.count))
            self._staging.rotate(-1)
            self._staging[-1].send(values, self.address)

    def fill(self, value: float) -> None:
        bits = int(np.float32(value).view(np.uint32))
        with self._context.entered():
            call("cuMemsetD32Async", self.address, bits, max(1, self.count), self._context.stream)

    def _copy_and_wait(self, copy: str, target: int, source: int, size: int) -> None:
        if size:
            with self._context.entered():
                call(copy, target, source, size, self._context.stream)
                call("cuStreamSynchronize", self._context.stream)


class _PinnedBuffer:
    def __init__(self, context: Context, count: int) -> None:
        self._stream = context.stream
        self._address = int(call("cuMemHostAlloc", max(1, count) * FLOAT_BYTES, 0))
        context.release_with(self, functools.partial(call, "cuMemFreeHost", self._address))
        self._sent = call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        context.release_with(self, functools.partial(call, "cuEventDestroy", self._sent))

    def send(self, values: HostArray, target: int) -> None:
        call("cuEventSynchronize", self._sent)  # The device may not have read the last batch yet.
        ctypes.memmove(self._address, values.ctypes.data, values.nbytes)
        call("cuMemcpyHtoDAsync", target, self._address, values.nbytes, self._stream)
        call("cuEventRecord", self._sent, self._stream)


def _allocate(context: Context, size: int) -> int:
    out_of_memory = driver.api().CUresult.CUDA_ERROR_OUT_OF_MEMORY
    status, address = driver.api().cuMemAlloc(size)
    if status == out_of_memory:
        gc.collect()  # Python does not feel device memory, so dropped nets may still hold some.
        status, address = driver.api().cuMemAlloc(size)
    if status == out_of_memory:
        free, total = (amount / 2**20 for amount in call("cuMemGetInfo"))
        raise DeviceError(
            f"GPU {context.index} is out of memory: {size / 2**20:.1f} MiB more are needed, and "
            f"{free:.1f} of its {total:.0f} MiB are free. Try a smaller batch with iter_size."
        )
    if status:
        raise driver.failure("cuMemAlloc", status)
    return int(address)
