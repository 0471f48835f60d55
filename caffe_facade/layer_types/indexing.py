"""Layers that choose rows by their indices, or find the indices of the greatest values."""

from collections.abc import Sequence
from math import prod

import numpy as np

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import (
    Blobs,
    HostLayer,
    Layer,
    around_axis,
    canonical_axis,
    require_range,
)
from caffe_facade.layer_types.ramp import EXACT_INDICES
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import identity, total, zero
from caffe_facade.ops.protocol import Array, Device, Ops

_BAD_WORD = "index {index} is out of range: input_dim is {count}, so indices run from 0 to {last}."
_BAD_ITEM = "index {index} is out of range: the first bottom has {count} items, from 0 to {last}."


@register
class Embed(Layer):
    """y = weights[x] + bias: an inner product with one-hot inputs, given by their indices."""

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.embed_param
        require_range("num_output", [options.num_output], 1)
        require_range("input_dim", [options.input_dim], 1)
        self._rows, self._width = options.input_dim, options.num_output
        self.add_param((self._rows, self._width), options.weight_filler)
        if options.bias_term:
            self.add_param((self._width,), options.bias_filler)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        tops[0].reshape(*bottoms[0].shape, self._width)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        weights = self.blobs[0].values.read().reshape(self._rows, self._width)
        y = tops[0].values.overwrite().reshape(bottoms[0].count, self._width)
        ops.gather(weights, self._checked_indices(ops, bottoms), out=y)
        if len(self.blobs) > 1:
            ops.map(total, y, self.blobs[1].values.read().reshape(self._width), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 0, "indices")
        dy = tops[0].grads.read().reshape(bottoms[0].count, self._width)
        if self.needs_param_grad[0]:
            weight_grad = self.blobs[0].grads.modify().reshape(self._rows, self._width)
            ops.scatter_add(dy, self._checked_indices(ops, bottoms), out=weight_grad)
        if len(self.blobs) > 1 and self.needs_param_grad[1]:
            bias_grad = self.blobs[1].grads.modify().reshape(self._width)
            ops.reduce(identity, dy, out=bias_grad, accumulate=True)

    def _checked_indices(self, ops: Ops, bottoms: Blobs) -> Array:
        indices, fault = bottoms[0].values.read(), self.faults.site(self.spec.name, _BAD_WORD)
        ops.check_indices(indices, self._rows, fault)
        return indices

    def can_force_backward(self, bottom: int) -> bool:
        return False


@register
class BatchReindex(Layer):
    """y[i] = x[indices[i]], along the first axis. Items may be repeated or left out."""

    bottom_counts = (2, 2)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        items, indices = (bottom.shape for bottom in bottoms)
        if not items or len(indices) != 1:
            raise ShapeError(
                f"it needs a batch of items and one axis of indices, but its bottoms have shapes "
                f"{items} and {indices}."
            )
        tops[0].reshape(*indices, *items[1:])

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, y = _rows(bottoms[0].values.read()), _rows(tops[0].values.overwrite())
        ops.gather(x, self._checked_indices(ops, bottoms), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 1, "indices")
        if propagate_down[0]:
            _return_grads(ops, tops[0], self._checked_indices(ops, bottoms), bottoms[0])

    def _checked_indices(self, ops: Ops, bottoms: Blobs) -> Array:
        indices, fault = bottoms[1].values.read(), self.faults.site(self.spec.name, _BAD_ITEM)
        ops.check_indices(indices, bottoms[0].shape[0], fault)
        return indices

    def can_force_backward(self, bottom: int) -> bool:
        return bottom == 0


