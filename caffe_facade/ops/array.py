"""What layers hand to ops: a view of some storage, and what the op means to do with it."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from caffe_facade.ops.geometry import Shape


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


class DType(enum.Enum):
    """How each element is stored."""

    FLOAT32 = "float32", 4
    BFLOAT16 = "bf16", 2  # A float32's upper half.

    @property
    def size(self) -> int:
        """In bytes."""
        return self.value[1]


class Layout(enum.Enum):
    """The order of a blob's axes in memory."""

    CAFFE = enum.auto()  # That of its shape: images, channels, and then the spatial axes.
    CHANNELS_LAST = enum.auto()  # Images, the spatial axes, and then channels.


class Versioned(Protocol):
    def version(self) -> int | None:
        """Differs after any change to the elements. It is None while one could go unseen."""


@dataclass(frozen=True)
class Array:
    """A view of some elements. `map` and `reduce` take any view; other ops need a contiguous one.

    Convolutions, pooling and LRN also take a `ChannelsLast.array`.

    A view keeps the access of its whole, so views of an overwritten array must together cover it.
    """

    # A layer gives a `Tensor`, which the recorder replaces by its `Storage`. Back ends look at
    # neither, and ask a `Resolver` for the first element's address.
    storage: Any
    shape: Shape
    access: Access
    offset: int = 0
    steps: Shape | None = None  # In elements. None stands for C order.
    lasting: Versioned | None = None  # Set if it is worth keeping what is derived from it.
    dtype: DType = DType.FLOAT32
    layout: Layout = Layout.CAFFE

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        return self.steps if self.steps is not None else _c_strides(self.shape)

    @property
    def is_contiguous(self) -> bool:
        if self.steps is None:
            return True
        axes = zip(self.shape, self.strides, _c_strides(self.shape), strict=True)
        return not self.size or all(size == 1 or step == dense for size, step, dense in axes)

    @property
    def canonical_strides(self) -> Shape:
        """With 0 for each axis of size 1, so that equal views have equal strides."""
        return tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def is_broadcast(self) -> bool:
        return any(
            size > 1 and not step for size, step in zip(self.shape, self.strides, strict=True)
        )

    @property
    def extent(self) -> range:
        """From its lowest element in the storage to its highest."""
        if self.steps is None or not self.size:
            return range(self.offset, self.offset + self.size)
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.steps, strict=True)]
        low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
        return range(self.offset + low, self.offset + high + 1)

    def covers(self, other: Array) -> bool:
        """Whether it has no gaps, and has every element of another array."""
        if self.storage is not other.storage:
            return False
        is_whole = self.layout is Layout.CHANNELS_LAST and len(self.extent) == self.size
        if not (self.is_contiguous or is_whole):
            return False
        ours, theirs = self.extent, other.extent
        return ours.start <= theirs.start and theirs.stop <= ours.stop

    def broadcast_to(self, shape: Shape) -> Array:
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return self.strided(shape, (*(0,) * (len(shape) - len(self.shape)), *own))

    def viewed_as(self, shape: Shape) -> Array | None:
        """The same elements in the same order under another shape, if strides can express that."""
        if prod(shape) != self.size:
            return None
        if not self.size:
            return replace(self, shape=shape, steps=None)
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides: list[int] = []
        left, step = 1, 0  # An evenly spaced stretch of the old axes, which the new ones use up.
        for size in reversed(shape):
            while left % size:
                extent, stride = old.pop()
                if left > 1 and stride != left * step:
                    return None
                left, step = left * extent, step if left > 1 else stride
            strides.append(step if size > 1 else 0)
            left, step = left // size, step * size
        return self.strided(shape, tuple(reversed(strides)))

    def reshape(self, *shape: int) -> Array:
        assert prod(shape) == self.size and self.is_contiguous, (shape, self)
        return replace(self, shape=shape, steps=None)

    def strided(self, shape: Shape, strides: Shape, offset: int = 0) -> Array:
        """Any view at all, such as overlapping windows. Nothing checks that it stays in bounds."""
        view = shape, self.access, self.offset + offset, strides
        return Array(self.storage, *view, self.lasting, self.dtype, self.layout)

    def moved(self, storage: Any, offset: int) -> Array:
        """The same view of other memory. This and `strided` are too frequent for `replace`."""
        view = self.shape, self.access, offset, self.steps
        return Array(storage, *view, self.lasting, self.dtype, self.layout)

    def transpose(self, *axes: int) -> Array:
        return self.strided(
            tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes)
        )

    def __getitem__(self, key: int | slice | tuple[int | slice | None, ...] | None) -> Array:
        """NumPy's basic indexing, without the ellipsis."""
        axes = iter(zip(self.shape, self.strides, strict=True))
        view, offset = [], 0
        for index in key if isinstance(key, tuple) else (key,):
            size, stride = (1, 0) if index is None else next(axes)
            if isinstance(index, int):
                offset += range(size)[index] * stride
            else:
                chosen = range(size)[index or slice(None)]
                offset += chosen.start * stride if chosen else 0
                view.append((len(chosen), chosen.step * stride))
        view += axes
        return self.strided(tuple(n for n, _ in view), tuple(step for _, step in view), offset)


class ChannelsLast(NamedTuple):
    """How a storage holds a blob that is not float32 in Caffe's order."""

    images: int
    channels: int
    pixels: int
    dtype: DType

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.images, self.channels, self.pixels

    @property
    def is_caffes_order(self) -> bool:
        """With one channel or one pixel, the two orders are the same."""
        return self.dtype is DType.FLOAT32 and 1 in (self.channels, self.pixels)

    def array(self, storage: Any, access: Access) -> Array:
        """Its shape is still (images, channels, pixels). Only its strides differ from Caffe's."""
        steps = self.channels * self.pixels, 1, self.channels
        return Array(storage, self.sizes, access, 0, steps, None, self.dtype, Layout.CHANNELS_LAST)


def to_channels_last(values: NDArray[np.float32], layout: ChannelsLast) -> NDArray[np.float32]:
    """On the host, from and to the flat words of a storage. A narrow type leaves some unused."""
    return packed(values.reshape(layout.sizes).transpose(0, 2, 1).ravel(), layout.dtype)


def from_channels_last(words: NDArray[np.float32], layout: ChannelsLast) -> NDArray[np.float32]:
    images, channels, pixels = layout.sizes
    values = unpacked(words, layout.dtype)[: images * channels * pixels]
    return values.reshape(images, pixels, channels).transpose(0, 2, 1).ravel()


def packed(values: NDArray[np.float32], dtype: DType) -> NDArray[np.float32]:
    """Flat values as a device stores them, in whole words. Spare bits are cut, and not rounded."""
    if dtype is DType.FLOAT32:
        return values
    halves = np.zeros(values.size + values.size % 2, np.uint16)
    halves[: values.size] = values.view(np.uint32) >> 16
    return halves.view(np.float32)


def unpacked(words: NDArray[np.float32], dtype: DType) -> NDArray[np.float32]:
    if dtype is DType.FLOAT32:
        return words
    return (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


@functools.lru_cache(maxsize=4096)
def _c_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
