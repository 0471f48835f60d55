"""Runs a graph forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from caffe_facade import rng
from caffe_facade.backends.formula import product, zero
from caffe_facade.backends.protocol import Ops, Row
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import UsageError, located
from caffe_facade.layer_types.base import HostLayer
from caffe_facade.layer_types.python import Python
from caffe_facade.net import debug_info
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node, in_layer
from caffe_facade.net.plan import Engines, Plans

Callback = Callable[[int], object]


@dataclass
class Callbacks:
    """What to call around each layer of a pass, with the layer's index."""

    before: list[Callback] = field(default_factory=list)
    after: list[Callback] = field(default_factory=list)


class Passes:
    """Nothing here waits for a GPU. `start` and `stop` delimit layers as a slice does.

    A pass is cut into plans before each layer that has work for the host, and before every layer
    while something watches them one by one.
    """

    def __init__(self, graph: Graph, engines: Engines) -> None:
        self._graph, self.placement = graph, engines.placement
        self.plans = Plans(engines, graph.faults)
        self.loss = Tensor()
        self.forward_callbacks, self.backward_callbacks = Callbacks(), Callbacks()
        self.logs_debug_info = False
        layers = list(enumerate(node.layer for node in graph.nodes))
        self._host_layers = {i: layer for i, layer in layers if isinstance(layer, HostLayer)}
        self._python_layers = {i: layer for i, layer in layers if isinstance(layer, Python)}
        self._seen_restarts = rng.restarts
        self._note_input_shapes()

    def forward(self, start: int = 0, stop: int | None = None, add_to_loss: bool = False) -> None:
        device, graph, callbacks = self.placement.device, self._graph, self.forward_callbacks
        self._follow_seed()
        if not add_to_loss:
            self.loss.storage.write(device, 0.0)
        for first, last in self._pieces(start, stop, list(self._host_layers), callbacks):
            node = graph.nodes[first]
            _call(callbacks.before, first)
            with located(graph.source):
                if first in self._host_layers:
                    with in_layer(node.spec):
                        self._host_layers[first].run_on_host(device, node.bottoms, node.tops)
                record = partial(self._record_forward, first, last)
                self.plans.run(device, ("forward", first, last), record)
            if self.logs_debug_info:
                debug_info.log_forward(node)
            _call(callbacks.after, first)
        self._note_input_shapes()
        graph.faults.after_pass(device)

    def backward(self, start: int = 0, stop: int | None = None) -> None:
        device, graph, callbacks = self.placement.device, self._graph, self.backward_callbacks
        self._require_same_input_shapes()
        for first, last in self._pieces(start, stop, list(self._python_layers), callbacks)[::-1]:
            node = graph.nodes[first]
            _call(callbacks.before, first)
            with located(graph.source):
                record = partial(self._record_backward, first, last)
                self.plans.run(device, ("backward", first, last), record)
                if first in self._python_layers and node.layer.runs_backward:
                    with in_layer(node.spec):
                        layer = self._python_layers[first]
                        layer.run_backward_on_host(node.tops, node.wanted, node.bottoms)
            if self.logs_debug_info and node.layer.runs_backward:
                debug_info.log_backward(node)
            _call(callbacks.after, first)
        if self.logs_debug_info and (start, stop) == (0, None):
            debug_info.log_norms([parameter.blob for parameter in graph.parameters.learnable])

    def clear_param_diffs(self) -> None:
        self.plans.run(self.placement.device, "clear", self._record_clear)

    def read_loss(self) -> float:
        return float(self.loss.peek())

    def _pieces(
        self, start: int, stop: int | None, cuts: Sequence[int], callbacks: Callbacks
    ) -> list[tuple[int, int]]:
        stop = len(self._graph.nodes) if stop is None else stop
        if callbacks.before or callbacks.after or self.logs_debug_info:
            cuts = range(stop)
        inner = (index for index in cuts if start < index < stop)
        return list(pairwise([start, *inner, stop])) if start < stop else []

    def _note_input_shapes(self) -> None:
        self._input_shapes = {name: self._graph.blobs[name].shape for name in self._graph.inputs}

    def _require_same_input_shapes(self) -> None:
        for name, before in self._input_shapes.items():
            if (now := self._graph.blobs[name].shape) != before:
                raise UsageError(
                    f"{self._graph.source}: the input {name!r} was reshaped from {before} to "
                    f"{now}. Run forward before backward."
                )

    def _follow_seed(self) -> None:
        if self._seen_restarts != rng.restarts:
            self._seen_restarts = rng.restarts
            for node in self._graph.nodes:
                node.layer.restart_streams()

    def _record_forward(self, start: int, stop: int, ops: Ops) -> list[Tensor]:
        nodes = self._graph.nodes[start:stop]
        watched = _reshape(nodes)
        for node in nodes:
            with in_layer(node.spec):
                node.layer.forward(ops, node.bottoms, node.tops)
                for top, weight in zip(node.tops, node.loss_weights, strict=True):
                    if weight:
                        terms = top.values.read(), top.grads.read()
                        ops.reduce(product, *terms, out=self.loss.modify(), accumulate=True)
        return watched

    def _record_backward(self, start: int, stop: int, ops: Ops) -> list[Tensor]:
        nodes = self._graph.nodes[start:stop]
        watched = _reshape(nodes)
        for node in reversed(nodes):
            if node.layer.runs_backward:
                with in_layer(node.spec):
                    node.layer.backward(ops, node.tops, node.wanted, node.bottoms)
        return watched

    def _record_clear(self, ops: Ops) -> None:
        parameters = self._graph.parameters.learnable
        ops.map_each(zero, [Row([], [p.blob.grads.overwrite()]) for p in parameters])


def _call(callbacks: Sequence[Callback], layer: int) -> None:
    for callback in callbacks:
        callback(layer)


def _reshape(nodes: Sequence[Node]) -> list[Tensor]:
    """Bring shapes up to date, and return the tensors whose next change would outdate them."""
    # A Python layer's reshape has run already, and often loads data: it must not run twice.
    built_in = [node for node in nodes if not isinstance(node.layer, Python)]
    for node in built_in:
        node.reshape()
    return [b.values for n in built_in for b in (*n.bottoms, *n.tops, *n.layer.blobs)]
