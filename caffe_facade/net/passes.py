"""Runs a graph forward and backward."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from caffe_facade import rng, runtime
from caffe_facade.backends.formula import product, zero
from caffe_facade.backends.protocol import Ops, Row
from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import located
from caffe_facade.layer_types.base import HostLayer
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node, in_layer
from caffe_facade.net.plan import Engines, Plans


class Passes:
    """Nothing here waits for a GPU. `start` and `stop` delimit layers as a slice does."""

    def __init__(self, graph: Graph, engines: Engines) -> None:
        self._graph = graph
        self.plans = Plans(engines, graph.faults)
        self.loss = Tensor()
        self._host_layers = {
            index: node.layer
            for index, node in enumerate(graph.nodes)
            if isinstance(node.layer, HostLayer)
        }
        self._seen_restarts = rng.restarts

    def forward(self, start: int = 0, stop: int | None = None, add_to_loss: bool = False) -> None:
        device, nodes = runtime.active_device(), self._graph.nodes
        stop = len(nodes) if stop is None else stop
        self._follow_seed()
        if not add_to_loss:
            self.loss.storage.write(device, 0.0)
        # A host layer may reshape its tops, so the layers after it make a plan of their own.
        cuts = [start, *(index for index in self._host_layers if start < index < stop), stop]
        with located(self._graph.source):
            for first, last in pairwise(cuts if start < stop else ()):
                if first in self._host_layers:
                    with in_layer(nodes[first].spec):
                        self._host_layers[first].run_on_host(
                            device, nodes[first].bottoms, nodes[first].tops
                        )
                record = partial(self._record_forward, first, last)
                self.plans.run(device, ("forward", first, last), record)
        self._graph.faults.after_pass(device)

    def backward(self, start: int = 0, stop: int | None = None) -> None:
        record = partial(self._record_backward, start, stop)
        with located(self._graph.source):
            self.plans.run(runtime.active_device(), ("backward", start, stop), record)

    def clear_param_diffs(self) -> None:
        self.plans.run(runtime.active_device(), "clear", self._record_clear)

    def read_loss(self) -> float:
        return float(self.loss.peek())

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

    def _record_backward(self, start: int, stop: int | None, ops: Ops) -> list[Tensor]:
        nodes = self._graph.nodes[start:stop]
        watched = _reshape(nodes)
        for node in reversed(nodes):
            if node.runs_backward:
                with in_layer(node.spec):
                    node.layer.backward(ops, node.tops, node.wanted, node.bottoms)
        return watched

    def _record_clear(self, ops: Ops) -> None:
        parameters = self._graph.parameters.learnable
        ops.map_each(zero, [Row([], [p.blob.grads.overwrite()]) for p in parameters])


def _reshape(nodes: Sequence[Node]) -> list[Tensor]:
    """Bring shapes up to date, and return the tensors whose next change would outdate them."""
    for node in nodes:
        node.reshape()
    return [b.values for node in nodes for b in (*node.bottoms, *node.tops, *node.layer.blobs)]
