"""Batch normalisation."""

from collections.abc import Sequence

from caffe_facade.backends.formula import Value, equal, product, where
from caffe_facade.backends.protocol import Array, Operand, Ops
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.moments import Moments, gain_for, standardize
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import FillerParameter


def _recall(mean_sum: Value, variance_sum: Value, weight: Value, eps: Value) -> tuple[Value, Value]:
    share = where(equal(weight, 0.0), 0.0, 1.0 / weight)
    return mean_sum * share, gain_for(variance_sum * share, eps)


def _decay_and_add(old: Value, decay: Value, new: Value, factor: Value) -> Value:
    return old * decay + new * factor


@register
class BatchNorm(Layer):
    """Standardizes each channel, by the batch's statistics or with `use_global_stats` by its own.

    Its blobs are decayed sums of the means and of the unbiased variances, and the sums' weight.
    """

    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.batch_norm_param
        stated = options.HasField("use_global_stats")
        self.uses_sums = options.use_global_stats if stated else not self.training
        self._channels = self._around_channels(bottoms)[1]
        for size in self._channels, self._channels, 1:
            self.add_param((size,), FillerParameter())
        self._hide_from_solver()
        self.moments = Moments(bottoms[0].values)

    def _hide_from_solver(self) -> None:
        entries = self.spec.param
        if any(entry.lr_mult for entry in entries):
            raise DefinitionError(
                "its blobs are statistics, which cannot be learned. Remove its `param` entries, "
                "or give each lr_mult: 0."
            )
        while len(entries) < len(self.blobs):
            entries.add(lr_mult=0)

    def forward_writes(self, param: int) -> bool:
        return not self.uses_sums

    @property
    def keeps_input(self) -> bool:
        return self.runs_backward and not self.uses_sums

    def _around_channels(self, bottoms: Blobs) -> tuple[int, int, int]:
        shape = bottoms[0].shape
        return (shape[0], 1, 1) if len(shape) == 1 else around_axis(1, shape)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = self._around_channels(bottoms)
        if self._sizes[1] != self._channels:
            raise ShapeError(
                f"its statistics are for {self._channels} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        self.moments.reshape(self._sizes)
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        if self.moments.is_lent:  # The Scale layer that has them must not see this pass.
            self.moments.outdate()
            self.moments = Moments(bottoms[0].values)
            self.moments.reshape(self._sizes)
        self.standardize(ops, bottoms, tops)

    def standardize(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        moments, x = self.moments, bottoms[0].values.read().reshape(*self._sizes)
        y = tops[0].values.overwrite().reshape(*self._sizes)
        if self.uses_sums:
            self._recall(ops)
        elif x.size:  # An empty batch has no statistics to record.
            self._measure(ops, x)
        if self.keeps_input:
            moments.input.save(ops)
        ops.map(standardize, x, moments.means.read(), moments.gains.read(), out=y)

    def _recall(self, ops: Ops) -> None:
        """Set the means and gains from the blobs."""
        sums = (blob.values.read().reshape(blob.count, 1) for blob in self.blobs)
        out = self.moments.means.overwrite(), self.moments.gains.overwrite()
        ops.map(_recall, *sums, self._options.eps, out=out)

    def _measure(self, ops: Ops, x: Array) -> None:
        moments, count = self.moments, self.moments.group_size
        self._add_to_sums(ops, 2, 1, 1)
        moments.measure(ops, x)
        self._add_to_sums(ops, 0, moments.means.read(), 1)
        self._add_to_sums(ops, 1, moments.variances.read(), count / max(count - 1, 1))
        ops.map(
            gain_for, moments.variances.read(), self._options.eps, out=moments.gains.overwrite()
        )

    def _add_to_sums(self, ops: Ops, param: int, term: Operand, factor: float) -> None:
        blob, decay = self.blobs[param], self._options.moving_average_fraction
        sums = blob.values.modify().reshape(blob.count, 1)
        ops.map(_decay_and_add, sums, decay, term, factor, out=sums)

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        # Caffe writes this diff whether or not it is wanted, and so do we.
        dy, dx = tops[0].grads.read(), bottoms[0].grads.overwrite()
        if self.uses_sums:
            gains = self.moments.gains.read()
            ops.map(product, dy.reshape(*self._sizes), gains, out=dx.reshape(*self._sizes))
        else:
            self.moments.sum_gradients(ops, dy)
            self.moments.propagate(ops, dy, 1, out=dx)
