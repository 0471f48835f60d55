"""Recurrent layers, as a Scan. ONNX's own LSTM and RNN cannot begin a new sequence midway."""

from collections.abc import Callable, Sequence

import numpy as np

from caffe_facade.onnx_export.builder import BOOL, FLOAT, Size, Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util import glog

# From the gates, cont and the states after h, to all the new states.
_Cell = Callable[..., list[Value]]


def _lstm_cell(gates: Value, cont: Value, before: Value) -> list[Value]:
    *sigmoids, candidate = gates.split(-1, 4)
    admit, keep, emit = (gate.op("Sigmoid") for gate in sigmoids)
    c = cont * keep * before + admit * candidate.op("Tanh")
    return [emit * c.op("Tanh"), c]


def _zero_states(site: Site, streams: Size, size: int, remedy: str = "") -> list[Value]:
    glog.warning(
        f"In ONNX, layer {site.spec.name!r} starts each call from a state of zeros.{remedy}"
    )
    count: int = site.layer.state_count
    return [site.builder.vector([streams, size]).op("ConstantOfShape")] * count


def _scan(
    site: Site, cell: _Cell, firsts: Sequence[Value], gates: Value, cont: Value, weights: HostArray
) -> list[Value]:
    """The last states, and then h for all steps. `weights` are those that h feeds back through."""

    def step(h: Value, *rest: Value) -> list[Value]:
        *states, own_gates, own_cont = rest
        new = cell(own_gates + (h * own_cont).op("MatMul", weights.T), own_cont, *states)
        return [*new, new[0]]

    return site.builder.scan(step, firsts, gates, cont.op("Unsqueeze", [2]))


def _unroll(site: Site, bottoms: Sequence[Value], cell: _Cell) -> list[Value]:
    """h for all steps, and then the last states if they are exposed."""
    options, arrays = site.spec.recurrent_param, site.arrays
    x, cont, *others = bottoms
    gates = x.merge(2, len(x.shape)).op("MatMul", arrays[0].T) + site.param(1)
    if has_static := site.layer.has_static:
        gates += others.pop(0).op("Flatten").op("MatMul", arrays[2].T)
    if options.expose_hidden:
        firsts = [state.op("Squeeze", [0]) for state in others]
    else:
        remedy = " To carry a sequence over from one call to the next, set expose_hidden."
        firsts = _zero_states(site, x.size(1), options.num_output, remedy)
    *lasts, hs = _scan(site, cell, firsts, gates, cont, arrays[2 + has_static])
    return [hs, *(last.op("Unsqueeze", [0]) for last in lasts if options.expose_hidden)]


@converts("LSTM", any_size=True)
def lstm(site: Site, *bottoms: Value) -> list[Value]:
    return _unroll(site, bottoms, _lstm_cell)


def _whole_sequences(site: Site, x: Value, size: int) -> Value:
    """ONNX's LSTM has the output gate before the forget gate, and a second bias."""
    order = np.arange(4 * size).reshape(4, size)[[0, 2, 1, 3]].ravel()
    x_weights, h_weights, bias = (array[order][None] for array in site.arrays)
    biases = np.concatenate([bias, np.zeros_like(bias)], axis=1)
    return x.op("LSTM", x_weights, h_weights, biases, hidden_size=size).op("Squeeze", [1])


@converts("Lstm", any_size=True)
def fork_lstm(site: Site, x: Value, cont: Value | None = None) -> Value:
    options, is_flat = site.spec.lstm_param, site.layer.is_flat
    (x_weights, h_weights, bias), size = site.arrays, options.num_output
    streams = options.batch_size if is_flat else x.size(1)
    sequences = x.reshape(-1, streams, x_weights.shape[1])
    if cont is None:
        hs = _whole_sequences(site, sequences, size)
    else:
        gates = sequences.op("MatMul", x_weights.T) + bias
        goes_on = cont.reshape(-1, streams).cast(BOOL).cast(FLOAT)
        firsts = _zero_states(site, streams, size)
        hs = _scan(site, _lstm_cell, firsts, gates, goes_on, h_weights)[-1]
    return hs.reshape(-1, size) if is_flat else hs


@converts("RNN", any_size=True)
def rnn(site: Site, *bottoms: Value) -> list[Value]:
    hs, *lasts = _unroll(site, bottoms, lambda gates, cont: [gates.op("Tanh")])
    *_, weights, bias = site.arrays
    return [(hs.op("MatMul", weights.T) + bias).op("Tanh"), *lasts]


@converts("LSTMUnit", any_size=True)
def lstm_unit(site: Site, before: Value, gates: Value, cont: Value) -> list[Value]:
    return _lstm_cell(gates, cont.op("Unsqueeze", [2]), before)[::-1]
