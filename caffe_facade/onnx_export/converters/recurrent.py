"""Recurrent layers, as a Scan. ONNX's own LSTM and RNN cannot begin a new sequence midway."""

from collections.abc import Callable, Sequence

from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import Site, converts
from caffe_facade.util import glog

# From the gates, cont and the states after h, to all the new states.
_Cell = Callable[..., list[Value]]


def _lstm_cell(gates: Value, cont: Value, before: Value) -> list[Value]:
    *sigmoids, candidate = gates.split(-1, 4)
    admit, keep, emit = (gate.op("Sigmoid") for gate in sigmoids)
    c = cont * keep * before + admit * candidate.op("Tanh")
    return [emit * c.op("Tanh"), c]


def _unroll(site: Site, bottoms: Sequence[Value], cell: _Cell) -> list[Value]:
    """h for all steps, and then the last states if they are exposed."""
    options, count, arrays = site.spec.recurrent_param, site.layer.state_count, site.arrays
    x, cont, *others = bottoms
    gates = x.merge(2, len(x.shape)).op("MatMul", arrays[0].T) + site.param(1)
    if has_static := site.layer.has_static:
        gates += others.pop(0).op("Flatten").op("MatMul", arrays[2].T)
    if options.expose_hidden:
        firsts = [state.op("Squeeze", [0]) for state in others]
    else:
        glog.warning(
            f"In ONNX, layer {site.spec.name!r} starts each call from a state of zeros. To carry "
            "a sequence over from one call to the next, set expose_hidden."
        )
        shape = site.builder.vector([x.size(1), options.num_output])
        firsts = [shape.op("ConstantOfShape")] * count

    def step(h: Value, *rest: Value) -> list[Value]:
        *states, own_gates, own_cont = rest
        fed_back = (h * own_cont).op("MatMul", arrays[2 + has_static].T)
        new = cell(own_gates + fed_back, own_cont, *states)
        return [*new, new[0]]

    *lasts, hs = site.builder.scan(step, firsts, gates, cont.op("Unsqueeze", [2]))
    return [hs, *(last.op("Unsqueeze", [0]) for last in lasts if options.expose_hidden)]


@converts("LSTM")
def lstm(site: Site, *bottoms: Value) -> list[Value]:
    return _unroll(site, bottoms, _lstm_cell)


@converts("RNN")
def rnn(site: Site, *bottoms: Value) -> list[Value]:
    hs, *lasts = _unroll(site, bottoms, lambda gates, cont: [gates.op("Tanh")])
    *_, weights, bias = site.arrays
    return [(hs.op("MatMul", weights.T) + bias).op("Tanh"), *lasts]


@converts("LSTMUnit")
def lstm_unit(site: Site, before: Value, gates: Value, cont: Value) -> list[Value]:
    return _lstm_cell(gates, cont.op("Unsqueeze", [2]), before)[::-1]
