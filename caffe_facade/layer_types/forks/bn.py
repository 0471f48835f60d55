"""The two batch normalisations that forks wrote before BVLC had one. Both are called BN."""

from collections.abc import Sequence

from caffe_facade.backends.formula import Value, identity, sqrt, total
from caffe_facade.backends.protocol import Array, Ops
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, around_axis
from caffe_facade.layer_types.moments import Moments, standardize
from caffe_facade.layer_types.registry import register
from caffe_facade.proto.caffe_pb2 import FillerParameter

_SEGNET_FIELDS = {"scale_filler", "shift_filler", "bn_mode"}
_SEGNET_EPS = 1e-9


def _with_gain(mean: Value, variance: Value, eps: Value) -> tuple[Value, Value]:
    return mean, 1.0 / sqrt(variance + eps)


def _blend(old: Value, new: Value, momentum: Value) -> Value:
    return old * momentum + new * (1.0 - momentum)


def _output(x: Value, mean: Value, gain: Value, scale: Value, shift: Value) -> Value:
    return standardize(x, mean, gain) * scale + shift


def _fixed_grad(dy: Value, gain: Value, scale: Value) -> Value:
    return dy * (gain * scale)


@register
class BN(Layer):
    """Standardizes each channel, then scales and shifts it.

    SegNet's has two blobs, and in its INFERENCE mode only scales and shifts. PSPNet's also keeps a
    running mean and variance, which it uses in TEST or when `frozen`. In LEARN mode, further tops
    of SegNet's get the batch's mean and variance, from which scripts make the INFERENCE weights.
    """

    top_counts = (1, 3)
    works_in_place = True

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.bn_param
        self._channels = around_axis(1, bottoms[0].shape)[1]
        self.has_statistics = self._is_pspnets()
        if self.has_statistics:
            self.eps, self.uses_batch = options.eps, self.training and not options.frozen
            statistics = FillerParameter(), FillerParameter(value=float(options.frozen))
            fillers = [options.slope_filler, options.bias_filler, *statistics]
            self._hide_from_solver(first=0 if options.frozen else 2)
        else:
            self.eps, self.uses_batch = _SEGNET_EPS, options.bn_mode == options.LEARN
            fillers = [options.scale_filler, options.shift_filler]
        if tops[1:] and (self.has_statistics or not self.uses_batch):
            raise DefinitionError("only SegNet's BN in LEARN mode has tops for the statistics.")
        for filler in fillers:
            self.add_param((1, self._channels, 1, 1), filler)
        self._moments = Moments(bottoms[0].values)

    def _is_pspnets(self) -> bool:
        given = {field.name for field, _ in self._options.ListFields()}
        segnets, others = given & _SEGNET_FIELDS, given - _SEGNET_FIELDS
        if segnets and others:
            raise DefinitionError(
                f"{min(segnets)} belongs to SegNet's BN and {min(others)} to PSPNet's, which are "
                "different layers. Use the fields of one."
            )
        return bool(others) if given else max(len(self.spec.param), len(self.spec.blobs)) > 2

    def _hide_from_solver(self, first: int) -> None:
        entries = self.spec.param
        while len(entries) < 4:
            entries.add()
        for entry in entries[first:]:
            entry.lr_mult = entry.decay_mult = 0

    def forward_writes(self, param: int) -> bool:
        return param >= 2 and self.uses_batch

    @property
    def _sums_gradients(self) -> bool:
        return self.runs_backward and (self.uses_batch or any(self.needs_param_grad[:2]))

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._sizes = around_axis(1, bottoms[0].shape)
        if self._sizes[1] != self._channels:
            raise ShapeError(
                f"its blobs are for {self._channels} channels, but the bottom has shape "
                f"{bottoms[0].shape}."
            )
        self._moments.reshape(self._sizes)
        tops[0].reshape(*bottoms[0].shape)
        for top in tops[1:]:
            top.reshape(1, self._channels, 1, 1)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        moments, x = self._moments, bottoms[0].values.read().reshape(*self._sizes)
        scale, shift, *running = (self._column(blob.values.read()) for blob in self.blobs)
        out = moments.means.overwrite(), moments.gains.overwrite()
        if self.uses_batch:
            self._measure(ops, x)
            ops.map(_with_gain, moments.means.read(), moments.variances.read(), self.eps, out=out)
            for top, measured in zip(tops[1:], (moments.means, moments.variances), strict=False):
                ops.map(identity, measured.read(), out=self._column(top.values.overwrite()))
        elif running:
            ops.map(_with_gain, *running, self.eps, out=out)
        else:
            ops.map(identity, 0, 1, out=out)
        if self._sums_gradients:
            moments.input.save(ops)
        y = tops[0].values.overwrite().reshape(*self._sizes)
        ops.map(_output, x, moments.means.read(), moments.gains.read(), scale, shift, out=y)

    def _measure(self, ops: Ops, x: Array) -> None:
        moments = self._moments
        moments.measure(ops, x)
        if self.has_statistics and x.size:
            for param, measured in (2, moments.means), (3, moments.variances):
                running = self._column(self.blobs[param].values.modify())
                ops.map(_blend, running, measured.read(), self._options.momentum, out=running)

    def backward(self, ops: Ops, tops: Blobs, wanted: Sequence[bool], bottoms: Blobs) -> None:
        moments, dy = self._moments, tops[0].grads.read().reshape(*self._sizes)
        if self._sums_gradients:
            moments.sum_gradients(ops, dy)
        for param, sums in enumerate([moments.overlaps, moments.dy_sums]):
            if self.needs_param_grad[param]:
                grad = self._column(self.blobs[param].grads.modify())
                ops.map(total, grad, sums.read(), out=grad)
        if wanted[0]:
            scale = self._column(self.blobs[0].values.read())
            dx = bottoms[0].grads.overwrite().reshape(*self._sizes)
            if self.uses_batch:
                moments.propagate(ops, dy, scale, out=dx)
            else:
                ops.map(_fixed_grad, dy, moments.gains.read(), scale, out=dx)

    def _column(self, array: Array) -> Array:
        return array.reshape(self._channels, 1)
