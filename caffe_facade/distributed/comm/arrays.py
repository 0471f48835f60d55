"""Turns whatever a script gives a communicator into parts for a `Buffer`, which work in place."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from caffe_facade.backends.cuda.device import open_device
from caffe_facade.blob import Blob
from caffe_facade.blob.dlpack import writable_memory
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm.buffers import Part, RawArray
from caffe_facade.errors import UsageError
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Device, HostArray


class Arrays:
    def __init__(self, given: Any, diff: bool, device: Device) -> None:
        """`device` is for the work if no blob or array says where to do it."""
        self.parts: list[Part] = []
        self._copies: list[tuple[HostArray, Tensor]] = []
        self._gpus: set[int] = set()
        blobs = []
        for number, item in enumerate(_flattened(given)):
            if isinstance(item, Blob):
                blobs.append(tensor := item.grads if diff else item.values)
                if tensor.refusal:
                    raise UsageError(tensor.refusal)
                self.parts.append(tensor)
            elif diff:
                raise UsageError(f"Only blobs have a diff, and array {number} is not one.")
            else:
                self.parts.append(self._part_for(number, item))
        if len(self._gpus) > 1:
            raise UsageError(f"The arrays of one call lie on one GPU, not on {sorted(self._gpus)}.")
        self.device = blobs[0].choice.device if blobs else device
        for gpu in self._gpus:
            self.device = open_device(gpu)

    @property
    def shapes(self) -> list[Shape]:
        return [part.shape for part in self.parts]

    def finish(self, has_written: bool = True) -> None:
        """Their owners may use the arrays at once, on any stream."""
        for array, tensor in self._copies if has_written else ():
            array[...] = tensor.peek()
        if self._gpus:
            self.device.synchronize()

    def _part_for(self, number: int, item: Any) -> Part:
        if not isinstance(item, np.ndarray):
            memory = writable_memory(item)
            if memory.gpu is None:
                item = (
                    np.asarray(memory) if memory.array.size else np.empty(memory.array.shape, "f")
                )
            elif memory.array.is_contiguous:
                self._gpus.add(memory.gpu)
                return RawArray(memory.address, memory.array.shape, memory)
            else:
                raise UsageError(f"Array {number} is on a GPU, and so must be contiguous.")
        if item.dtype != np.float32 or not item.flags.writeable:
            found = "read-only" if item.dtype == np.float32 else item.dtype
            raise UsageError(f"Array {number} is {found}, but must be writable float32.")
        self._copies.append((item, tensor := Tensor(item.shape)))
        tensor.storage.write_host(item.shape, item)
        return tensor


def _flattened(given: Any) -> Iterator[Any]:
    is_array = hasattr(given, "__dlpack__") or hasattr(given, "__cuda_array_interface__")
    if is_array or isinstance(given, Blob):
        yield given
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
        for item in given.values() if isinstance(given, Mapping) else given:
            yield from _flattened(item)
    else:
        raise UsageError(
            f"A communicator works in place, on blobs and arrays, and cannot on a "
            f"{type(given).__name__}. For other values there is allgather_obj."
        )
