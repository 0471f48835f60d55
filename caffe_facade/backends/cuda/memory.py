"""Device memory, and the transfers to and from it."""

import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np

from caffe_facade.backends.cuda import driver, options
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.driver import call
from caffe_facade.backends.cuda.streams import Event, SideStream
from caffe_facade.errors import DeviceError
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import FLOAT_BYTES, HostArray

_STAGING_BUFFERS = 2
_WORTH_STAGING = 2**16  # Floats. Fewer are uploaded in the time that the further calls would take.


class CudaMemory:
    def __init__(self, context: Context, count: int) -> None:
        self._context, self.count = context, count
        self._staging: deque[PinnedArray] = deque()
        self._next_batch: _NextBatch | None = None
        with context.entered():
            self.address = _allocate(context, max(1, count) * FLOAT_BYTES)
        context.release_with(self, functools.partial(call, "cuMemFree", self.address))
        self.starts_as_zeros = not options.debugging()
        if self.starts_as_zeros:
            self.fill(0.0)

    def upload(self, values: HostArray) -> None:
        self._copy_and_wait("cuMemcpyHtoDAsync", self.address, values.ctypes.data, values.nbytes)

    def download(self, out: HostArray) -> None:
        self._copy_and_wait("cuMemcpyDtoHAsync", out.ctypes.data, self.address, out.nbytes)

    def stage(self, values: HostArray) -> None:
        if values.size >= _WORTH_STAGING:
            with suppress(DeviceError), sparing_workspaces():  # `feed` can do without.
                self._next_batch = self._next_batch or _NextBatch(self._context, self.count)
                self._next_batch.receive(values)

    def feed(self, values: HostArray) -> None:
        if self._next_batch and self._next_batch.hand_over(values, self.address):
            return
        if len(self._staging) < _STAGING_BUFFERS:
            self._staging.appendleft(PinnedArray(self._context, self.count))
        self._staging.rotate(-1)
        ctypes.memmove(self._staging[-1].array.ctypes.data, values.ctypes.data, values.nbytes)
        self._staging[-1].upload(self.address, 0, values.size)

    def fill(self, value: float) -> None:
        bits = int(np.float32(value).view(np.uint32))
        with self._context.entered():
            call("cuMemsetD32Async", self.address, bits, max(1, self.count), self._context.stream)

    def _copy_and_wait(self, copy: str, target: int, source: int, size: int) -> None:
        if size:
            with self._context.entered():
                call(copy, target, source, size, self._context.stream)
                call("cuStreamSynchronize", self._context.stream)


class _NextBatch:
    """Device memory for the next batch, which arrives on a side stream while this one is in use."""

    def __init__(self, context: Context, count: int) -> None:
        self._context = context
        self._values: HostArray | None = None
        self._memory, self._pinned = CudaMemory(context, count), PinnedArray(context, count)
        with context.entered():
            self._stream, self._vacated = SideStream(context), Event(context)
            self._vacated.record(context.stream)  # It is being zeroed there.

    def receive(self, values: HostArray) -> None:
        if values is not self._values:
            self._values = None
            ctypes.memmove(self._pinned.array.ctypes.data, values.ctypes.data, values.nbytes)
            with self._context.entered():
                self._vacated.hold_back(self._stream.handle)
            self._pinned.upload(self._memory.address, 0, values.size, self._stream)
            self._values = values

    def hand_over(self, values: HostArray, address: int) -> bool:
        """Copy them there after all queued work, if they are what was last received."""
        if values is not self._values:
            return False
        self._values, stream = None, self._context.stream
        with self._context.entered():
            self._stream.join()
            call("cuMemcpyDtoDAsync", address, self._memory.address, values.nbytes, stream)
            self._vacated.record(stream)
        return True


