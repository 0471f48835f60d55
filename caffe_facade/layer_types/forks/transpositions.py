"""Layers that put the elements of a blob in another order."""

from collections.abc import Sequence

from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis, canonical_axis, require_range
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import identity
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import Array, Ops


class Transposition(Layer):
    """top = bottom.reshape(view).transpose(order), under the top's own shape."""

    view: Shape
    order: Shape

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        _transpose(ops, bottoms[0].values.read(), self.view, self.order, tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            view = tuple(self.view[axis] for axis in self.order)
            inverse = tuple(map(self.order.index, range(len(view))))
            _transpose(ops, tops[0].grads.read(), view, inverse, bottoms[0].grads.overwrite())


def _transpose(ops: Ops, x: Array, view: Shape, order: Shape, out: Array) -> None:
    moved = x.reshape(*view).transpose(*order)
    ops.map(identity, moved, out=out.reshape(*moved.shape))


@register
class Permute(Transposition):
    """The axes that `order` leaves out follow it, in their own order."""

    only_moves_values = True

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self.view, given = bottoms[0].shape, list(self.spec.permute_param.order)
        self.order = (*given, *(axis for axis in range(len(self.view)) if axis not in given))
        if len(self.order) != len(self.view):
            raise ShapeError(
                f"order is {given}, but must name axes of a bottom of shape {self.view}, each at "
                "most once."
            )
        tops[0].reshape(*(self.view[axis] for axis in self.order))


@register
class Transpose(Transposition):
    """Permute, under the name that CTPN gave it. Its `dim` must name every axis."""

    only_moves_values = True

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self.view, self.order = bottoms[0].shape, tuple(self.spec.transpose_param.dim)
        if sorted(self.order) != list(range(len(self.view))):
            raise ShapeError(
                f"dim is {list(self.order)}, but must name each axis of a bottom of shape "
                f"{self.view} once."
            )
        tops[0].reshape(*(self.view[axis] for axis in self.order))


@register
class ShuffleChannel(Transposition):
    """Deals the channels of each of `group` groups out to all of them."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self.group, self.order = self.spec.shuffle_channel_param.group, (0, 2, 1, 3)
        require_range("group", [self.group], 1)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, pixels = around_axis(1, bottoms[0].shape)
        if channels % self.group:
            raise ShapeError(f"group is {self.group}, and must divide the {channels} channels.")
        self.view = images, self.group, channels // self.group, pixels
        tops[0].reshape(*bottoms[0].shape)


@register
class Reorg(Transposition):
    """Trades pixels for channels, or back with `reverse`, in Darknet's order.

    Only the reverse is the usual depth-to-space. The other way reads the bottom's memory as if it
    had fewer channels and more pixels, and trained weights depend on that.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if not self.spec.reorg_param.HasField("stride"):
            raise DefinitionError("it needs a reorg_param with a stride.")
        require_range("stride", [self.spec.reorg_param.stride], 1)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        images, channels, height, width = shape = image_shape(bottoms[0])
        s, reverse = self.spec.reorg_param.stride, self.spec.reorg_param.reverse
        if channels % (s * s) or (not reverse and (height % s or width % s)):
            sides = "" if reverse else f", and {s} the height and the width"
            raise ShapeError(f"{s * s} must divide the channels{sides}, but the bottom is {shape}.")
        fewer = channels // (s * s)
        if reverse:
            self.view, self.order = (images, s, s, fewer, height, width), (0, 3, 4, 1, 5, 2)
            tops[0].reshape(images, fewer, height * s, width * s)
        else:
            self.view, self.order = (images, fewer, height, s, width, s), (0, 3, 5, 1, 2, 4)
            tops[0].reshape(images, channels * s * s, height // s, width // s)


class _Reversal(Layer):
    """Reads some axes from their far ends."""

    only_moves_values = True
    reversed_axes: list[int]

    def _reverse(self, ops: Ops, x: Array, out: Array) -> None:
        steps = (-1 if axis in self.reversed_axes else 1 for axis in range(len(x.shape)))
        ops.map(identity, x[tuple(slice(None, None, step) for step in steps)], out=out)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._reverse(ops, bottoms[0].values.read(), tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            self._reverse(ops, tops[0].grads.read(), bottoms[0].grads.overwrite())


@register
class Reverse(_Reversal):
    """Reverses one axis, such as time for the second half of a bidirectional Lstm."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self.reversed_axes = [canonical_axis(self.spec.reverse_param.axis, bottoms[0].shape)]
        tops[0].reshape(*bottoms[0].shape)


@register
class Flip(_Reversal):
    """Mirrors images from left to right, from top to bottom, or both."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.flip_param
        self.reversed_axes = [2] * options.flip_height + [3] * options.flip_width
        tops[0].reshape(*image_shape(bottoms[0]))
