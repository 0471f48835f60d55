"""Zeros around a blob's planes, for windows that reach beyond them."""

from caffe_facade.backends.formula import identity, zero
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import Array, Ops
from caffe_facade.blob.tensor import Tensor


class Margins:
    """Places planes in larger ones. Where the two are of one size, nothing is copied."""

    def __init__(self) -> None:
        self._larger = Tensor()

    def reshape(self, planes: int, size: Shape, corner: Shape, larger_size: Shape) -> None:
        self._planes, self._needed = (planes, *size), size != larger_size
        self._inside = slice(None), *(slice(a, a + n) for a, n in zip(corner, size, strict=True))
        self._larger.reshape((planes, *larger_size))

    def add(self, ops: Ops, x: Array) -> Array:
        larger = self.room_for(x)
        if self._needed:
            ops.map(zero, out=larger)
            ops.map(identity, x.reshape(*self._planes), out=larger[self._inside])
        return larger

    def room_for(self, array: Array) -> Array:
        """Where the larger planes of `array` go."""
        return self._larger.overwrite() if self._needed else array.reshape(*self._planes)

    def remove(self, ops: Ops, *, out: Array) -> None:
        """Complete `out` from what was written to `room_for(out)`."""
        if self._needed:
            ops.map(identity, self._larger.read()[self._inside], out=out.reshape(*self._planes))
