"""A blob's memory as other array libraries see it."""

import operator
from dataclasses import replace
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np

from caffe_facade.backends.cuda.device import open_device
from caffe_facade.blob import dlpack
from caffe_facade.blob.borrowers import Loan, publish_host_writes
from caffe_facade.blob.tensor import Tensor
from caffe_facade.blob.transfer import to_numpy
from caffe_facade.ops.array import Access, Array
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.runtime import Mode

_Index = SupportsIndex | slice | EllipsisType | None
_ORDERED_STREAMS = (None, 1, -1)  # The legacy stream, by either name, and "do not wait".


class ArrayView:
    """Writable float32 memory, which it keeps alive, for DLPack and the CUDA array interface.

    Indexing with integers, slices, None and ... gives another view of the same memory.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, memory: dlpack.Memory) -> None:
        self._memory = memory

    def __repr__(self) -> str:
        return f"ArrayView(shape={self.shape}, strides={self.strides}, device={self.device!r})"

    @property
    def device(self) -> str:
        """Where the memory is: "cpu" or "cuda:N"."""
        return "cpu" if self._memory.gpu is None else f"cuda:{self._memory.gpu}"

    @property
    def address(self) -> int:
        """The address of the first element."""
        return self._memory.address

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._memory.array.shape

    @property
    def strides(self) -> Shape:
        """The step along each axis, in bytes."""
        return self._memory.byte_strides

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements follow one another in C order."""
        return self._memory.array.is_contiguous

    def to_numpy(self) -> HostArray:
        """A copy on the host."""
        if isinstance(loan := self._memory.owner, Loan):
            loan.storage.check_writer()
        return to_numpy(self._memory)

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> "ArrayView":
        parts = list(key) if isinstance(key, tuple) else [key]
        spare = len(self.shape) - sum(part is not None and part is not ... for part in parts)
        if spare < 0 or sum(part is ... for part in parts) > 1:
            raise IndexError(f"{key!r} does not index a view of shape {self.shape}.")
        basic: list[int | slice | None] = []
        for part in parts:
            if isinstance(part, EllipsisType):
                basic += [slice(None)] * spare
            else:
                basic.append(
                    part if part is None or isinstance(part, slice) else operator.index(part)
                )
        return ArrayView(replace(self._memory, array=self._memory.array[tuple(basic)]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if self._memory.gpu is not None:
            raise TypeError(f"This view is on {self.device}. Its to_numpy() makes a host copy.")
        return (np.array if copy else np.asarray)(self._memory, dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._memory.gpu is None:
            raise AttributeError("A view on the CPU has no __cuda_array_interface__.")
        publish_host_writes()
        address = self.address if self._memory.array.size else 0
        stream = int(open_device(self._memory.gpu).context.stream)
        return {**self._memory.__array_interface__, "data": (address, False), "stream": stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._memory.gpu
        return (dlpack.CPU, 0) if gpu is None else (dlpack.CUDA, gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        elsewhere = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if elsewhere or copy:
            if copy is False or tuple(dl_device or self.__dlpack_device__()) != (dlpack.CPU, 0):
                raise BufferError(f"A view on {self.device} is shared there, or copied to the CPU.")
            return dlpack.export_copy(self.to_numpy(), max_version)
        publish_host_writes()
        if self._memory.gpu is not None and stream not in _ORDERED_STREAMS:
            open_device(self._memory.gpu).synchronize()
        return dlpack.export(self._memory, max_version)


def view_of(tensor: Tensor, mode: Mode) -> ArrayView:
    publish_host_writes()
    owner: object
    if mode.on_gpu:
        owner = loan = tensor.storage.lend(mode.device)
        address = loan.address
    else:
        owner = lease = tensor.host()
        address = lease.ctypes.data
    array = Array(address, tensor.shape, Access.READ | Access.WRITE)
    return ArrayView(dlpack.Memory(array, mode.gpu if mode.on_gpu else None, owner))