@register
class Filter(HostLayer):
    """Passes on the items of each bottom for which the last one, the selector, is not zero.

    The host reads the selector, since the tops' shapes depend on it. Until it has, they are as
    large as the bottoms.
    """

    bottom_counts = (2, None)
    top_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        if len(tops) != len(bottoms) - 1:
            raise DefinitionError(
                f"it has {len(tops)} tops, but needs one for each of the {len(bottoms) - 1} "
                "bottoms before the selector."
            )
        self._chosen, self._batch = Tensor((0,)), 0

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self._batch = self._checked_batch(bottoms)
        chosen = np.flatnonzero(bottoms[-1].values.peek()).astype(np.float32)
        self._chosen.reshape(chosen.shape)
        if chosen.size:
            self._chosen.storage.write(device, chosen)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        if (batch := self._checked_batch(bottoms)) != self._batch:
            self._batch = batch
            self._chosen.reshape((batch,))
            self._chosen.host()[...] = np.arange(batch)
        for bottom, top in zip(bottoms, tops, strict=False):
            top.reshape(self._chosen.count, *bottom.shape[1:])

    def _checked_batch(self, bottoms: Blobs) -> int:
        shapes = [bottom.shape for bottom in bottoms]
        batch = bottoms[-1].count
        if any(shape[:1] != (batch,) for shape in shapes):
            raise ShapeError(
                "its last bottom must hold one value for each item of the others, along the first "
                f"axis, but their shapes are {shapes}."
            )
        if batch > EXACT_INDICES:
            raise ShapeError(f"its bottoms have {batch} items, and it takes {EXACT_INDICES}.")
        return batch

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        for bottom, top in zip(bottoms, tops, strict=False):
            x, y = _rows(bottom.values.read()), _rows(top.values.overwrite())
            ops.gather(x, self._chosen.read(), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, len(tops), "selector")
        for bottom, top, propagates in zip(bottoms, tops, propagate_down, strict=False):
            if propagates:
                _return_grads(ops, top, self._chosen.read(), bottom)

    def can_force_backward(self, bottom: int) -> bool:
        return bottom < len(self.spec.top)


@register
class ArgMax(Layer):
    """The indices of the `top_k` greatest values along `axis`, or else within each item.

    With `out_max_val`, the values replace the indices if there is an axis, and else follow them.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = self.spec.argmax_param
        require_range("top_k", [self._options.top_k], 1)
        self._values, self._argmax = Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape, k = self._options, bottoms[0].shape, self._options.top_k
        if options.HasField("axis"):
            axis = canonical_axis(options.axis, shape)
            self._sizes = around_axis(axis, shape)
            top_shape = *shape[:axis], k, *shape[axis + 1 :]
        else:
            _, items, length = around_axis(0, shape)
            self._sizes = items, length, 1
            top_shape = items, 1 + options.out_max_val, k, *(1,) * (len(shape) - 3)
        outer, length, inner = self._sizes
        if k > length:
            raise ShapeError(f"top_k is {k}, but a bottom of shape {shape} offers {length} values.")
        tops[0].reshape(*top_shape)
        self._values.reshape((outer, k, inner))
        self._argmax.reshape((outer, k, inner))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        values, argmax = self._values.overwrite(), self._argmax.overwrite()
        ops.top_k(bottoms[0].values.read().reshape(*self._sizes), out=values, argmax=argmax)
        parts = [argmax]
        if self._options.out_max_val:
            parts = [values] if self._options.HasField("axis") else [argmax, values]
        y = tops[0].values.overwrite().reshape(values.shape[0], len(parts), *values.shape[1:])
        ops.map(identity, *parts, out=[y[:, number] for number in range(len(parts))])

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 0, "scores")

    def can_force_backward(self, bottom: int) -> bool:
        return False


def _rows(array: Array) -> Array:
    return array.reshape(array.shape[0], prod(array.shape[1:]))


def _return_grads(ops: Ops, top: Blob, indices: Array, bottom: Blob) -> None:
    """The gradient of `gather`."""
    dx = _rows(bottom.grads.overwrite())
    ops.map(zero, out=dx)
    ops.scatter_add(_rows(top.grads.read()), indices, out=dx)
