"""NCCL, by ctypes: sums and broadcasts between GPUs that overlap the runtime's own work."""

import ctypes
import functools
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.compiler import kernel_source
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.backends.cuda.program import Kernel
from caffe_facade.backends.cuda.streams import SideStream
from caffe_facade.errors import DeviceError
from caffe_facade.ops.protocol import FLOAT_BYTES

ID_BYTES = 128


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


_P, _I = c_void_p, c_int
# The result, then the arguments. A test compiles this table against NVIDIA's header.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetErrorString": (c_char_p, _I),
    "ncclGetLastError": (c_char_p, _P),
    "ncclGetUniqueId": (_I, _P),
    "ncclCommInitRank": (_I, _P, _I, _UniqueId, _I),
    "ncclCommGetAsyncError": (_I, _P, _P),
    "ncclCommAbort": (_I, _P),
    "ncclAllReduce": (_I, _P, _P, c_size_t, _I, _I, _P, _P),
    "ncclBroadcast": (_I, _P, _P, c_size_t, _I, _I, _P, _P),
}
_SUM, _FLOAT16, _FLOAT32 = 0, 6, 7
_INSTALL_HINT = "Install the package with its [nccl] extra, or [nccl12] beside [cuda12]."
_HALVES_AT_ONCE = 2**24  # Bounds the scratch buffer at 32 MiB.
_GRACE_SECONDS = 2.0  # For work in flight when a communicator is dropped.


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = driver.load_library("nccl", _INSTALL_HINT)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except AttributeError as error:
        raise DeviceError(f"The installed NCCL is too old ({error}). {_INSTALL_HINT}") from error
    return library


def _check(action: str, status: int) -> None:
    if status:
        texts = _library().ncclGetErrorString(status), _library().ncclGetLastError(None)
        reason = ". ".join(text.decode(errors="replace").strip() for text in texts if text)
        raise DeviceError(f"{action} failed: {reason}")


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), name)(*arguments))


def available() -> bool:
    """Whether the library loads. This needs no GPU, and does not start CUDA."""
    try:
        _library()
    except DeviceError:
        return False
    return True


def unique_id() -> bytes:
    """Names one new communicator. The process that asks must live until all ranks have joined."""
    created = _UniqueId()
    _call("ncclGetUniqueId", byref(created))
    return bytes(created)


class Nccl:
    """One rank of a communicator. Creating it waits for all the others, each on its own GPU.

    All ranks must start the same operations in the same order, which NCCL does not check. Each
    works in place on float32 device memory, after all that is queued on the context's stream.
    Leave that memory alone until `join`. The host waits for none of this.
    """

    def __init__(self, context: Context, unique_id: bytes, rank: int, size: int) -> None:
        if len(unique_id) != ID_BYTES:
            raise DeviceError(f"An NCCL id has {ID_BYTES} bytes, but this has {len(unique_id)}.")
        # Otherwise ranks connect at an algorithm's first use, where the host waits for its peers.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        self._context, self._handle = context, c_void_p()
        with context.entered():
            self._stream = SideStream(context)
            # Loading a kernel may wait for the whole GPU, and later on that means for the peers.
            self._to_half = Kernel(context, kernel_source("half"), "to_half")
            self._from_half = Kernel(context, kernel_source("half"), "from_half")
            name = _UniqueId.from_buffer_copy(unique_id)
            _call("ncclCommInitRank", byref(self._handle), size, name, rank)
        self._release = weakref.finalize(self, _release, context, self._handle, self._stream)

    def start_sum(self, address: int, count: int, half: bool = False) -> None:
        """With `half`, values travel and are added as fp16, which overflows beyond 65504."""
        with self._entered():
            scratch = self._scratch.address if half else 0
            self._stream.fork()
            if not half:
                self._queue("ncclAllReduce", address, count, _FLOAT32, _SUM)
                return
            for first in range(0, count, _HALVES_AT_ONCE):
                part, length = address + first * FLOAT_BYTES, min(_HALVES_AT_ONCE, count - first)
                self._to_half.launch(self._stream.handle, length, part, scratch, length)
                self._queue("ncclAllReduce", scratch, length, _FLOAT16, _SUM)
                self._from_half.launch(self._stream.handle, length, scratch, part, length)

    def start_broadcast(self, address: int, count: int, root: int) -> None:
        with self._entered():
            self._stream.fork()
            self._queue("ncclBroadcast", address, count, _FLOAT32, root)

    def join(self) -> None:
        """Make the context's stream wait for all that was started."""
        with self._entered():
            self._stream.join()

    def is_idle(self) -> bool:
        """Whether all that was started has finished. If it has failed, abort and raise."""
        with self._entered():
            try:
                return _is_idle(self._handle, self._stream)
            except DeviceError:
                self.abort()
                raise

    def abort(self) -> None:
        """Give up what was started, whose memory is then undefined, and free the communicator.

        Until then, whatever waits for the whole GPU waits for a stalled peer. Freeing a blob does.
        """
        if self._release.detach():
            _abort(self._context, self._handle)

    @functools.cached_property
    def _scratch(self) -> CudaMemory:
        return CudaMemory(self._context, _HALVES_AT_ONCE // 2)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        if not self._release.alive:
            raise DeviceError("This NCCL communicator has been aborted.")
        with self._context.entered():
            yield

    def _queue(self, collective: str, address: int, count: int, *options: int) -> None:
        if count < 0:
            raise DeviceError(f"{collective} cannot take {count} values.")
        _call(collective, address, address, count, *options, self._handle, int(self._stream.handle))


def _is_idle(handle: c_void_p, stream: SideStream) -> bool:
    try:
        return stream.is_idle()
    finally:  # NCCL's account of a failure says more than the driver's.
        status = c_int()
        _call("ncclCommGetAsyncError", handle, byref(status))
        _check("An NCCL operation", status.value)


def _release(context: Context, handle: c_void_p, stream: SideStream) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(DeviceError), context.entered():
        while not _is_idle(handle, stream) and time.monotonic() < deadline:
            time.sleep(0.001)
    _abort(context, handle)  # ncclCommDestroy could wait for ever on a peer that has died.


def _abort(context: Context, handle: c_void_p) -> None:
    # After a device fault or a fork nothing can be freed.
    with suppress(DeviceError), context.entered():
        _call("ncclCommAbort", handle)
