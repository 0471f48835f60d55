"""The Filter of channel pruning, which drops the channels that a saved mask marks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError, WeightsError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis, canonical_axis, require_range
from caffe_facade.layer_types.ramp import EXACT_INDICES, Ramp
from caffe_facade.layer_types.registry import register_variant
from caffe_facade.ops.formula import Value, equal, indicator, where, zero
from caffe_facade.ops.protocol import Ops
from caffe_facade.proto.caffe_pb2 import FillerParameter


def _is_kept_by(mask: Value, channel: Value, last: Value) -> Value:
    return where(equal(mask, 0.0), 0.0, indicator(channel <= last))


def _comes_before(kept_so_far: Value, output: Value) -> Value:
    return indicator(kept_so_far <= output)


def _row(channel: Value, item: Value, channels: Value) -> Value:
    return item * channels + channel


def _fault_unless_equal(kept: Value, outputs: Value) -> Value:
    """As an index into one element, it is out of range unless the two agree."""
    return where(equal(kept, outputs), 0.0, kept + 1.0)


@dataclass(frozen=True)
class _WrongMask:
    layer: str
    outputs: int

    def __call__(self, fault: float, limit: float) -> WeightsError:
        return WeightsError(
            f"layer {self.layer!r} (Filter): its blob keeps {int(fault) - 1} channels, but "
            f"num_output is {self.outputs}. Load the pruned weights, or set the blob to 0 for each "
            "channel to drop."
        )


@register_variant("Filter", lambda spec: spec.HasField("filter_param"))
class ChannelFilter(Layer):
    """Keeps the `num_output` slices along `axis` for which its one blob is not zero.

    The device finds them in each pass, so that an edit of the blob is seen, and nothing waits.
    """

    statistics = (0,)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shape = self.spec.filter_param, bottoms[0].shape
        require_range("num_output", [options.num_output], 1)
        self.axis = canonical_axis(options.axis, shape)
        self._channels, self._outputs = shape[self.axis], options.num_output
        if self._outputs > self._channels:
            raise ShapeError(
                f"num_output is {self._outputs}, but a bottom of shape {shape} has only "
                f"{self._channels} to keep on axis {self.axis}."
            )
        self.add_param((self._channels,), FillerParameter(value=1))
        # The blob has no gradient, and weight decay must not wear it away.
        (self.spec.param[0] if self.spec.param else self.spec.param.add()).lr_mult = 0
        self._wrong_mask = _WrongMask(self.spec.name, self._outputs)
        self._kept_so_far, self._kept = Tensor((self._channels,)), Tensor((self._outputs,))
        self._rows, self._fault, self._ramp = Tensor(), Tensor((1,)), Ramp()

    def kept(self) -> NDArray[np.intp]:
        """The indices that the blob keeps at present."""
        indices = np.flatnonzero(self.blobs[0].values.peek())
        if len(indices) != self._outputs:
            raise self._wrong_mask(len(indices) + 1, 1)
        return indices

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, axis = bottoms[0].shape, self.axis
        self._items, channels, self._pixels = around_axis(axis, shape)
        if channels != self._channels or self._items * channels > EXACT_INDICES:
            raise ShapeError(
                f"it needs {self._channels} channels on axis {axis}, and at most {EXACT_INDICES} "
                f"in the whole batch, but the bottom has shape {shape}."
            )
        tops[0].reshape(*shape[:axis], self._outputs, *shape[axis + 1 :])
        self._rows.reshape((self._items, self._outputs))
        self._ramp.reshape(self._items, channels)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        self._find_rows(ops)
        x = bottoms[0].values.read().reshape(self._items * self._channels, self._pixels)
        y = tops[0].values.overwrite().reshape(self._rows.count, self._pixels)
        ops.gather(x, self._rows.read(), out=y)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        if propagate_down[0]:
            dx = bottoms[0].grads.overwrite().reshape(self._items * self._channels, self._pixels)
            dy = tops[0].grads.read().reshape(self._rows.count, self._pixels)
            ops.map(zero, out=dx)
            ops.scatter_add(dy, self._rows.read(), out=dx)

    def _find_rows(self, ops: Ops) -> None:
        """Output k is the first channel by which more than k have been kept."""
        channels, outputs, along = self._channels, self._outputs, self._ramp.along
        mask, so_far = self.blobs[0].values.read().reshape(channels), self._kept_so_far
        sums = so_far.overwrite().reshape(channels, 1)
        ops.reduce(_is_kept_by, mask, along(channels), along(channels, 1), out=sums)
        kept = self._kept.overwrite().reshape(outputs, 1)
        ops.reduce(_comes_before, so_far.read(), along(outputs, 1), out=kept)
        ops.map(
            _row, self._kept.read(), along(self._items, 1), channels, out=self._rows.overwrite()
        )
        ops.map(_fault_unless_equal, so_far.read()[-1:], outputs, out=self._fault.overwrite())
        ops.check_indices(self._fault.read(), 1, self.faults.site_for(self._wrong_mask))
