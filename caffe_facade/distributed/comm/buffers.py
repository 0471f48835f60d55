"""Flat memory on a rank's device, in which tensors are combined and from which they are sent."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from caffe_facade.backends.cuda.cublas import PrivateCublas
from caffe_facade.backends.cuda.device import CudaDevice
from caffe_facade.backends.cuda.memory import PinnedArray
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.blob.dlpack import Memory
from caffe_facade.blob.tensor import Tensor
from caffe_facade.distributed.comm import mpi
from caffe_facade.distributed.comm.waiting import helper_threads
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import FLOAT_BYTES, Access, Array, Device, HostArray

# One call on 100 MB takes about twice as long as calls on pieces of this many floats.
CHUNK = 2**20


@dataclass(frozen=True)
class RawArray:
    """Contiguous floats that are not a tensor's. Only a buffer on their device can take them."""

    address: int
    shape: Shape
    owner: object = None

    @property
    def count(self) -> int:
        return prod(self.shape)

    def host(self) -> HostArray:
        """If they lie on the host."""
        return np.asarray(Memory(Array(self.address, self.shape, Access.READ), None, self.owner))

    peek = host


Part = Tensor | RawArray


def offsets(tensors: Sequence[Part]) -> list[int]:
    """Where each would start if they were laid end to end, and then where the last would end."""
    return list(accumulate((tensor.count for tensor in tensors), initial=0))


def chunks(values: HostArray) -> list[HostArray]:
    return [values[start : start + CHUNK] for start in range(0, values.size, CHUNK)]


class Buffer:
    """On the CPU. Tensors lie end to end in it, from `start` on.

    `host` is what MPI sends and receives: `fetch` before reading it, and `store` after writing it.
    """

    def __init__(self, device: Device, count: int) -> None:
        self.device, self.count, self.tensor = device, count, Tensor((count,))

    @functools.cached_property
    def host(self) -> HostArray:
        return self.tensor.host()

    def gather(self, tensors: Sequence[Part], start: int = 0) -> None:
        for tensor, part in self._parts(tensors, start):
            part[...] = tensor.peek()

    def scatter(self, tensors: Sequence[Part]) -> None:
        for tensor, part in self._parts(tensors, 0):
            tensor.host()[...] = part

    def add_to(self, tensors: Sequence[Part], alpha: float = 1.0) -> None:
        for tensor, part in self._parts(tensors, 0):
            tensor.host()[...] += part if alpha == 1 else alpha * part

    def scale(self, alpha: float, start: int = 0, stop: int | None = None) -> None:
        self.host[start:stop] *= alpha

    def start_fetch(self, start: int, stop: int) -> Callable[[], None]:
        """Returns a function that waits for it, in any thread."""
        return lambda: None

    def fetch(self) -> HostArray:
        self.start_fetch(0, self.count)()
        return self.host

    def receiving(self) -> HostArray:
        """`host`, once it may be written."""
        return self.host

    def store(self) -> None: ...

    @contextmanager
    def lent(self, reads: bool, writes: bool) -> Iterator[Sequence[Any]]:
        """Its chunks, for MPI to work on within the block.

        They may be in device memory, which a CUDA-aware MPI takes only in messages and in blocking
        collectives.
        """
        yield chunks(self.fetch() if reads else self.receiving())
        if writes:
            self.store()

    def _parts(self, tensors: Sequence[Part], start: int) -> Iterator[tuple[Part, HostArray]]:
        for tensor, offset in zip(tensors, offsets(tensors), strict=False):
            yield tensor, self.host[start + offset :][: tensor.count].reshape(tensor.shape)


class GpuBuffer(Buffer):
    """All arithmetic is cuBLAS's, in place. `host` is pinned memory."""

    def __init__(self, device: CudaDevice, count: int) -> None:
        super().__init__(device, count)
        self.context, self._blas = device.context, _blas_on(device)
        self.address = self.tensor.storage.acquire(device, Access.READ | Access.WRITE)

    @functools.cached_property
    def _pinned(self) -> PinnedArray:
        return PinnedArray(self.context, self.count)

    @functools.cached_property
    def host(self) -> HostArray:
        return self._pinned.array

    def gather(self, tensors: Sequence[Part], start: int = 0) -> None:
        with self._addresses(tensors, start, Access.READ) as parts:
            for count, theirs, ours in parts:
                self._blas.copy(count, theirs, ours)

    def scatter(self, tensors: Sequence[Part]) -> None:
        with self._addresses(tensors, 0, Access.READ | Access.WRITE) as parts:
            for count, theirs, ours in parts:
                self._blas.copy(count, ours, theirs)

    def add_to(self, tensors: Sequence[Part], alpha: float = 1.0) -> None:
        with self._addresses(tensors, 0, Access.READ | Access.WRITE) as parts:
            for count, theirs, ours in parts:
                self._blas.axpy(count, alpha, ours, theirs)

    def scale(self, alpha: float, start: int = 0, stop: int | None = None) -> None:
        count = len(range(self.count)[start:stop])
        with self.context.entered():
            self._blas.scal(count, alpha, self.address + start * FLOAT_BYTES)

    def start_fetch(self, start: int, stop: int) -> Callable[[], None]:
        return self._pinned.start_download(self.address, start, stop)

    def receiving(self) -> HostArray:
        return self._pinned.array

    def store(self) -> None:
        self._pinned.upload(self.address, 0, self.count)

    @contextmanager
    def lent(self, reads: bool, writes: bool) -> Iterator[Sequence[Any]]:
        if not mpi.is_cuda_aware():
            with super().lent(reads, writes) as pieces:
                yield pieces
            return
        self.device.synchronize()  # MPI knows nothing of our stream.
        helper_threads.use(self.context)
        size, step = self.count * FLOAT_BYTES, CHUNK * FLOAT_BYTES
        memory = mpi.api().buffer.fromaddress(self.address, size)
        with self.context.entered():
            yield [(memory[at : at + step], mpi.api().FLOAT) for at in range(0, size, step)]

    @contextmanager
    def _addresses(
        self, tensors: Sequence[Part], start: int, access: Access
    ) -> Iterator[list[tuple[int, int, int]]]:
        """Each tensor's size and address, and the address of its place here."""
        publish_host_writes()
        places = (self.address + (start + offset) * FLOAT_BYTES for offset in offsets(tensors))
        addresses = [
            t.storage.acquire(self.device, access) if isinstance(t, Tensor) else t.address
            for t in tensors
        ]
        parts = list(zip((t.count for t in tensors), addresses, places, strict=False))
        with self.context.entered():
            yield parts


def buffer_on(device: Device, count: int, old: Buffer | None = None) -> Buffer:
    """`old` itself, unless the work has moved to another device or changed its size."""
    if old and (old.device, old.count) == (device, count):
        return old
    return GpuBuffer(device, count) if isinstance(device, CudaDevice) else Buffer(device, count)


@functools.cache
def _blas_on(device: CudaDevice) -> PrivateCublas:
    return PrivateCublas(device.context)
