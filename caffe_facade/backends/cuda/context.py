"""A GPU's primary context, and the one stream on which the runtime works there."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.driver import call
from caffe_facade.errors import DeviceError
from caffe_facade.util.fork_safety import cached_property, undisturbed


class Context:
    def __init__(self, index: int) -> None:
        self.index = index
        self.device = call("cuDeviceGet", index)
        # Never released: PyCUDA, PyTorch and CuPy share it.
        self._handle = call("cuDevicePrimaryCtxRetain", self.device)
        with self.entered():
            # A blocking stream is ordered with the legacy one, which PyCUDA and scikit-cuda use.
            self.stream = call("cuStreamCreate", 0)
            # The capture of a blocking stream would bar all threads from the legacy one.
            non_blocking = driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING
            self.capture_stream = call("cuStreamCreate", non_blocking)
        # A wait for the context fails during a capture, and spoils it, from whichever thread.
        self._waits_and_captures = threading.RLock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make the context current in this thread, and then restore the caller's."""
        driver.refuse_forked_child()
        call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            driver.api().cuCtxPopCurrent()  # Unchecked, so that it cannot hide the body's error.

    def make_current(self) -> None:
        """Leave the context current in this thread, as cudaSetDevice would, for users' calls."""
        driver.refuse_forked_child()
        call("cuCtxSetCurrent", self._handle)

    def is_current(self) -> bool:
        return int(call("cuCtxGetCurrent")) == int(self._handle)

    def synchronize(self) -> None:
        with self.entered(), self._waits_and_captures:
            call("cuCtxSynchronize")

    @contextmanager
    def kept_quiet(self) -> Iterator[bool]:
        """Holds off what would spoil a capture. Gives False if a thread is waiting for the GPU."""
        with undisturbed():
            if not self._waits_and_captures.acquire(blocking=False):
                yield False
                return
            collects = gc.isenabled()
            gc.disable()  # Finalisers free and copy, and not only ours.
            try:
                yield True
            finally:
                self._waits_and_captures.release()
                if collects:
                    gc.enable()

    def attribute(self, name: str) -> int:
        key = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, self.device))

    @cached_property
    def has_tf32(self) -> bool:
        """And so bf16 too: both came with Ampere."""
        return self.attribute("COMPUTE_CAPABILITY_MAJOR") >= 8

    def release_with(self, owner: object, release: Callable[[], object], wait: bool = True) -> None:
        """Call `release` when `owner` is collected and queued work can no longer need it.

        Streams, events and graphs need no `wait`: the driver keeps them until their work is done.
        """
        weakref.finalize(owner, self._release, release, wait).atexit = False

    def _release(self, release: Callable[[], object], wait: bool) -> None:
        # After a device fault or a fork nothing can be freed, and there is no caller to tell.
        with suppress(DeviceError), self.entered():
            if not wait:
                release()
                return
            with self._waits_and_captures:
                call("cuCtxSynchronize")  # Lent memory is also used on streams that are not ours.
                release()
