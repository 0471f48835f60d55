"""Shows our context and memory to PyCUDA, which is imported only here and only on demand."""

import atexit
import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.errors import DeviceError
from caffe_facade.ops.geometry import Shape


class _Push:
    """One entry on PyCUDA's stack of the thread that made it. Only that thread can pop it."""

    def __init__(self, context: Context) -> None:
        self._wrapper = None
        self._thread = threading.get_ident()
        wrapper = _wrapper_of(context)
        wrapper.push()
        self._wrapper = wrapper

    def pop(self) -> None:
        if self._wrapper is not None and self._thread == threading.get_ident():
            wrapper, self._wrapper = self._wrapper, None
            wrapper.pop()

    __del__ = pop


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.wrappers: dict[int, Any] = {}
        self.held: set[_Push] = set()  # Python drops these in the thread itself, as it ends.


_per_thread = _PerThread()
# The main thread's may otherwise outlast Python, and meet PyCUDA's check of the stack.
atexit.register(lambda: _per_thread.held.clear())


class _Address(int):
    """PyCUDA's kernels refuse a plain int as a pointer, but take anything with `gpudata`."""

    owner: object  # Scripts keep `array.gpudata` and drop the array.

    @property
    def gpudata(self) -> int:
        return int(self)


def pycuda() -> Any:
    try:
        import pycuda.driver
        import pycuda.gpuarray
    except ImportError as error:
        raise DeviceError(
            f"Cannot import PyCUDA ({error}). Install the package with its [pycuda] extra, "
            "or [pycuda12] beside [cuda12]."
        ) from error
    return pycuda


def as_gpuarray(context: Context, address: int, shape: Shape, owner: object) -> Any:
    """An array over memory that `owner` keeps alive."""
    pointer = _Address(address if all(shape) else 0)  # As __cuda_array_interface__ demands.
    pointer.owner = owner
    with shared_with_pycuda(context):
        return pycuda().gpuarray.GPUArray(shape, np.float32, gpudata=pointer, base=owner)


def _wrapper_of(context: Context) -> Any:
    """PyCUDA's object for the context. It belongs to the calling thread."""
    driver.refuse_forked_child()
    wrappers, index = _per_thread.wrappers, context.index
    if index not in wrappers:
        wrappers[index] = pycuda().driver.Device(index).retain_primary_context()
        # Its destructor would call cuCtxDetach on a context that we and others still use,
        # so it must survive both its thread and the interpreter's shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(wrappers[index]))
    return wrappers[index]


@contextmanager
def shared_with_pycuda(context: Context) -> Iterator[None]:
    """PyCUDA keeps a context stack of its own, and aborts if a thread ends with one pushed."""
    push = _Push(context)
    try:
        yield
    finally:
        push.pop()


class HeldContext:
    """Keeps a context pushed until it is released or dropped, or its thread or process ends."""

    def __init__(self, context: Context) -> None:
        push = _Push(context)
        _per_thread.held.add(push)
        self.release = weakref.finalize(self, _let_go, weakref.ref(push))


def _let_go(reference: "weakref.ref[_Push]") -> None:
    if (push := reference()) is not None and push in _per_thread.held:
        _per_thread.held.remove(push)
        push.pop()
