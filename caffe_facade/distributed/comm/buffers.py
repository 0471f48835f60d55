"""Flat memory on a rank's device, in which tensors are combined and from which they are sent."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from caffe_facade.backends.cuda.cublas import PrivateCublas
from caffe_facade.backends.cuda.device import CudaDevice
from caffe_facade.backends.cuda.memory import PinnedArray
from caffe_facade.blob.borrowers import publish_host_writes
from caffe_facade.blob.tensor import Tensor
from caffe_facade.ops.protocol import FLOAT_BYTES, Access, Device, HostArray

# One call on 100 MB takes about twice as long as calls on pieces of this many floats.
CHUNK = 2**20


def offsets(tensors: Sequence[Tensor]) -> list[int]:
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

    def gather(self, tensors: Sequence[Tensor], start: int = 0) -> None:
        for tensor, part in self._parts(tensors, start):
            part[...] = tensor.peek()

    def scatter(self, tensors: Sequence[Tensor]) -> None:
        for tensor, part in self._parts(tensors, 0):
            tensor.host()[...] = part

    def add_to(self, tensors: Sequence[Tensor], alpha: float = 1.0) -> None:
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

    def _parts(self, tensors: Sequence[Tensor], start: int) -> Iterator[tuple[Tensor, HostArray]]:
        for tensor, offset in zip(tensors, offsets(tensors), strict=False):
            yield tensor, self.host[start + offset :][: tensor.count].reshape(tensor.shape)


class GpuBuffer(Buffer):
    """All arithmetic is cuBLAS's, in place. MPI is not assumed to read device memory."""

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

    def gather(self, tensors: Sequence[Tensor], start: int = 0) -> None:
        with self._addresses(tensors, start, Access.READ) as parts:
            for count, theirs, ours in parts:
                self._blas.copy(count, theirs, ours)

    def scatter(self, tensors: Sequence[Tensor]) -> None:
        with self._addresses(tensors, 0, Access.READ | Access.WRITE) as parts:
            for count, theirs, ours in parts:
                self._blas.copy(count, ours, theirs)

    def add_to(self, tensors: Sequence[Tensor], alpha: float = 1.0) -> None:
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
    def _addresses(
        self, tensors: Sequence[Tensor], start: int, access: Access
    ) -> Iterator[list[tuple[int, int, int]]]:
        """Each tensor's size and address, and the address of its place here."""
        publish_host_writes()
        places = (self.address + (start + offset) * FLOAT_BYTES for offset in offsets(tensors))
        parts = [(t.count, t.storage.acquire(self.device, access), next(places)) for t in tensors]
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
