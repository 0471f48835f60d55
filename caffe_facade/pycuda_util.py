"""The bridge to PyCUDA and scikit-cuda, and in-place cuBLAS arithmetic on what it lends."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from caffe_facade import runtime
from caffe_facade.backends.cuda import driver, pycuda_interop
from caffe_facade.backends.cuda.cublas import Cublas
from caffe_facade.backends.cuda.device import CudaDevice
from caffe_facade.blob import Blob
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.ops.geometry import MAX_ELEMENTS
from caffe_facade.ops.loops import ceil_div
from caffe_facade.ops.protocol import FLOAT_BYTES

__all__ = [
    "CaffeCudaContext",
    "average",
    "axpy",
    "block_and_grid",
    "caffe_cuda_context",
    "caffe_include_dirs",
    "copy",
    "scal",
]

caffe_include_dirs = [str(Path(__file__).with_name("include"))]
_BLOCK_THREADS = 512  # Caffe's.


def cublas_handle() -> int:
    """A cuBLAS handle for scikit-cuda. Its work is ordered with the nets', without any sync."""
    gpu = runtime.chosen_gpu()
    publish_host_writes()
    gpu.bind_thread()  # Or cuBLAS would use GPU 0 in a new thread, and the last one in an old.
    return gpu.user_blas.handle


def get_cuda_num_threads() -> int:
    """The block size for a one-dimensional kernel."""
    return _BLOCK_THREADS


def get_blocks(count: int) -> int:
    """How many such blocks cover `count` elements."""
    if operator.index(count) < 0:
        raise UsageError(f"A kernel cannot cover {count} elements.")
    return ceil_div(operator.index(count), _BLOCK_THREADS)


def block_and_grid(count: int) -> dict[str, tuple[int, int, int]]:
    """The `block` and `grid` keywords of a PyCUDA launch over `count` elements."""
    return {"block": (_BLOCK_THREADS, 1, 1), "grid": (max(1, get_blocks(count)), 1, 1)}


@contextmanager
def caffe_cuda_context() -> Iterator[None]:
    """Lets PyCUDA work in the runtime's context. It nests. Raises `ValueError` in CPU mode."""
    with pycuda_interop.shared_with_pycuda(_gpu("caffe_cuda_context").context):
        yield


class CaffeCudaContext:
    """As `caffe_cuda_context`, from construction until `close`, deletion or the thread's end."""

    def __init__(self) -> None:
        self._gpu = _gpu("CaffeCudaContext")
        self._held = pycuda_interop.HeldContext(self._gpu.context)

    def synchronize(self) -> None:
        """Wait for all work on the GPU."""
        publish_host_writes()
        self._gpu.synchronize()

    def close(self) -> None:
        """Leave the context."""
        self._held.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def axpy(alpha: float, x: Any, y: Any) -> None:
    """y += alpha * x. Here and below, an array is a gpuarray, or a blob standing for its data."""
    with _operands("axpy", [x], y) as (blas, count, (source,), target):
        blas.axpy(count, float(alpha), source, target)


def scal(alpha: float, x: Any) -> None:
    """x *= alpha."""
    with _operands("scal", [], x) as (blas, count, _, target):
        blas.scal(count, float(alpha), target)


def copy(x: Any, y: Any) -> None:
    """y[...] = x."""
    with _operands("copy", [x], y) as (blas, count, (source,), target):
        if source != target:
            blas.copy(count, source, target)


def average(arrays: Iterable[Any], out: Any = None) -> None:
    """Write the mean of `arrays` to `out`, which may be one of them. By default it is the first."""
    arrays = list(arrays)
    if not arrays:
        raise UsageError("average needs at least one array.")
    result = arrays[0] if out is None else out
    with _operands("average", arrays, result) as (blas, count, sources, target):
        others = [source for source in sources if source != target]
        own_terms = len(sources) - len(others)
        if own_terms == 0:
            blas.copy(count, others.pop(0), target)
        elif own_terms > 1:
            blas.scal(count, own_terms, target)
        for source in others:
            blas.axpy(count, 1.0, source, target)
        blas.scal(count, 1 / len(sources), target)


def _gpu(caller: str) -> CudaDevice:
    if not runtime.check_mode_gpu():
        raise UsageError(f"{caller} needs GPU mode. Call set_mode_gpu() first.")
    publish_host_writes()
    return runtime.chosen_gpu()


class _Span(NamedTuple):
    address: int
    size: int
    owner: object


@contextmanager
def _operands(
    caller: str, inputs: Sequence[Any], output: Any
) -> Iterator[tuple[Cublas, int, list[int], int]]:
    """Checks the arrays, and yields a handle, their size and their addresses."""
    gpu = _gpu(caller)
    with gpu.context.entered():
        *sources, target = spans = [_span(caller, gpu, array) for array in (*inputs, output)]
        if len({span.size for span in spans}) > 1:
            raise ShapeError(f"{caller} needs arrays of one size, not {[s.size for s in spans]}.")
        if any(0 < abs(s.address - target.address) < s.size * FLOAT_BYTES for s in sources):
            raise UsageError(f"{caller} cannot write to an array that partly overlaps an input.")
        yield gpu.bridge_blas, target.size, [span.address for span in sources], target.address


def _span(caller: str, gpu: CudaDevice, array: Any) -> _Span:
    if isinstance(array, Blob):
        if array.device not in ("cpu", f"cuda:{gpu.context.index}"):
            raise UsageError(
                f"{caller} works on GPU {gpu.context.index}, but a blob is on {array.device}."
            )
        loan = array.values.storage.lend(gpu)
        return _Span(loan.address, array.count, loan)
    if not (hasattr(array, "gpudata") and hasattr(array, "dtype")):
        raise UsageError(f"{caller} takes blobs and gpuarrays, not {type(array).__name__}.")
    if array.dtype != np.float32:
        raise UsageError(f"{caller} takes float32 arrays, not {array.dtype}.")
    if array.size > MAX_ELEMENTS:
        raise ShapeError(f"{caller} takes up to {MAX_ELEMENTS} elements, not {array.size}.")
    if not array.size:
        return _Span(0, 0, array)
    if not array.flags.c_contiguous:
        raise UsageError(
            f"{caller} takes C-contiguous arrays, not one of shape {array.shape} with strides "
            f"{array.strides}."
        )
    if (index := driver.gpu_holding(array.ptr)) != gpu.context.index:
        raise UsageError(f"{caller} works on GPU {gpu.context.index}, but an array is on {index}.")
    return _Span(int(array.ptr), int(array.size), array)
