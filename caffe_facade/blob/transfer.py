"""Copies strided arrays into tensors. What is on the tensor's GPU stays there."""

from dataclasses import replace
from typing import Any

import numpy as np

from caffe_facade.backends.cuda.device import CudaDevice, open_device
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.blob.dlpack import Memory, memory_on_gpu
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError, UsageError
from caffe_facade.ops.array import Access, Array
from caffe_facade.ops.formula import identity
from caffe_facade.ops.geometry import MAX_ELEMENTS, Shape
from caffe_facade.ops.protocol import FLOAT_BYTES, Device, HostArray


def copy_into(tensor: Tensor, device: Device, source: Any, exact_axes: int = 0) -> None:
    """`device` is where the tensor will be used. `source` is broadcast after the `exact_axes`."""
    memory = memory_on_gpu(source)
    if memory is None:
        values = _host_values(source)
        _require_fit(values.shape, tensor.shape, exact_axes)
        tensor.storage.write_host(tensor.shape, values)
        return
    _require_fit(memory.array.shape, tensor.shape, exact_axes)
    if memory.gpu is None or open_device(memory.gpu) is not device:
        tensor.storage.write_host(tensor.shape, to_numpy(memory))
        return
    gpu = open_device(memory.gpu)
    low, high = _extent(memory)
    start = tensor.storage.address(gpu)
    if low < start + tensor.count * FLOAT_BYTES and start <= high:
        # A view of this very tensor, which the copy would overwrite as it read.
        packed = _packed(memory, gpu)
        memory = Memory(
            replace(packed.read(), storage=packed.storage.address(gpu)), memory.gpu, packed
        )
    _gather(memory, gpu, tensor)


def host_copy(source: Any) -> HostArray:
    """Of any library's array, on any device."""
    memory = memory_on_gpu(source)
    return np.array(source, np.float32) if memory is None else to_numpy(memory)


def to_numpy(memory: Memory) -> HostArray:
    if not memory.array.size:
        return np.zeros(memory.array.shape, np.float32)
    if memory.gpu is None:
        return np.array(memory)
    return _packed(memory, open_device(memory.gpu)).peek()


def _packed(memory: Memory, gpu: CudaDevice) -> Tensor:
    packed = Tensor(memory.array.shape)
    _gather(memory, gpu, packed)
    return packed


def _gather(memory: Memory, gpu: CudaDevice, target: Tensor) -> None:
    low, high = _extent(memory)
    if high - low > MAX_ELEMENTS * FLOAT_BYTES:
        raise UsageError("That view spans over 2^31 elements of its array. Make it contiguous.")
    publish_host_writes()
    whole = target.count == target.storage.count
    address = target.storage.acquire(gpu, Access.WRITE if whole else Access.READ | Access.WRITE)
    ops = gpu.new_engine().record(lambda array: array.storage + array.offset * FLOAT_BYTES)
    ops.map(identity, memory.array, out=Array(address, target.shape, Access.WRITE))
    ops.finish()()
    gpu.synchronize()  # The source's owner may reuse it, on any stream, once we return.


def _extent(memory: Memory) -> tuple[int, int]:
    """The addresses of the lowest and the highest element."""
    spans = [
        (n - 1) * step for n, step in zip(memory.array.shape, memory.byte_strides, strict=True)
    ]
    low, high = sum(min(0, span) for span in spans), sum(max(0, span) for span in spans)
    return memory.address + low, memory.address + high


def _host_values(source: Any) -> HostArray:
    only_dlpack = hasattr(source, "__dlpack__") and not hasattr(source, "__array__")
    try:
        return np.asarray(np.from_dlpack(source) if only_dlpack else source, np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A {type(source).__name__} is not an array of numbers: {error}"
        ) from error


def _require_fit(shape: Shape, target: Shape, exact_axes: int) -> None:
    if shape == target:
        return
    pairs = zip(reversed(shape), reversed(target), strict=False)
    broadcasts = len(shape) <= len(target) and all(size in (1, needed) for size, needed in pairs)
    if not broadcasts or shape[:exact_axes] != target[:exact_axes]:
        raise ShapeError(
            f"its shape is {target}, but it was given {shape}. Reshape the blob first."
        )
