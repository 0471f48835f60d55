"""Recurrent layers, and those around them in a text reader."""

from dataclasses import replace

import numpy as np

from caffe_facade.deploy.options import takes_labels
from caffe_facade.torch_export.module import Weight
from caffe_facade.torch_export.registry import Site, converts
from caffe_facade.torch_export.syntax import call, unless


def _as_sequences(site: Site, x: str) -> str:
    """With three axes: steps, streams and inputs."""
    return x if len(site.shape) == 3 else f"{x}.flatten(2)"


@converts("LSTM", "RNN")
def recurrent(site: Site, x: str, *others: str) -> str:
    has_static, blobs = site.layer.has_static, site.layer.blobs
    fields = ["input.weight", "input.bias", *["static.weight"] * has_static, "hidden.weight"]
    weights = site.weights(*fields, "output.weight", "output.bias")
    sizes = blobs[0].shape[1], site.spec.recurrent_param.num_output
    static = blobs[2].shape[1] if has_static else None
    constructor = call(site.spec.type, *sizes, static_inputs=static)
    return site.apply(constructor, _as_sequences(site, x), *others, **weights)


@converts("LSTMUnit")
def lstm_unit(site: Site, c: str, gates: str, cont: str) -> str:
    return call("lstm_unit", c, gates, cont)


def _builtin_lstm(site: Site, x: str, inputs: int, size: int) -> str:
    """nn.LSTM has the candidate before the output gate, and a second bias, which stays 0."""
    order = np.arange(4 * size).reshape(4, size)[[0, 1, 3, 2]].ravel()
    stored = site.weights("weight_ih_l0", "weight_hh_l0", "bias_ih_l0")
    weights = {name: replace(w, values=w.values[order]) for name, w in stored.items()}
    weights["bias_hh_l0"] = Weight(np.zeros(4 * size, np.float32), is_frozen=True)
    return site.apply(call("nn.LSTM", inputs, size), x, **weights) + "[0]"


@converts("Lstm")
def fork_lstm(site: Site, x: str, cont: str = "") -> str:
    options, is_flat = site.spec.lstm_param, site.layer.is_flat
    inputs, size = site.layer.blobs[0].shape[1], options.num_output
    streams = options.batch_size if is_flat else f"{x}.shape[1]"
    x = call(f"{x}.reshape", -1, streams, inputs) if is_flat else _as_sequences(site, x)
    if cont or site.shares_weights:  # Shared weights must keep the order of their gates.
        cont = f"{cont}.reshape(-1, {streams}) != 0" if cont else f"whole_sequences({x})"
        weights = site.weights("input.weight", "hidden.weight", "input.bias")
        y = site.apply(call("LSTM", inputs, size), x, cont, **weights)
    else:
        y = _builtin_lstm(site, x, inputs, size)
    return f"{y}.flatten(0, 1)" if is_flat else y


@converts("ContinuationIndicator")
def continuation_indicator(site: Site) -> str:
    return call("whole_sequences", site.apply(call("Constant", site.node.tops[0].shape, 1.0)))


@converts("CTCGreedyDecoder", unless=takes_labels)
def ctc_greedy_decoder(site: Site, scores: str) -> str:
    merges = unless(site.spec.ctc_decoder_param.ctc_merge_repeated, True)
    constructor = call("CTCGreedyDecoder", blank=site.layer.blank, merge_repeated=merges)
    return site.apply(constructor, scores)
