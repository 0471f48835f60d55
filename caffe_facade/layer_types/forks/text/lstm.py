"""The Lstm of caffe-lstm, CTPN and caffe_ocr, and the layer that marks where sequences begin."""

from collections.abc import Sequence
from math import prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import ShapeError
from caffe_facade.layer_types.base import Blobs, Layer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.recurrent import LSTM, add_bias_grad, require_recordable
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import Value, equal, identity, maximum, minimum, where, zero
from caffe_facade.ops.protocol import Array, Ops
from caffe_facade.proto.caffe_pb2 import RecurrentParameter
from caffe_facade.util import glog


def _is_not_zero(x: Value) -> Value:
    return where(equal(x, 0.0), 0.0, 1.0)


def _clamp(x: Value, bound: Value) -> Value:
    return maximum(minimum(x, bound), -bound)


def _begin_sequences(ops: Ops, cont: Array) -> None:
    """Every stream begins at the first step, and goes on to the last."""
    ops.map(identity, 1.0, out=cont)
    ops.map(zero, out=cont[:1])


@register
class Lstm(LSTM):
    """The stock cell, with its blobs in another order: W_x, W_h, and then the bias.

    The bottom is either (steps, streams, ...), or flat: (steps * `batch_size`, ...). Without a
    second bottom, cont, each pass is one whole sequence.
    """

    bottom_counts = (1, 2)
    top_counts = (1, 1)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        own = self.spec.lstm_param
        require_range("num_output", [own.num_output], 1)
        require_range("batch_size", [own.batch_size], 1)
        self._options = RecurrentParameter(
            num_output=own.num_output, weight_filler=own.weight_filler, bias_filler=own.bias_filler
        )
        self.has_static, self._static_inputs = False, 0
        self._size, self._width = own.num_output, self.gate_count * own.num_output
        shape, self.is_flat = bottoms[0].shape, not self._has_time_axis(bottoms)
        if len(shape) > 2:
            layout = "steps * batch_size" if self.is_flat else "steps, streams"
            glog.info(f"Layer {self.spec.name!r} reads its bottom {shape} as ({layout}, ...).")
        self._inputs = prod(shape[1 if self.is_flat else 2 :])
        self._x_weights = self._add_weights(self._width, self._inputs)
        self._h_weights = self._add_weights(self._width, self._size)
        self._bias = self._add_bias(self._width)
        self._create_buffers()
        self._indicators = Tensor()

    def _has_time_axis(self, bottoms: Blobs) -> bool:
        """Only the flat layout needs `batch_size`, or has a cont as long as the first axis."""
        shape, own = bottoms[0].shape, self.spec.lstm_param
        if len(shape) < 3 or any(cont.count == shape[0] != prod(shape[:2]) for cont in bottoms[1:]):
            return False
        return not own.HasField("batch_size") or shape[1:-1] == (own.batch_size,)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape, batch = bottoms[0].shape, self.spec.lstm_param.batch_size
        count = 1 if self.is_flat else 2
        leading, rows = shape[:count], prod(shape[:count])
        is_whole = len(leading) == count and shape[0] and not (self.is_flat and rows % batch)
        if not is_whole or prod(shape[count:]) != self._inputs:
            layout = f"steps * {batch}" if self.is_flat else "steps, streams"
            raise ShapeError(
                f"its bottom must be ({layout}, ...), with at least one step and then "
                f"{self._inputs} inputs, but has shape {shape}."
            )
        steps, streams = (rows // batch, batch) if self.is_flat else leading
        require_recordable(steps)
        if len(bottoms) == 2 and bottoms[1].count != rows:
            raise ShapeError(
                f"its second bottom needs a value for each of {steps} steps of {streams} streams, "
                f"but has shape {bottoms[1].shape}."
            )
        tops[0].reshape(*leading, self._size)
        self._indicators.reshape((steps, streams, 1))
        self._reshape_buffers(steps, streams)

    @property
    def has_state(self) -> bool:
        return len(self.spec.bottom) == 2

    @property
    def needs_every_batch(self) -> bool:
        return self.has_state

    def backward_writes(self, param: int) -> bool:
        return Layer.backward_writes(self, param)  # Unlike the stock layer, it skips frozen ones.

    def _cont(self, bottoms: Blobs) -> Array:
        return self._indicators.read()

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        cont = self._indicators.overwrite()
        if self.has_state:
            ops.map(_is_not_zero, bottoms[1].values.read().reshape(*cont.shape), out=cont)
        else:
            _begin_sequences(ops, cont)
            for state in self._carried:  # A cont of 0 would not wipe out a NaN of the last pass.
                ops.map(zero, out=state.overwrite())
        super().forward(ops, bottoms, tops)

    def _step_grad(self, ops: Ops, t: int, cont: Array, dh: Array, d_gates: Array) -> None:
        super()._step_grad(ops, t, cont, dh, d_gates)
        if (bound := self.spec.lstm_param.clipping_threshold) > 0:
            ops.map(_clamp, d_gates, bound, out=d_gates)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        d_gates = self._backward_through_time(ops, tops, bottoms)
        if self.needs_param_grad[0]:
            self._x_weights.add_grad(ops, bottoms[0].values.read(), d_gates)
        if self.needs_param_grad[1]:
            self._h_weights.add_grad(ops, self._continued.read(), d_gates)
        if self.needs_param_grad[2]:
            add_bias_grad(ops, self._bias, d_gates)
        if propagate_down[0]:
            self._x_weights.input_grad(ops, d_gates, bottoms[0].grads.overwrite())
        clear_grads(ops, propagate_down, bottoms, 1)


@register
class ContinuationIndicator(Layer):
    """A recurrent layer's cont for whole sequences: 0 at the first step, and 1 after it."""

    bottom_counts = (0, 0)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.continuation_indicator_param
        require_range("time_step", [options.time_step], 1)
        require_range("batch_size", [options.batch_size], 1)
        self._shape = options.time_step, options.batch_size

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        tops[0].reshape(*self._shape)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        _begin_sequences(ops, tops[0].values.overwrite())
