"""cuBLAS, by ctypes."""

import ctypes
import functools
import weakref
from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.context import Context
from caffe_facade.backends.cuda.memory import CudaMemory
from caffe_facade.errors import DeviceError
from caffe_facade.ops.protocol import FLOAT_BYTES

_P, _I = c_void_p, c_int
_STACK, _TYPED = (_P, _I, c_longlong), (_P, _I, _I, c_longlong)
# A test compiles this table against NVIDIA's header. Names without _v2 would be the old API.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (_P,),
    "cublasDestroy_v2": (_P,),
    "cublasGetProperty": (_I, _P),
    "cublasSetStream_v2": (_P, _P),
    "cublasSetWorkspace_v2": (_P, _P, c_size_t),
    "cublasSetMathMode": (_P, _I),
    "cublasSaxpy_v2": (_P, _I, _P, _P, _I, _P, _I),
    "cublasScopy_v2": (_P, _I, _P, _I, _P, _I),
    "cublasSscal_v2": (_P, _I, _P, _P, _I),
    "cublasSgemmStridedBatched": (_P, _I, _I, _I, _I, _I, _P, *_STACK, *_STACK, _P, *_STACK, _I),
    "cublasGemmStridedBatchedEx": (_P, *[_I] * 5, _P, *_TYPED * 2, _P, *_TYPED, _I, _I, _I),
    "cublasSgemm_v2": (_P, _I, _I, _I, _I, _I, _P, _P, _I, _P, _I, _P, _P, _I),
}
_STATUS_NAMES = {
    1: "NOT_INITIALIZED",
    3: "ALLOC_FAILED",
    7: "INVALID_VALUE",
    8: "ARCH_MISMATCH",
    11: "MAPPING_ERROR",
    13: "EXECUTION_FAILED",
    14: "INTERNAL_ERROR",
    15: "NOT_SUPPORTED",
}
_DEFAULT_MATH, _TF32_TENSOR_OP_MATH = 0, 3
_R_32F, _COMPUTE_32F_FAST_16BF, _GEMM_DEFAULT = 0, 75, -1
_WORKSPACE_BYTES = 32 * 2**20  # NVIDIA's advice for Hopper, which wants the most.
_precision = "float32"
_handles: "weakref.WeakSet[Cublas]" = weakref.WeakSet()


@functools.cache
def _library() -> ctypes.CDLL:
    library = driver.load_library("cublas")
    for name, argument_types in SIGNATURES.items():
        getattr(library, name).argtypes = argument_types
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = _STATUS_NAMES.get(status, status)
        error = driver.OutOfMemory if reason == "ALLOC_FAILED" else DeviceError
        raise error(f"{name} failed with CUBLAS_STATUS_{reason}")


def version() -> tuple[int, int]:
    """Major and minor. Unlike cublasGetVersion's, this answer needs no GPU."""
    major, minor = c_int(), c_int()
    _call("cublasGetProperty", 0, byref(major))
    _call("cublasGetProperty", 1, byref(minor))
    return major.value, minor.value


def set_precision(name: str) -> None:
    """Of every handle, present and future. In "bf16", users' own calls get TF32."""
    global _precision
    _precision = name
    if driver.inherited_by_fork():
        return  # The handles are the parent's, and the child may well be running on the CPU.
    for handle in list(_handles):
        with handle.context.entered():
            _call("cublasSetMathMode", handle.handle, _math_mode())


def precision() -> str:
    return _precision


def allows_tf32() -> bool:
    return _precision != "float32"


def _math_mode() -> int:
    return _TF32_TENSOR_OP_MATH if allows_tf32() else _DEFAULT_MATH


class Matrix(NamedTuple):
    """A packed row-major matrix, or the first of several that follow one another."""

    address: int
    transposed: bool = False
    shared: bool = False  # One matrix serves the whole batch.


class Cublas:
    """A handle on the legacy stream. Its methods expect the context to be current."""

    def __init__(self, context: Context) -> None:
        self.context = context
        created = c_void_p()
        with context.entered():
            _call("cublasCreate_v2", byref(created))
            self.handle = created.value or 0
            context.release_with(self, functools.partial(_call, "cublasDestroy_v2", self.handle))
            _call("cublasSetMathMode", self.handle, _math_mode())
        _handles.add(self)

    def axpy(self, count: int, alpha: float, x: int, y: int) -> None:
        _call("cublasSaxpy_v2", self.handle, count, byref(c_float(alpha)), x, 1, y, 1)

    def scal(self, count: int, alpha: float, x: int) -> None:
        _call("cublasSscal_v2", self.handle, count, byref(c_float(alpha)), x, 1)

    def copy(self, count: int, x: int, y: int) -> None:
        _call("cublasScopy_v2", self.handle, count, x, 1, y, 1)


class PrivateCublas(Cublas):
    """A handle on the runtime's stream, until a product is asked for on another."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Without one of ours, cuBLAS would put allocations into graphs.
        self._workspace = CudaMemory(context, _WORKSPACE_BYTES // FLOAT_BYTES)
        self._stream: Any = None
        with context.entered():
            self._move_to(context.stream)

    def _move_to(self, stream: Any) -> None:
        if stream is not self._stream:
            self._stream = None  # Should this be interrupted.
            # Setting the stream resets the workspace, hence the order.
            _call("cublasSetStream_v2", self.handle, int(stream))
            _call("cublasSetWorkspace_v2", self.handle, self._workspace.address, _WORKSPACE_BYTES)
            self._stream = stream

    def gemm(
        self,
        sizes: tuple[int, int, int],
        a: Matrix,
        b: Matrix,
        out: int,
        add: bool,
        batch: int,
        in_bf16: bool,
        stream: Any,
    ) -> None:
        """out (m, n) = a (m, k) b (k, n), for each of `batch` sets of matrices.

        `in_bf16` lets cuBLAS round the factors as it loads them, so they need no narrow copies.
        """
        self._move_to(stream)
        m, n, k = sizes
        # cuBLAS is column-major, so it is asked for the transposed product: b' a'.
        head = self.handle, b.transposed, a.transposed, n, m, k, byref(c_float(1))
        left = b.address, max(1, k if b.transposed else n), 0 if b.shared else k * n
        right = a.address, max(1, m if a.transposed else k), 0 if a.shared else m * k
        keep, result = byref(c_float(add)), (out, max(1, n), m * n)
        if in_bf16:
            x, y, z = ((at, _R_32F, *steps) for at, *steps in (left, right, result))
            tail = batch, _COMPUTE_32F_FAST_16BF, _GEMM_DEFAULT
            _call("cublasGemmStridedBatchedEx", *head, *x, *y, keep, *z, *tail)
        elif batch == 1:
            _call("cublasSgemm_v2", *head, *left[:2], *right[:2], keep, *result[:2])
        else:
            _call("cublasSgemmStridedBatched", *head, *left, *right, keep, *result, batch)
