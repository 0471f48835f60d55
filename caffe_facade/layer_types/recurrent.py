"""Layers with a state that runs along the first axis, time. The second axis holds the streams.

`cont` is 0 where a stream begins a new sequence, and 1 where it goes on from the step before.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import ClassVar

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.formats.blobs import read_data, read_shape, write_blob
from caffe_facade.layer_types.base import Blobs, Layer, LayerMark, require_range
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import (
    Value,
    equal,
    identity,
    product,
    sigmoid,
    tanh,
    total,
    where,
    zero,
)
from caffe_facade.ops.protocol import Array, Ops

_CONT = "sequence indicators"
_MAX_STEPS = 100_000  # Each is recorded, which takes time and memory.


def require_recordable(steps: int) -> None:
    if steps > _MAX_STEPS:
        raise ShapeError(
            f"its bottom has {steps} steps, and it takes {_MAX_STEPS} in one pass. Cut the "
            "sequence into batches, between which the state is carried."
        )


class _Recurrent(Layer, ABC):
    """gates[t] = W_x x[t] + b + W_static static + W_h (cont[t] * h[t - 1]), then a cell's step.

    The bottoms are x, cont, perhaps the static input, and with `expose_hidden` the first states.
    The last states are then extra tops; otherwise the next pass starts from them. Either way no
    gradient goes through them. Like Caffe's, it adds to the diffs even of frozen parameters.
    """

    bottom_counts: ClassVar[tuple[int, int | None]] = (2, None)
    top_counts: ClassVar[tuple[int, int | None]] = (1, None)
    gate_count: ClassVar[int]
    state_count: ClassVar[int]  # The first is h.

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.recurrent_param
        require_range("num_output", [options.num_output], 1)
        exposed = self.state_count * options.expose_hidden
        if len(bottoms) - exposed not in (2, 3) or len(tops) != 1 + exposed:
            raise DefinitionError(
                f"it has {len(bottoms)} bottoms and {len(tops)} tops, but with expose_hidden "
                f"{str(options.expose_hidden).lower()} needs {2 + exposed} bottoms (one more for "
                f"a static input) and {1 + exposed} tops."
            )
        self.has_static = len(bottoms) - exposed == 3
        self._size, self._width = options.num_output, self.gate_count * options.num_output
        self._inputs = prod(bottoms[0].shape[2:])
        self._static_inputs = prod(bottoms[2].shape[1:]) if self.has_static else 0
        self._check(bottoms)
        self._x_weights = self._add_weights(self._width, self._inputs)
        self._bias = self._add_bias(self._width)
        if self.has_static:
            self._static_weights = self._add_weights(self._width, self._static_inputs)
        self._h_weights = self._add_weights(self._width, self._size)
        self._create_buffers()

    def _create_buffers(self) -> None:
        # Entry t of a history is the state before step t.
        self._histories = [Tensor() for _ in range(self.state_count)]
        self._carried = [Tensor((0,)) for _ in range(self.state_count)]
        self._state_grads = [Tensor() for _ in range(self.state_count)]
        self._gates, self._gate_grads = Tensor(), Tensor()
        self._continued, self._static_term = Tensor(), Tensor()

    def multiply_adds(self, bottoms: Blobs, tops: Blobs) -> int:
        steps, streams = self._gates.shape[:2]
        matrices = sum(blob.count for blob in self.blobs if len(blob.shape) == 2)
        static = self._width * self._static_inputs  # This one is applied once for all steps.
        return streams * (steps * (matrices - static) + static)

    def backward_writes(self, param: int) -> bool:
        return self.runs_backward

    @property
    def needs_every_batch(self) -> bool:
        return not self._options.expose_hidden  # A sequence may go on in the next batch.

    @property
    def has_state(self) -> bool:
        return not self._options.expose_hidden

    def save_state(self, saved_state: LayerMark) -> None:
        for state in self._carried:
            write_blob(saved_state.carried.add(), state.peek())

    def load_state(self, saved_state: LayerMark) -> None:
        if [read_shape(saved) for saved in saved_state.carried] != [s.shape for s in self._carried]:
            self.forget()  # These are other streams.
            return
        for state, saved in zip(self._carried, saved_state.carried, strict=True):
            state.host()[...] = read_data(saved)

    def copy_state(self, saved_state: LayerMark) -> None:
        for state, saved in zip(self._carried, saved_state.carried, strict=True):
            state.reshape(read_shape(saved))
        self.load_state(saved_state)

    def forget(self) -> None:
        """Start the next pass from states of zeros, as the first one does."""
        for state in self._carried:
            state.host()[...] = 0

    def _add_weights(self, outputs: int, inputs: int) -> "_Weights":
        self.add_param((outputs, inputs), self._options.weight_filler)
        return _Weights(self.blobs[-1])

    def _add_bias(self, outputs: int) -> Blob:
        self.add_param((outputs,), self._options.bias_filler)
        return self.blobs[-1]

    def _check(self, bottoms: Blobs) -> None:
        x, cont, *states = (bottom.shape for bottom in bottoms)
        if len(x) < 3 or not x[0] or cont != x[:2]:
            raise ShapeError(
                "its first bottoms must be (steps, streams, ...) and (steps, streams), with at "
                f"least one step, but are {x} and {cont}."
            )
        require_recordable(x[0])
        if prod(x[2:]) != self._inputs:
            raise ShapeError(
                f"its weights take {self._inputs} inputs, but a bottom of shape {x} gives "
                f"{prod(x[2:])}."
            )
        if self.has_static:
            static = states.pop(0)
            if len(static) < 2 or (static[0], prod(static[1:])) != (x[1], self._static_inputs):
                raise ShapeError(
                    f"its static input has shape {static}, but must be ({x[1]}, ...), with "
                    f"{self._static_inputs} values for each stream."
                )
        if any(state != (1, x[1], self._size) for state in states):
            raise ShapeError(f"its first states must be {(1, x[1], self._size)}, not {states}.")

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self._check(bottoms)
        steps, streams = bottoms[1].shape
        tops[0].reshape(steps, streams, self._size)
        for top in tops[1:]:
            top.reshape(1, streams, self._size)
        self._reshape_buffers(steps, streams)

    def _reshape_buffers(self, steps: int, streams: int) -> None:
        for tensor in self._histories:
            tensor.reshape((steps + 1, streams, self._size))
        for tensor in *self._carried, *self._state_grads:
            tensor.reshape((streams, self._size))
        for tensor in self._gates, self._gate_grads:
            tensor.reshape((steps, streams, self._width))
        self._continued.reshape((steps, streams, self._size))
        self._static_term.reshape((streams, self._width))

    def _cont(self, bottoms: Blobs) -> Array:
        """As (steps, streams, 1)."""
        return bottoms[1].values.read()[:, :, None]

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        firsts = lasts = self._carried
        if self._options.expose_hidden:
            firsts = [bottom.values for bottom in bottoms[-self.state_count :]]
            lasts = [top.values for top in tops[1:]]
        histories = [history.overwrite() for history in self._histories]
        ops.map(identity, *(first.read() for first in firsts), out=[h[:1] for h in histories])
        gates, continued = self._gates.overwrite(), self._continued.overwrite()
        self._project_inputs(ops, bottoms, gates)
        cont = self._cont(bottoms)
        for t in range(cont.shape[0]):
            ops.map(product, histories[0][t], cont[t], out=continued[t])
            self._h_weights.apply(ops, continued[t], gates[t], accumulate=True)
            self._step(ops, t, cont[t])
        ops.map(identity, *(h[-1] for h in histories), out=[last.overwrite() for last in lasts])
        self._emit(ops, histories[0][1:], tops[0].values.overwrite().reshape(*continued.shape))

    def _project_inputs(self, ops: Ops, bottoms: Blobs, gates: Array) -> None:
        """All that does not depend on the state, for every step at once."""
        terms = [self._bias.values.read().reshape(self._width)]
        if self.has_static:
            terms.append(self._static_term.overwrite())
            self._static_weights.apply(ops, bottoms[2].values.read(), terms[1])
        ops.map(total, *terms, out=gates)
        self._x_weights.apply(ops, bottoms[0].values.read(), gates, accumulate=True)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 1, _CONT)
        d_gates = self._backward_through_time(ops, tops, bottoms)
        self._h_weights.add_grad(ops, self._continued.read(), d_gates)
        add_bias_grad(ops, self._bias, d_gates)
        self._x_weights.backward(ops, bottoms[0], d_gates, propagate_down[0])
        if self.has_static:
            ops.reduce(identity, d_gates, out=self._static_term.overwrite())
            self._static_weights.backward(
                ops, bottoms[2], self._static_term.read(), propagate_down[2]
            )
        for index in range(2 + self.has_static, len(bottoms)):
            if propagate_down[index]:
                ops.map(zero, out=bottoms[index].grads.overwrite())

    def _backward_through_time(self, ops: Ops, tops: Blobs, bottoms: Blobs) -> Array:
        """Returns the gradients of all steps' gates."""
        h = self._histories[0].read()[1:]
        dh = self._emit_grad(ops, h, tops[0].grads.read().reshape(*h.shape))
        d_gates, cont = self._gate_grads.overwrite(), self._cont(bottoms)
        for state_grad in self._state_grads:
            ops.map(zero, out=state_grad.overwrite())
        from_later = self._state_grads[0].modify()
        for t in reversed(range(cont.shape[0])):
            self._step_grad(ops, t, cont[t], dh[t], d_gates[t])
            if t:
                self._h_weights.input_grad(ops, d_gates[t], from_later)
                ops.map(product, from_later, cont[t], out=from_later)
        return d_gates

    def can_force_backward(self, bottom: int) -> bool:
        return bottom != 1

    @abstractmethod
    def _step(self, ops: Ops, t: int, cont: Array) -> None:
        """Make entry t + 1 of the histories from the gates of step t."""

    @abstractmethod
    def _step_grad(self, ops: Ops, t: int, cont: Array, dh: Array, d_gates: Array) -> None:
        """The state grads hold what later steps send back. All but h's are moved a step earlier."""

    def _emit(self, ops: Ops, h: Array, y: Array) -> None:
        ops.map(identity, h, out=y)

    def _emit_grad(self, ops: Ops, h: Array, dy: Array) -> Array:
        """What the top sends back to h."""
        return dy