class ElasticWorkspace:
    """Memory that a net can do with less of, so it is given up when the GPU runs out.

    Whoever is using `memory` holds a reference to it, since any thread may drop it from here.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.memory: CudaMemory | None = None
        self._refused_bytes = sys.maxsize
        with _elastic_workspaces_lock:
            _elastic_workspaces.add(self)

    def limit_bytes(self) -> int:
        """The user's setting, or else what free memory allows. After a refusal, half of that."""
        limit = options.cudnn_workspace_bytes()
        if limit is None:
            limit = affordable_bytes(self._context, self.memory)
        return min(limit, self._refused_bytes // 2)

    def at_least(self, size: int) -> CudaMemory | None:
        """None if there is no room, and it is worth choosing again under the lower limit."""
        memory, count = self.memory, ceil_div(size, FLOAT_BYTES)
        if memory is None or memory.count < count:
            memory = self.memory = None  # Frees the old block before the new one is taken.
            try:
                with sparing_workspaces():
                    memory = self.memory = CudaMemory(self._context, count)
            except driver.OutOfMemory:
                if size >= self._refused_bytes:
                    raise
                self._refused_bytes = size
                return None
        self._refused_bytes = sys.maxsize
        return memory

    def give_up_on(self, context: Context) -> None:
        if context is self._context:
            self.memory = None


_elastic_workspaces: weakref.WeakSet[ElasticWorkspace] = weakref.WeakSet()
_elastic_workspaces_lock = threading.Lock()
_is_sparing_workspaces = ContextVar("caffe_facade.sparing_workspaces", default=False)


@contextmanager
def sparing_workspaces() -> Iterator[None]:
    """For allocations that can be done without. Two nets would evict each other's for ever."""
    token = _is_sparing_workspaces.set(True)
    try:
        yield
    finally:
        _is_sparing_workspaces.reset(token)


def affordable_bytes(context: Context, held: CudaMemory | None) -> int:
    """For a workspace that has `held` so far: half of what it could get.

    That is rounded down to a power of two, so that a small change of free memory alters no choice.
    """
    held_bytes = held.count * FLOAT_BYTES if held else 0
    with context.entered():
        free, _ = call("cuMemGetInfo")
    half = int(free + held_bytes) // 2
    return max(held_bytes, 2 ** half.bit_length() // 2)


class PinnedArray:
    """Host memory that a GPU copies to and from while the host does other work.

    `address` is always that of element 0 on the device, and elements keep their places.
    """

    def __init__(self, context: Context, count: int) -> None:
        self._context = context
        size = max(1, count) * FLOAT_BYTES
        with context.entered():
            self._uploaded = Event(context)
            self._address = _allocate_pinned(size)
        memory = (ctypes.c_byte * size).from_address(self._address)  # Every view refers to it.
        context.release_with(memory, functools.partial(call, "cuMemFreeHost", self._address))
        self._array = np.frombuffer(memoryview(memory), np.float32, count)
        self._array.fill(0)

    @property
    def array(self) -> HostArray:
        """The memory, once every upload so far has read it, so that it is safe to write.

        A view that is kept across an upload is safe again after the wait for a later download.
        """
        with self._context.entered():
            self._uploaded.wait()
        return self._array

    def start_download(self, address: int, start: int, stop: int) -> Callable[[], None]:
        """Copy elements after all queued work, uploads included, and beside any later work.

        Returns a wait, for any thread. Until then, write these elements on neither side.
        """
        offset, size = self._span(start, stop)
        with self._context.entered():
            stream, arrived = self._downloads, Event(self._context)
            stream.fork()
            if size:
                target, source = self._address + offset, address + offset
                call("cuMemcpyDtoHAsync", target, source, size, stream.handle)
            arrived.record(stream.handle)

        def wait() -> None:
            with self._context.entered():
                arrived.wait()

        return wait

    def upload(self, address: int, start: int, stop: int, side: SideStream | None = None) -> None:
        """Queue a copy on the context's stream or a side one. It reads them when its turn comes."""
        offset, size = self._span(start, stop)
        if size:
            with self._context.entered():
                stream = side.handle if side else self._context.stream
                call("cuMemcpyHtoDAsync", address + offset, self._address + offset, size, stream)
                self._uploaded.record(stream)

    @functools.cached_property
    def _downloads(self) -> SideStream:
        return SideStream(self._context)

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        if not 0 <= start <= stop <= self._array.size:
            raise DeviceError(f"Elements {start}:{stop} are not among these {self._array.size}.")
        return start * FLOAT_BYTES, (stop - start) * FLOAT_BYTES


def _allocate_pinned(size: int) -> int:
    status, address = driver.api().cuMemHostAlloc(size, 0)
    if status == driver.api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceError(
            f"The host is out of pinned memory: {size / 2**20:.1f} MiB more are needed, to feed "
            "the GPU. Try a smaller batch with iter_size."
        )
    if status:
        raise driver.failure("cuMemHostAlloc", status)
    return int(address)


def _allocate(context: Context, size: int) -> int:
    out_of_memory = driver.api().CUresult.CUDA_ERROR_OUT_OF_MEMORY
    status, address = driver.api().cuMemAlloc(size)
    if status == out_of_memory:
        gc.collect()  # Python does not feel device memory, so dropped nets may still hold some.
        status, address = driver.api().cuMemAlloc(size)
    if status == out_of_memory and not _is_sparing_workspaces.get():
        with _elastic_workspaces_lock:
            workspaces = list(_elastic_workspaces)
        for workspace in workspaces:
            workspace.give_up_on(context)
        status, address = driver.api().cuMemAlloc(size)
    if status == out_of_memory:
        free, total = (amount / 2**20 for amount in call("cuMemGetInfo"))
        raise driver.OutOfMemory(
            f"GPU {context.index} is out of memory: {size / 2**20:.1f} MiB more are needed, and "
            f"{free:.1f} of its {total:.0f} MiB are free. Try a smaller batch with iter_size."
        )
    if status:
        raise driver.failure("cuMemAlloc", status)
    return int(address)
