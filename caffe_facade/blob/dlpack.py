"""Memory described to and by other libraries: DLPack, and the CUDA array interface."""

import ctypes
from contextlib import nullcontext
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_facade.backends.cuda import driver
from caffe_facade.backends.cuda.device import open_device
from caffe_facade.errors import UsageError
from caffe_facade.ops.array import Access, Array
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import FLOAT_BYTES, HostArray

CPU, CUDA, _CUDA_MANAGED = 1, 2, 13  # DLPack's device types.
_FLOAT32 = 2, 32, 1  # Its code for floats, the bits, the lanes.
_VERSION = 1, 0  # Later minor versions keep the layout, and so can be read too.
_VERSIONED_HEADER_BYTES = 32  # The version, owner, deleter and flags that precede the tensor.
_FLAGS_OFFSET, _IS_READ_ONLY, _IS_COPIED = 24, 1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Memory:
    """float32 elements at `array.storage`, an address on `gpu`, or on the host if that is None."""

    array: Array
    gpu: int | None
    owner: object

    @property
    def address(self) -> int:
        return int(self.array.storage + self.array.offset * FLOAT_BYTES)

    @property
    def byte_strides(self) -> Shape:
        return tuple(stride * FLOAT_BYTES for stride in self.array.strides)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        strides = None if self.array.is_contiguous else self.byte_strides
        layout = {"shape": self.array.shape, "strides": strides, "typestr": np.dtype("f4").str}
        return {"version": 3, "data": (self.address, False), **layout}


def export(memory: Memory, max_version: tuple[int, int] | None) -> Any:
    """A DLPack capsule that keeps the memory alive."""
    # NumPy builds the capsule, and so supplies a deleter in C, which is safe to call at any time.
    # It never reads the elements, so it need not know that they may be on a GPU.
    capsule = _numpy_capsule(np.asarray(memory), max_version)
    if memory.gpu is not None:
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = CUDA, memory.gpu
    return capsule


def export_copy(values: HostArray, max_version: tuple[int, int] | None) -> Any:
    """A capsule of a host copy, which says, where it can, that the consumer alone has it."""
    capsule = _numpy_capsule(values, max_version)
    if (name := _capsule_name(capsule)) == b"dltensor_versioned":
        c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET).value |= _IS_COPIED
    return capsule


def _numpy_capsule(array: HostArray, max_version: tuple[int, int] | None) -> Any:
    versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    return array.__dlpack__(max_version=max_version) if versioned else array.__dlpack__()


def memory_on_gpu(source: Any) -> Memory | None:
    """The memory of another library's GPU array, ready for our stream. None for a host array."""
    if hasattr(source, "__dlpack_device__"):
        device_type, gpu = source.__dlpack_device__()
        return _from_dlpack(source, gpu) if device_type in (CUDA, _CUDA_MANAGED) else None
    if hasattr(source, "__cuda_array_interface__"):
        return _from_interface(source)
    return None


def writable_memory(source: Any) -> Memory:
    """The very memory of another library's array, on a GPU or on the host."""
    memory = memory_on_gpu(source) or _from_dlpack(source, None)
    if id(memory.owner) == id(source):
        is_refused = source.__cuda_array_interface__["data"][1]
    elif is_refused := (name := _capsule_name(memory.owner)) == b"dltensor_versioned":
        flags = c_uint64.from_address(_capsule_pointer(memory.owner, name) + _FLAGS_OFFSET)
        is_refused = flags.value & (_IS_READ_ONLY | _IS_COPIED)
    if is_refused:
        raise UsageError(f"That {type(source).__name__} cannot be changed in place.")
    return memory


def _from_dlpack(source: Any, gpu: int | None) -> Memory:
    # The capsule stays unconsumed, so that dropping it releases the producer's array.
    capsule = _capsule_of(source, gpu)
    tensor = _tensor_in(capsule)
    if (tensor.code, tensor.bits, tensor.lanes) != _FLOAT32:
        raise _wrong_type(getattr(source, "dtype", "another type"))
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(map(_signed_stride, tensor.strides[: tensor.ndim])) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    if address % FLOAT_BYTES:
        raise UsageError("An array on a GPU must be aligned to whole floats.")
    return Memory(Array(address, shape, Access.READ, steps=strides), gpu, capsule)


def _capsule_of(source: Any, gpu: int | None) -> Any:
    """Ask for a versioned capsule, the only kind that can hold a read-only array."""
    context = None if gpu is None else open_device(gpu).context
    stream = int(context.stream) if context else None
    # PyTorch exports only from the GPU that is current.
    with context.entered() if context else nullcontext():
        try:
            return source.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:  # A producer from before DLPack 1.0.
            return source.__dlpack__(stream=stream)


def _signed_stride(stride: int) -> int:
    """CuPy 14.2 divides a stride in bytes as if unsigned, and so exports -1 as 2^62 - 1.

    Multiplying back in 64 bits restores the sign, and leaves a correct stride as it is.
    """
    return c_int64(stride * FLOAT_BYTES).value // FLOAT_BYTES


def _from_interface(source: Any) -> Memory:
    interface = source.__cuda_array_interface__
    if np.dtype(interface["typestr"]) != np.float32:
        raise _wrong_type(np.dtype(interface["typestr"]))
    address, strides = int(interface["data"][0] or 0), interface.get("strides")
    if interface.get("mask") is not None or any(
        s % FLOAT_BYTES for s in (address, *(strides or ()))
    ):
        raise UsageError("An array on a GPU must be aligned to whole floats, and have no mask.")
    steps = None if strides is None else tuple(stride // FLOAT_BYTES for stride in strides)
    array = Array(address, tuple(interface["shape"]), Access.READ, steps=steps)
    if not array.size:
        return Memory(array, None, source)
    gpu = driver.gpu_holding(address)
    if interface.get("stream") is not None:
        open_device(gpu).synchronize()
    return Memory(array, gpu, source)


def _tensor_in(capsule: Any) -> _DLTensor:
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name)
    if name != b"dltensor_versioned":
        return _DLTensor.from_address(start)
    major = c_uint32.from_address(start).value
    if major != _VERSION[0]:  # Only the version and the deleter are sure to be where we expect.
        raise UsageError(f"That array uses DLPack {major}, and only {_VERSION[0]} can be read.")
    return _DLTensor.from_address(start + _VERSIONED_HEADER_BYTES)


def _wrong_type(dtype: object) -> UsageError:
    return UsageError(f"The array must be float32, not {dtype}. Convert it first, where it lies.")