class _Weights:
    """y = x W'. The last axis of y holds the outputs, and its others count the rows of x."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._outputs, self._inputs = blob.shape

    def apply(self, ops: Ops, x: Array, y: Array, accumulate: bool = False) -> None:
        x, weights, y = self._matrices(x, self._blob.values.read(), y)
        ops.gemm(x, weights, out=y, transpose_b=True, accumulate=accumulate)

    def input_grad(self, ops: Ops, dy: Array, dx: Array) -> None:
        dx, weights, dy = self._matrices(dx, self._blob.values.read(), dy)
        ops.gemm(dy, weights, out=dx)

    def add_grad(self, ops: Ops, x: Array, dy: Array) -> None:
        x, weight_grad, dy = self._matrices(x, self._blob.grads.modify(), dy)
        ops.gemm(dy, x, out=weight_grad, transpose_a=True, accumulate=True)

    def backward(self, ops: Ops, bottom: Blob, dy: Array, propagate_down: bool) -> None:
        self.add_grad(ops, bottom.values.read(), dy)
        if propagate_down:
            self.input_grad(ops, dy, bottom.grads.overwrite())

    def _matrices(self, x: Array, weights: Array, y: Array) -> tuple[Array, Array, Array]:
        rows, ins, outs = prod(y.shape[:-1]), self._inputs, self._outputs
        return x.reshape(rows, ins), weights.reshape(outs, ins), y.reshape(rows, outs)


def add_bias_grad(ops: Ops, bias: Blob, dy: Array) -> None:
    ops.reduce(identity, dy, out=bias.grads.modify().reshape(bias.count), accumulate=True)


def _tanh_grad(y: Value, *dys: Value) -> Value:
    return total(*dys) * (1.0 - y * y)


def _tanh_of_sum(a: Value, b: Value) -> Value:
    return tanh(a + b)


@register
class RNN(_Recurrent):
    """h[t] = tanh(gates[t]), and y[t] = tanh(W_o h[t] + b_o)."""

    gate_count, state_count = 1, 1

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        super().setup(bottoms, tops)
        self._out_weights = self._add_weights(self._size, self._size)
        self._out_bias = self._add_bias(self._size)
        self._y, self._y_grads, self._h_grads = Tensor(), Tensor(), Tensor()

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        for tensor in self._y, self._y_grads, self._h_grads:
            tensor.reshape(tops[0].shape)

    def _step(self, ops: Ops, t: int, cont: Array) -> None:
        ops.map(tanh, self._gates.read()[t], out=self._histories[0].modify()[t + 1])

    def _step_grad(self, ops: Ops, t: int, cont: Array, dh: Array, d_gates: Array) -> None:
        h = self._histories[0].read()[t + 1]
        ops.map(_tanh_grad, h, dh, self._state_grads[0].read(), out=d_gates)

    def _emit(self, ops: Ops, h: Array, y: Array) -> None:
        kept = self._y.overwrite()  # A later layer may change the top in place.
        self._out_weights.apply(ops, h, kept)
        ops.map(_tanh_of_sum, kept, self._out_bias.values.read().reshape(self._size), out=kept)
        super()._emit(ops, kept, y)

    def _emit_grad(self, ops: Ops, h: Array, dy: Array) -> Array:
        d_sum, dh = self._y_grads.overwrite(), self._h_grads.overwrite()
        ops.map(_tanh_grad, self._y.read(), dy, out=d_sum)
        add_bias_grad(ops, self._out_bias, d_sum)
        self._out_weights.add_grad(ops, h, d_sum)
        self._out_weights.input_grad(ops, d_sum, dh)
        return dh


def _activate(cont: Value, i: Value, f: Value, o: Value, g: Value) -> tuple[Value, ...]:
    return sigmoid(i), where(equal(cont, 0.0), 0.0, cont * sigmoid(f)), sigmoid(o), tanh(g)


def _cell(before: Value, cont: Value, *gates: Value) -> tuple[Value, Value]:
    """c and h, from the c `before`."""
    i, f, o, g = _activate(cont, *gates)
    c = f * before + i * g
    return c, o * tanh(c)


def _cell_grad(
    before: Value, c: Value, cont: Value, dc: Value, dh: Value, *gates: Value
) -> tuple[Value, ...]:
    """The gradients of the c `before` and of the gates. Caffe's is exact only for cont 0 or 1."""
    (i, f, o, g), squashed = _activate(cont, *gates), tanh(c)
    dc = dc + _tanh_grad(squashed, dh * o)
    d_sigmoids = dc * g * i * (1.0 - i), dc * before * f * (1.0 - f), dh * squashed * o * (1.0 - o)
    return dc * f, *d_sigmoids, _tanh_grad(g, dc * i)


