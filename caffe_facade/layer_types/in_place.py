"""Lets a layer run in place although its ops must not write where they read."""

from caffe_facade.backends.formula import identity
from caffe_facade.backends.geometry import Shape
from caffe_facade.backends.protocol import Array, Ops
from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError


class Detour:
    """What a layer reads of one bottom and its top: private copies, if the two are one blob."""

    def __init__(self, bottom: Blob, top: Blob) -> None:
        self._bottom, self._top = bottom, top
        self._in_place = bottom is top
        self._x, self._dy = (Tensor(), Tensor()) if self._in_place else (bottom.values, top.grads)

    def shape_top(self, shape: Shape) -> None:
        if not self._in_place:
            self._top.reshape(*shape)
        elif shape == self._bottom.shape:
            self._x.reshape(shape)
            self._dy.reshape(shape)
        else:
            raise ShapeError(
                f"it cannot work in place, as it turns shape {self._bottom.shape} into {shape}. "
                "Rename its top."
            )

    def input(self, ops: Ops) -> Array:
        if self._in_place:
            ops.map(identity, self._bottom.values.read(), out=self._x.overwrite())
        return self._x.read()

    def last_input(self) -> Array:
        """What `input` gave, for the backward pass."""
        return self._x.read()

    def top_grads(self, ops: Ops) -> Array:
        if self._in_place:
            ops.map(identity, self._top.grads.read(), out=self._dy.overwrite())
        return self._dy.read()
