"""A thin client of the CUDA libraries, real or simulated, for tests that leave the product out.

The CUDA packages are imported on first use, so that those tests can be collected without them.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

NON_BLOCKING = 1
LEGACY = 0


class CudaError(Exception):
    """Its message is the name of the status."""


class Bindings:
    """A module of cuda.bindings whose calls raise, or else return only their results."""

    def __init__(self, module: str, prefix: str) -> None:
        self.module, self.prefix = module, prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call, self.prefix + name)

    def _call(self, name: str, *arguments: Any) -> Any:
        module = __import__(f"cuda.bindings.{self.module}", fromlist=[name])
        status, *results = getattr(module, name)(*arguments)
        if status != 0:
            raise CudaError(status.name)
        return results[0] if len(results) == 1 else tuple(results)


cu = Bindings("driver", "cu")
nvrtc = Bindings("nvrtc", "nvrtc")


@contextmanager
def own_context(device: int = 0) -> Iterator[Any]:
    """A context whose faults and leaks end with it, and leave the primary one alone."""
    from cuda.bindings.driver import CUDA_VERSION

    cu.Init(0)
    context = cu.CtxCreate(None, 0, device) if CUDA_VERSION >= 13000 else cu.CtxCreate(0, device)
    try:
        yield context
    finally:
        cu.CtxDestroy(context)


@functools.cache
def compile_cubin(source: str, *options: str) -> bytes:
    program = nvrtc.CreateProgram(source.encode(), b"test.cu", 0, [], [])
    try:
        encoded = [option.encode() for option in (*options, "--no-cache")]
        nvrtc.CompileProgram(program, len(encoded), encoded)
        cubin = bytes(nvrtc.GetCUBINSize(program))
        nvrtc.GetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.DestroyProgram(program)


def load(source: str, *options: str) -> Any:
    from cuda.bindings.driver import CUdevice_attribute as Attribute

    major, minor = (
        cu.DeviceGetAttribute(attribute, cu.CtxGetDevice())
        for attribute in (
            Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return cu.ModuleLoadData(compile_cubin(source, f"-arch=sm_{major}{minor}", *options))


def launch(
    module: Any,
    name: str,
    *arguments: Any,
    grid: tuple[int, ...] = (1,),
    block: tuple[int, ...] = (1,),
    shared: int = 0,
    stream: Any = LEGACY,
) -> None:
    """A Python int is passed as a pointer, and a NumPy value as it is."""
    values = [np.array(a, np.uint64) if isinstance(a, int) else np.array(a) for a in arguments]
    pointers = np.array([value.ctypes.data for value in values], np.uint64)
    shape = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
    function = cu.ModuleGetFunction(module, name.encode())
    cu.LaunchKernel(function, *shape, shared, stream, pointers.ctypes.data, 0)


def begin_capture(stream: Any, mode: str = "THREAD_LOCAL") -> None:
    from cuda.bindings.driver import CUstreamCaptureMode

    cu.StreamBeginCapture(stream, getattr(CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode}"))


def end_capture(stream: Any) -> Any:
    """Returns an executable graph."""
    graph = cu.StreamEndCapture(stream)
    executable = cu.GraphInstantiate(graph, 0)
    cu.GraphDestroy(graph)
    return executable


def allocate(count: int) -> int:
    return int(cu.MemAlloc(4 * count))


def upload(values: ArrayLike, dtype: Any = np.float32) -> int:
    """Returns once the values have landed."""
    array = np.ascontiguousarray(values, dtype)
    address = int(cu.MemAlloc(array.nbytes))
    cu.MemcpyHtoD(address, array.ctypes.data, array.nbytes)
    cu.StreamSynchronize(LEGACY)
    return address


def download(address: int, count: int, dtype: Any = np.float32) -> NDArray[Any]:
    array = np.empty(count, dtype)
    cu.MemcpyDtoH(array.ctypes.data, address, array.nbytes)
    return array


def pinned(values: ArrayLike) -> NDArray[np.float32]:
    """The array lasts only as long as the current context."""
    count = np.size(values)
    memory = (ctypes.c_float * count).from_address(int(cu.MemHostAlloc(4 * count, 0)))
    array = np.frombuffer(memory, np.float32)
    array[:] = values
    return array


class Blas:
    """A cuBLAS handle. A float is passed by reference, and a Python int in 64 bits."""

    def __init__(self) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self.library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self.handle = ctypes.c_void_p()
        self._check(self.library.cublasCreate_v2(ctypes.byref(self.handle)))

    def __call__(self, name: str, *arguments: Any) -> None:
        converted = [
            ctypes.byref(ctypes.c_float(a)) if isinstance(a, float) else ctypes.c_int64(int(a))
            for a in arguments
        ]
        self._check(getattr(self.library, f"cublas{name}")(self.handle, *converted))

    @staticmethod
    def _check(status: int) -> None:
        names = {1: "NOT_INITIALIZED", 7: "INVALID_VALUE", 13: "EXECUTION_FAILED"}
        if status != 0:
            raise CudaError(f"CUBLAS_STATUS_{names.get(status, status)}")
