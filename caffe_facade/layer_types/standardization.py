"""Layers that subtract a mean and divide by a standard deviation."""

from collections.abc import Sequence
from math import prod

from caffe_facade.backends.formula import Value, difference, equal, identity, product, sqrt, where
from caffe_facade.backends.protocol import Array, Operand, Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.composition import average
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import FillerParameter


def _squared_deviation(x: Value, mean: Value) -> Value:
    deviation = x - mean
    return deviation * deviation


def _standardize(x: Value, mean: Value, gain: Value) -> Value:
    return (x - mean) * gain


def _standardize_twice(x: Value, mean: Value, gain: Value) -> tuple[Value, Value]:
    y = _standardize(x, mean, gain)
    return y, y


def _gradient_moments(y: Value, dy: Value, share: Value) -> tuple[Value, Value]:
    part = dy * share
    return part, part * y


def _standardize_grad(y: Value, dy: Value, dy_mean: Value, overlap: Value, gain: Value) -> Value:
    return (dy - dy_mean - overlap * y) * gain


class _Standardizing(Layer):
    """Sees its bottom as (outer, groups, inner). In each group, y = (x - mean) * gain."""

    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._means, self._variances, self._gains = Tensor(), Tensor(), Tensor()
        self._dy_means, self._overlaps = Tensor(), Tensor()
        self._copy = Tensor()

    def _group(self, outer: int, groups: int, inner: int) -> None:
        self._sizes, self._group_size = (outer, groups, inner), outer * inner
        for tensor in self._means, self._variances, self._gains, self._dy_means, self._overlaps:
            tensor.reshape((groups, 1))
        self._copy.reshape(self._sizes)

    def _grouped(self, array: Array) -> Array:
        return array.reshape(*self._sizes)

    def _measure(self, ops: Ops, x: Array) -> None:
        """In two passes, since E[x²] - E[x]² loses its digits when the mean is large."""
        count = self._group_size
        average(ops, identity, x, count=count, out=self._means)
        average(ops, _squared_deviation, x, self._means.read(), count=count, out=self._variances)

    def _apply(self, ops: Ops, x: Array, top: Tensor, copy: bool) -> None:
        """A copy of y outlasts the layers that go on to work in place on the top."""
        inputs, y = (x, self._means.read(), self._gains.read()), self._grouped(top.overwrite())
        if copy and self.runs_backward:
            ops.map(_standardize_twice, *inputs, out=(y, self._copy.overwrite()))
        else:
            ops.map(_standardize, *inputs, out=y)

    def _propagate(self, ops: Ops, y: Array, dy: Array, dx: Array) -> None:
        """The gradient when the statistics are those of x itself."""
        moments, share = (self._dy_means, self._overlaps), 1 / max(self._group_size, 1)
        ops.reduce(_gradient_moments, y, dy, share, out=[m.overwrite() for m in moments])
        ops.map(_standardize_grad, y, dy, *(m.read() for m in moments), self._gains.read(), out=dx)


def _gain(variance: Value, eps: Value) -> Value:
    return 1.0 / sqrt(variance + eps)


def _recall(mean_sum: Value, variance_sum: Value, weight: Value, eps: Value) -> tuple[Value, Value]:
    share = where(equal(weight, 0.0), 0.0, 1.0 / weight)
    return mean_sum * share, _gain(variance_sum * share, eps)


def _decay_and_add(old: Value, decay: Value, new: Value, factor: Value) -> Value:
    return old * decay + new * factor


@register
class BatchNorm(_Standardizing):
    """Standardizes each channel, by the batch's statistics or with `use_global_stats` by its own.

    Its blobs are decayed sums of the means and of the unbiased variances, and the sums' weight.
    """

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._options = options = self.spec.batch_norm_param
        stated = options.HasField("use_global_stats")
        self._uses_sums = options.use_global_stats if stated else not self.training
        self._channels = self._around_channels(bottoms)[1]
        for size in self._channels, self._channels, 1:
            self.add_param((size,), FillerParameter())
        self._hide_from_solver()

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
        return not self._uses_sums

    def _around_channels(self, bottoms: Blobs) -> tuple[int, int, int]:
        shape = bottoms[0].shape
        return (shape[0], 1, 1) if len(shape) == 1 else around_axis(1, shape)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._group(*self._around_channels(bottoms))
        if self._sizes[1] != self._channels:
            raise ShapeError(
                f"its statistics are for {self._channels} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        tops[0].reshape(*bottoms[0].shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, eps = self._grouped(bottoms[0].values.read()), self._options.eps
        if self._uses_sums:
            sums = (blob.values.read().reshape(blob.count, 1) for blob in self.blobs)
            ops.map(_recall, *sums, eps, out=(self._means.overwrite(), self._gains.overwrite()))
        elif self._group_size:  # An empty batch has no statistics to record.
            self._measure(ops, x)
            self._record_statistics(ops)
            ops.map(_gain, self._variances.read(), eps, out=self._gains.overwrite())
        self._apply(ops, x, tops[0].values, copy=not self._uses_sums)

    def _record_statistics(self, ops: Ops) -> None:
        decay, count = self._options.moving_average_fraction, self._group_size
        unbias = count / max(count - 1, 1)
        terms: list[tuple[Operand, float]] = [
            (self._means.read(), 1),
            (self._variances.read(), unbias),
            (1, 1),
        ]
        for blob, term in zip(self.blobs, terms, strict=True):
            sums = blob.values.modify().reshape(blob.count, 1)
            ops.map(_decay_and_add, sums, decay, *term, out=sums)

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        # Caffe writes this diff whether or not it is wanted, and so do we.
        dy, dx = self._grouped(tops[0].grads.read()), self._grouped(bottoms[0].grads.overwrite())
        if self._uses_sums:
            ops.map(product, dy, self._gains.read(), out=dx)
        else:
            self._propagate(ops, self._copy.read(), dy, dx)


def _gain_of_deviation(variance: Value, eps: Value) -> Value:
    return 1.0 / (sqrt(variance) + eps)


@register
class MVN(_Standardizing):
    """Standardizes each channel of each item, or with `across_channels` each item."""

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options, shape = self.spec.mvn_param, bottoms[0].shape
        if len(shape) > 4:
            raise ShapeError(f"its bottom has shape {shape}, but may have at most 4 axes.")
        axis = 1 if self._options.across_channels else 2
        self._group(1, prod(shape[:axis]), prod(shape[axis:]))
        if tops[0] is not bottoms[0]:
            tops[0].reshape(*shape, *(1,) * (4 - len(shape)))

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        x, eps = self._grouped(bottoms[0].values.read()), self._options.eps
        if self._options.normalize_variance:
            self._measure(ops, x)
            ops.map(_gain_of_deviation, self._variances.read(), eps, out=self._gains.overwrite())
            self._apply(ops, x, tops[0].values, copy=tops[0] is bottoms[0])
        else:
            self._centre(ops, x, self._grouped(tops[0].values.overwrite()))

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        # Caffe writes this diff whether or not it is wanted, and so do we.
        dy, dx = self._grouped(tops[0].grads.read()), self._grouped(bottoms[0].grads.overwrite())
        if self._options.normalize_variance:
            y = self._copy if tops[0] is bottoms[0] else tops[0].values
            self._propagate(ops, self._grouped(y.read()), dy, dx)
        else:
            self._centre(ops, dy, dx)

    def _centre(self, ops: Ops, source: Array, target: Array) -> None:
        average(ops, identity, source, count=self._group_size, out=self._means)
        ops.map(difference, source, self._means.read(), out=target)
