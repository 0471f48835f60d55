"""A shape over a storage: a blob's data, its diff, or a layer's private buffer."""

import weakref
from collections.abc import Sequence
from math import prod

from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import Access, Array, HostArray
from caffe_facade.blob.epochs import BINDINGS
from caffe_facade.blob.storage import Storage
from caffe_facade.errors import ShapeError

# Caffe's limits. CUDA kernels rely on the first, to index with 32 bits.
MOST_ELEMENTS = 2**31 - 1
MOST_AXES = 32


class Tensor:
    def __init__(self, shape: Shape = ()) -> None:
        self.shape: Shape = (0,)
        self.storage = Storage(0)
        self.version = 0  # Counts changes of shape and storage, which make recorded plans stale.
        self.pool: Pool | None = None
        self.reshape(shape)

    @property
    def count(self) -> int:
        return prod(self.shape)

    def reshape(self, shape: Shape) -> None:
        """Storage only grows. The values survive unless it has to."""
        if shape == self.shape:
            return
        _check(shape)
        self.shape = shape
        self.outdate()
        if self.count <= self.storage.count:
            return
        if self.pool:
            self.pool.grow(self.count)
        else:
            self.storage = Storage(self.count)

    def share(self, other: "Tensor") -> None:
        """Use the memory of a tensor with as many elements."""
        assert self.count == other.count
        if self.storage is not other.storage:
            self.storage = other.storage
            self.outdate()

    def outdate(self) -> None:
        """Have the plans that involve it recorded again."""
        self.version += 1
        BINDINGS.advance()

    def host(self) -> HostArray:
        return self.storage.lease(self.shape)

    def peek(self) -> HostArray:
        return self.storage.peek()[: self.count].reshape(self.shape)

    def read(self) -> Array:
        return Array(self, self.shape, Access.READ)

    def read_lasting(self) -> Array:
        """For values that seldom change, so that an op may keep them in a form of its own."""
        return Array(self, self.shape, Access.READ, lasting=self.storage)

    def overwrite(self) -> Array:
        """For an op that sets every element, so that the old ones need not be transferred."""
        return Array(self, self.shape, Access.WRITE)

    def modify(self) -> Array:
        return Array(self, self.shape, Access.READ | Access.WRITE)


class Pool:
    """Tensors that take turns with one storage. When any outgrows it, all move to a new one."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = weakref.WeakSet(tensors)
        for tensor in tensors:
            tensor.pool = self
        self.grow(max(tensor.count for tensor in tensors))

    def grow(self, count: int) -> None:
        storage = Storage(count)
        for tensor in self._tensors:
            tensor.storage = storage
            tensor.outdate()


def _check(shape: Shape) -> None:
    if len(shape) > MOST_AXES:
        raise ShapeError(f"shape {shape} has {len(shape)} axes, and a blob at most {MOST_AXES}.")
    if min(shape, default=0) < 0:
        raise ShapeError(f"shape {shape} has a negative size.")
    if prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise ShapeError(f"shape {shape} is too large: a blob holds {MOST_ELEMENTS} elements.")
