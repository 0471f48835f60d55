"""Runs a graph forward and backward."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from caffe_facade import rng
from caffe_facade.backends.formula import product, zero
from caffe_facade.backends.protocol import Device, Ops, Row
from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.plan import Work
from caffe_facade.engine.plan_cache import Engines, Plans
from caffe_facade.engine.recorder import Recorder
from caffe_facade.errors import UsageError, located
from caffe_facade.layer_types.base import HostLayer, Source
from caffe_facade.layer_types.convolution import Convolution
from caffe_facade.layer_types.python import Python
from caffe_facade.net import debug_info
from caffe_facade.net.gradients import sole_writers
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node, in_layer
from caffe_facade.net.reuse import Reuse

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
        self.plans = Plans(engines, graph.faults, max_keys=256 + 4 * len(graph.nodes))
        self.loss = Tensor()
        self.forward_callbacks, self.backward_callbacks = Callbacks(), Callbacks()
        self.logs_debug_info = False
        layers = list(enumerate(node.layer for node in graph.nodes))
        self._host_layers = {i: layer for i, layer in layers if isinstance(layer, HostLayer)}
        self._python_layers = {i: layer for i, layer in layers if isinstance(layer, Python)}
        # Outside training a convolution keeps its weights packed, and must see them change.
        self._fits_one_plan = all(
            isinstance(x, Source) for x in self._host_layers.values()
        ) and all(layer.training for _, layer in layers if isinstance(layer, Convolution))
        self._sets_grads = False
        self._loss_watcher: Callable[[Ops], None] | None = None
        self.reuse: Reuse | None = None
        self._lacks_activations = False  # Whether the last forward pass kept none for backward.
        self._seen_restarts = rng.restarts
        self._note_input_shapes()

    def forward(
        self,
        start: int = 0,
        stop: int | None = None,
        add_to_loss: bool = False,
        for_backward: bool = True,
    ) -> None:
        """Unless it is `for_backward`, a net that reuses its memory keeps no activations."""
        device, graph, callbacks = self.placement.device, self._graph, self.forward_callbacks
        saves = not self.reuse or (self.reuse.for_training and for_backward)
        drops = not (saves or self.logs_debug_info)  # debug_info reads every blob.
        self._lacks_activations |= drops
        self.follow_seed()
        if not add_to_loss:
            self.loss.storage.write(device, 0.0)
        for first, last in self._pieces(start, stop, list(self._host_layers), callbacks):
            _call(callbacks.before, first)
            with located(graph.source):
                if first in self._host_layers:
                    self._run_on_host(device, first)
                record = partial(self._record_forward, first, last)
                work = self._work(("forward", first, last, drops), record, first, last, drops)
                self.plans.run(device, work)
            if self.logs_debug_info:
                debug_info.log_forward(graph.nodes[first])
            _call(callbacks.after, first)
        if not drops and start == 0 and stop in (None, len(graph.nodes)):
            self._lacks_activations = False
        self._note_input_shapes()
        graph.faults.after_pass(device)

    def backward(self, start: int = 0, stop: int | None = None) -> None:
        device, graph, callbacks = self.placement.device, self._graph, self.backward_callbacks
        if self.reuse and not self.reuse.for_training:
            raise UsageError(
                f"{graph.source}: this net reuses its memory, and so cannot run backward. Build "
                "another, without reuse_memory."
            )
        if self._lacks_activations:
            raise UsageError(
                f"{graph.source}: the solver reuses this net's memory, so its last iteration kept "
                "nothing for another backward pass. Run all of forward first."
            )
        self._require_same_input_shapes()
        for first, last in self._pieces(start, stop, list(self._python_layers), callbacks)[::-1]:
            node = graph.nodes[first]
            _call(callbacks.before, first)
            with located(graph.source):
                record = partial(self._record_backward, first, last, self._sets_grads)
                drops = not self.logs_debug_info
                key = "backward", first, last, self._sets_grads, drops
                self.plans.run(device, self._work(key, record, first, last, drops))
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
        self._clear(sets_grads=False)

    @contextmanager
    def fresh_gradients(self) -> Iterator[None]:
        """As `clear_param_diffs`, for a block that runs every layer backward once.

        Unless something could see it, layers overwrite their diffs, which then need no clearing.
        """
        sets = not (self._is_watched or self._python_layers)
        self._clear(sets)
        self._sets_grads = sets
        try:
            yield
        finally:
            self._sets_grads = False

    @property
    def can_run_as_one(self) -> bool:
        """Whether the host has nothing to do in either pass, once the sources have run."""
        can_run_backward = not self.reuse or self.reuse.for_training
        return self._fits_one_plan and can_run_backward and not self._is_watched

    def run_as_one(self, is_first: bool, ending: Work | None) -> None:
        """Forward, backward and `ending` in one plan. The first batch starts the sums afresh."""
        device = self.placement.device
        self.follow_seed()
        with located(self._graph.source):
            for index in self._host_layers:
                self._run_on_host(device, index)
            record, stop = partial(self._record_both, is_first), len(self._graph.nodes)
            work = self._work(("both", is_first), record, 0, stop, drops=True)
            self._lacks_activations = bool(self.reuse)
            self.plans.run(device, work.then(ending) if ending else work)
        self._note_input_shapes()
        self._graph.faults.after_pass(device)

    def reuse_memory(self, kept: Collection[Blob], for_training: bool = False) -> None:
        if self.reuse:
            raise UsageError(f"{self._graph.source}: reuse_memory has been called already.")
        with located(self._graph.source):
            self._reshape(0, len(self._graph.nodes))
        self.reuse = Reuse(self._graph, kept, for_training)
        self.plans.forget()

    def watch_loss(self, record: Callable[[Ops], None] | None) -> None:
        """Have `record` add its ops after the last layer of each forward pass."""
        self._loss_watcher = record
        self.plans.forget()

    def read_loss(self) -> float:
        return float(self.loss.peek())

    @property
    def _is_watched(self) -> bool:
        both = self.forward_callbacks, self.backward_callbacks
        return self.logs_debug_info or any(side.before or side.after for side in both)

    def _clear(self, sets_grads: bool) -> None:
        work = Work(("clear", sets_grads), partial(self._record_clear, sets_grads))
        self.plans.run(self.placement.device, work)

    def _run_on_host(self, device: Device, index: int) -> None:
        node = self._graph.nodes[index]
        with in_layer(node.spec):
            self._host_layers[index].run_on_host(device, node.bottoms, node.tops)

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

    def follow_seed(self) -> None:
        if self._seen_restarts != rng.restarts:
            self._seen_restarts = rng.restarts
            for node in self._graph.nodes:
                node.layer.restart_streams()

    def _work(
        self, key: Hashable, record: Callable[[Recorder], Any], start: int, stop: int, drops: bool
    ) -> Work:
        """If it `drops`, no later plan needs what its layers have kept for themselves."""
        observed = partial(self.reuse.observed, start, stop) if self.reuse and drops else None
        return Work(key, record, partial(self._reshape, start, stop), observed)

    def _reshape(self, start: int, stop: int) -> list[Tensor]:
        # A Python layer's reshape has run already, and often loads data: it must not run twice.
        nodes = [n for n in self._graph.nodes[start:stop] if not isinstance(n.layer, Python)]
        for node in nodes:
            node.reshape()
        return [b.values for n in nodes for b in (*n.bottoms, *n.tops, *n.layer.blobs)]

    def _record_both(self, is_first: bool, ops: Recorder) -> list[Tensor]:
        stop = len(self._graph.nodes)
        if is_first:
            self._record_clear(True, ops)
            ops.map(zero, out=self.loss.overwrite())
        self._record_forward(0, stop, ops)
        return self._record_backward(0, stop, is_first, ops)

    def _record_forward(self, start: int, stop: int, ops: Recorder) -> None:
        nodes = self._graph.nodes[start:stop]
        while nodes:
            node = nodes.pop(0)
            if nodes and _record_forward_together(node, nodes[0], ops):
                node = nodes.pop(0)
            else:
                with ops.in_layers(node.label):
                    node.layer.forward(ops, node.bottoms, node.tops)
            for top, weight in zip(node.tops, node.loss_weights, strict=True):
                if weight:
                    with ops.in_layers(node.label):
                        terms = top.values.read(), top.grads.read()
                        ops.reduce(product, *terms, out=self.loss.modify(), accumulate=True)
        if self._loss_watcher and stop == len(self._graph.nodes):
            self._loss_watcher(ops)

    def _record_backward(
        self, start: int, stop: int, sets_grads: bool, ops: Recorder
    ) -> list[Tensor]:
        nodes = self._graph.nodes[start:stop]
        writers = sole_writers(self._graph.nodes) if sets_grads else set()
        for node in nodes:
            node.layer.adds_to_grads = node not in writers
        while nodes:
            node = nodes.pop()
            if not node.layer.runs_backward:
                continue
            if nodes and _record_backward_together(nodes[-1], node, ops):
                nodes.pop()
            else:
                with ops.in_layers(node.label):
                    node.layer.backward(ops, node.tops, node.wanted, node.bottoms)
        return self._param_grads() if sets_grads else []

    def _record_clear(self, sets_grads: bool, ops: Ops) -> list[Tensor]:
        writers = sole_writers(self._graph.nodes) if sets_grads else set()
        rows = []
        for parameter in self._graph.parameters.learnable:
            node, index = parameter.uses[0]
            if not (node in writers and node.layer.needs_param_grad[index]):
                rows.append(Row([], [parameter.blob.grads.overwrite()]))
        ops.map_each(zero, rows)
        return self._param_grads()

    def _param_grads(self) -> list[Tensor]:
        """Rebinding any of them may change which layers are the sole writers of their own."""
        return [blob.grads for node in self._graph.nodes for blob in node.layer.blobs]


def _call(callbacks: Sequence[Callback], layer: int) -> None:
    for callback in callbacks:
        callback(layer)


def _record_forward_together(first: Node, second: Node, ops: Recorder) -> bool:
    with ops.in_layers(first.label, second.label):
        return _continues_in_place(first, second) and second.layer.forward_with(
            first.layer, ops, first.bottoms, second.tops
        )


def _record_backward_together(first: Node, second: Node, ops: Recorder) -> bool:
    with ops.in_layers(second.label, first.label):
        return _continues_in_place(first, second) and second.layer.backward_with(
            first.layer, ops, second.tops, second.wanted, first.bottoms
        )


def _continues_in_place(first: Node, second: Node) -> bool:
    is_in_place = len(first.tops) == 1 and first.tops == second.bottoms == second.tops
    return is_in_place and not any(first.loss_weights)