def _quarters(gates: Array) -> list[Array]:
    """The input, forget, output and candidate gates, from (streams, 4 * size)."""
    size = gates.shape[1] // 4
    return [gates[:, number * size : (number + 1) * size] for number in range(4)]


@register
class LSTM(_Recurrent):
    """The step of `LSTMUnit`, with y = h. Its states are h and c."""

    gate_count, state_count = 4, 2

    def _step(self, ops: Ops, t: int, cont: Array) -> None:
        h, c = (history.modify() for history in self._histories)
        ops.map(_cell, c[t], cont, *_quarters(self._gates.read()[t]), out=[c[t + 1], h[t + 1]])

    def _step_grad(self, ops: Ops, t: int, cont: Array, dh: Array, d_gates: Array) -> None:
        c, gates = self._histories[1].read(), _quarters(self._gates.read()[t])
        whole_dh, dc = (state_grad.modify() for state_grad in self._state_grads)
        ops.map(total, whole_dh, dh, out=whole_dh)
        outputs = [dc, *_quarters(d_gates)]
        ops.map(_cell_grad, c[t], c[t + 1], cont, dc, whole_dh, *gates, out=outputs)


@register
class LSTMUnit(Layer):
    """c = cont * sigmoid(f) * c_before + sigmoid(i) * tanh(g), and h = sigmoid(o) * tanh(c).

    The bottoms are c_before, the gates (i, f, o, g) side by side, and cont. The tops are c and h.
    """

    bottom_counts = (3, 3)
    top_counts = (2, 2)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shapes = [bottom.shape for bottom in bottoms]
        streams, size = shapes[0][1:] if len(shapes[0]) == 3 else (-1, -1)
        if shapes != [(1, streams, size), (1, streams, 4 * size), (1, streams)]:
            raise ShapeError(
                "its bottoms must be (1, streams, size), (1, streams, 4 * size) and (1, streams), "
                f"but are {shapes}."
            )
        for top in tops:
            top.reshape(1, streams, size)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        before, gates, cont = (bottom.values.read()[0] for bottom in bottoms)
        outputs = [top.values.overwrite()[0] for top in tops]
        ops.map(_cell, before, cont[:, None], *_quarters(gates), out=outputs)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        self.refuse_gradient(propagate_down, 2, _CONT)
        if not any(propagate_down):
            return
        before, gates, cont = (bottom.values.read()[0] for bottom in bottoms)
        c, dc, dh = (tensor.read()[0] for tensor in (tops[0].values, tops[0].grads, tops[1].grads))
        d_before, d_gates = (bottom.grads.overwrite()[0] for bottom in bottoms[:2])
        outputs = [d_before, *_quarters(d_gates)]
        ops.map(_cell_grad, before, c, cont[:, None], dc, dh, *_quarters(gates), out=outputs)

    def can_force_backward(self, bottom: int) -> bool:
        return bottom != 2
