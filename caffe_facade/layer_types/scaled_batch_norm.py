"""NVCaffe's BatchNorm, which learns a scale and a shift of its own."""

from collections.abc import Sequence

from caffe_facade import glog
from caffe_facade.backends.formula import Value, identity, total, where
from caffe_facade.backends.protocol import Array, Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.moments import Moments, gain_for, standardize
from caffe_facade.layer_types.registry import register_variant
from caffe_facade.proto.caffe_pb2 import FillerParameter, LayerParameter

_MEAN, _VARIANCE, _UNUSED, _SCALE, _SHIFT = range(5)
_LEAST_EPS = 1e-5


def _normalize(x: Value, mean: Value, gain: Value, scale: Value, shift: Value) -> Value:
    return standardize(x, mean, gain) * scale + shift


def _blend(old: Value, new: Value, decay: Value, batches: Value) -> Value:
    return where(batches > 1.0, old * decay + new * (1.0 - decay), new)


def _scaled_gain(dy: Value, gain: Value, scale: Value) -> Value:
    return dy * (gain * scale)


def _has_scale(spec: LayerParameter) -> bool:
    options = spec.batch_norm_param
    return options.scale_bias or options.HasField("scale_filler") or options.HasField("bias_filler")


@register_variant("BatchNorm", _has_scale)
class ScaledBatchNorm(Layer):
    """Its blobs are moving averages of the means and variances, a 1, the scales and the shifts.

    It follows NVCaffe 0.17. The phase alone chooses the statistics, and a net's first two batches
    replace the averages.
    """

    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.batch_norm_param
        self.eps = max(options.eps, _LEAST_EPS)
        if options.HasField("use_global_stats") and options.use_global_stats == self.training:
            glog.warning(f"As in NVCaffe, the phase overrides use_global_stats in {self.spec.name}")
        channels, one = around_axis(1, bottoms[0].shape)[1], FillerParameter(value=1)
        scales = options.scale_filler if options.HasField("scale_filler") else one
        fillers = FillerParameter(), FillerParameter(), one, scales, options.bias_filler
        for index, filler in enumerate(fillers):
            self.add_param((1 if index == _UNUSED else channels,), filler)
            entries = self.spec.param
            entry = entries[index] if index < len(entries) else entries.add()
            entry.lr_mult = entry.decay_mult = index >= _SCALE  # Whatever the definition says.
        self._channels, self._batches = channels, Tensor((1, 1))
        self._moments = Moments(bottoms[0].values)

    def forward_writes(self, param: int) -> bool:
        return self.training and param in (_MEAN, _VARIANCE)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = around_axis(1, bottoms[0].shape)
        if self._sizes[1] != self._channels:
            raise ShapeError(
                f"its statistics are for {self._channels} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        self._moments.reshape(self._sizes)
        tops[0].reshape(*bottoms[0].shape)

    def _column(self, array: Array) -> Array:
        return array.reshape(self._channels, 1)

    def _read(self, param: int) -> Array:
        return self._column(self.blobs[param].values.read())

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        moments, x = self._moments, bottoms[0].values.read().reshape(*self._sizes)
        if self.training and x.size:
            moments.measure(ops, x)
            self._average(ops)
        else:
            out = moments.means.overwrite(), moments.variances.overwrite()
            ops.map(identity, self._read(_MEAN), self._read(_VARIANCE), out=out)
        ops.map(gain_for, moments.variances.read(), self.eps, out=moments.gains.overwrite())
        if self.runs_backward:
            moments.input.save(ops)
        terms = moments.means.read(), moments.gains.read(), self._read(_SCALE), self._read(_SHIFT)
        ops.map(_normalize, x, *terms, out=tops[0].values.overwrite().reshape(*self._sizes))

    def _average(self, ops: Ops) -> None:
        decay, batches = self._options.moving_average_fraction, self._batches
        for param, new in (_MEAN, self._moments.means), (_VARIANCE, self._moments.variances):
            old = self._column(self.blobs[param].values.modify())
            ops.map(_blend, old, new.read(), decay, batches.read(), out=old)
        count = batches.modify()
        ops.map(total, count, 1, out=count)

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        moments, dy = self._moments, tops[0].grads.read().reshape(*self._sizes)
        moments.sum_gradients(ops, dy)
        for param, sums in (_SCALE, moments.overlaps), (_SHIFT, moments.dy_sums):
            if self.needs_param_grad[param]:
                grad = self._column(self.blobs[param].grads.modify())
                ops.map(total, grad, sums.read(), out=grad)
        if not wanted[0]:
            return
        dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
        if self.training:
            moments.propagate(ops, dy, self._read(_SCALE), out=dx)
        else:
            ops.map(_scaled_gain, dy, moments.gains.read(), self._read(_SCALE), out=dx)
