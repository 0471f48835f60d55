"""What layers hand to ops: a view of some storage, and what the op means to do with it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol

from caffe_facade.backends.geometry import Shape


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


class Versioned(Protocol):
    def version(self) -> int | None:
        """Differs after any change to the elements. It is None while one could go unseen."""


@dataclass(frozen=True)
class Array:
    """float32 elements. `map` and `reduce` take any view; other ops need a contiguous one.

    A view keeps the access of its whole, so views of an overwritten array must together cover it.
    """

    storage: Any  # Opaque to back ends, which ask a `Resolver` for the first element's address.
    shape: Shape
    access: Access
    offset: int = 0
    steps: Shape | None = None  # In elements. None stands for C order.
    lasting: Versioned | None = None  # Set if it is worth keeping what is derived from it.

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        return self.steps if self.steps is not None else _c_strides(self.shape)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _c_strides(self.shape), strict=True)
        return not self.size or all(size == 1 or step == dense for size, step, dense in axes)

    def reshape(self, *shape: int) -> Array:
        assert prod(shape) == self.size and self.is_contiguous, (shape, self)
        return replace(self, shape=shape, steps=None)

    def strided(self, shape: Shape, strides: Shape, offset: int = 0) -> Array:
        """Any view at all, such as overlapping windows. Nothing checks that it stays in bounds."""
        return replace(self, shape=shape, steps=strides, offset=self.offset + offset)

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


def _c_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
