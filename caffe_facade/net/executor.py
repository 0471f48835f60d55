"""Runs a graph of layers forward and backward.

A pass, or a solver's whole iteration, is a sequence of *steps*. Some are for the host: a Python
layer, a callback, an exchange with other ranks. The rest are for the device, and all that come
between two host steps are a *segment*, which is recorded and run as one plan.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from caffe_facade import rng
from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.plan import Work
from caffe_facade.engine.plan_cache import DeviceContext, PlanCache
from caffe_facade.engine.recorder import Recorder
from caffe_facade.errors import UsageError, located
from caffe_facade.layer_types.base import HostLayer, Source
from caffe_facade.net import debug_info, recording
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node, in_layer
from caffe_facade.net.overwrites import restored
from caffe_facade.net.reuse import Reuse
from caffe_facade.ops.formula import zero
from caffe_facade.ops.protocol import Device, Ops
from caffe_facade.util import trace

_HUGE_BATCH_VALUES = 2**26


class Forward(NamedTuple):
    """Layers `start` to `stop`, which delimit them as a slice does."""

    start: int
    stop: int
    for_backward: bool  # Whether their backward pass may follow in a later segment.
    direction: str = "forward"  # Steps are the keys of plans, so this tells it from a `Backward`.


class Backward(NamedTuple):
    start: int
    stop: int
    sets_grads: bool  # Whether layers overwrite their parameters' diffs, where nothing shares them.


DeviceStep = Forward | Backward | Work
Step = DeviceStep | Callable[[], object]
_Passes = tuple[Forward | None, Backward | None]  # Those of one segment.


def end_segment() -> None:
    """A host step that does nothing, to keep the device steps around it in separate plans."""


@dataclass
class Callbacks:
    """What to call around each layer of a pass, with the layer's index."""

    before: list[Callable[[int], object]] = field(default_factory=list)
    after: list[Callable[[int], object]] = field(default_factory=list)


class Executor:
    """Nothing here waits for a GPU, unless a trace is being written."""

    def __init__(self, graph: Graph, context: DeviceContext) -> None:
        self.graph, self.context = graph, context
        # With callbacks, each layer has a few plans of its own.
        self.plans = PlanCache(context, graph.faults, max_keys=256 + 4 * len(graph.nodes))
        self.loss = Tensor()
        self.forward_callbacks, self.backward_callbacks = Callbacks(), Callbacks()
        self.logs_debug_info = False
        self.reuse: Reuse | None = None
        layers = enumerate(node.layer for node in graph.nodes)
        self._host_layers = {i: layer for i, layer in layers if isinstance(layer, HostLayer)}
        self._has_only_sources = all(isinstance(x, Source) for x in self._host_layers.values())
        batch = sum(top.count for i in self._host_layers for top in graph.nodes[i].tops)
        self._must_find_room = self._has_only_sources and batch >= _HUGE_BATCH_VALUES
        self._runs_user_code = any(node.layer.runs_user_code for node in graph.nodes)
        self._has_loss = any(any(node.loss_weights) for node in graph.nodes)
        self._loss_watcher: Callable[[Ops], None] | None = None
        self._lacks_activations = False  # Whether the last forward pass kept none for backward.
        self.is_fresh_copy = False  # Its layers then lack what they keep for a backward pass.
        self.lone_backward_passes = 0  # Those that are not part of a solver's iteration.
        self._seen_restarts = rng.restarts
        self._note_input_shapes()

    def run(self, steps: Iterable[Step]) -> None:
        """The one loop. `steps` is read lazily, so it sees what earlier host steps have done."""
        segment: list[DeviceStep] = []
        for step in steps:
            if isinstance(step, DeviceStep):
                segment.append(step)
                continue
            if segment:
                self._run_segment(segment)
                segment = []
            step()
        if segment:
            self._run_segment(segment)

    def forward(
        self,
        start: int = 0,
        stop: int | None = None,
        add_to_loss: bool = False,
        for_backward: bool = True,
    ) -> None:
        if self._must_find_room and start == 0 and stop in (None, len(self.graph.nodes)):
            self.require_room(Forward(0, len(self.graph.nodes), self._keeps(for_backward)))
        self.run(self.forward_steps(start, stop, add_to_loss, for_backward))

    def require_room(self, *passes: Forward | Backward) -> None:
        """A huge batch takes minutes to read. So first see, once, that the passes over it fit."""
        if self._must_find_room and not (self.logs_debug_info and self.reuse):
            with located(self.graph.source):
                self.plans.prepare(self.device, self._work_for(passes, _passes_in(passes)))
            self._must_find_room = False

    def _keeps(self, for_backward: bool) -> bool:
        return not self.reuse or (for_backward and self.reuse.for_training)

    def backward(self, start: int = 0, stop: int | None = None) -> None:
        if self._lacks_activations and self.reuse and self.reuse.for_training:
            raise UsageError(
                f"{self.graph.source}: the solver reuses this net's memory, so its last iteration "
                "kept nothing for another backward pass. Run all of forward first."
            )
        if self.is_fresh_copy:
            raise UsageError(f"{self.graph.source}: a copied net must run forward before backward.")
        self.lone_backward_passes += 1
        self.run(self.backward_steps(start, stop))

    def forward_steps(
        self,
        start: int = 0,
        stop: int | None = None,
        add_to_loss: bool = False,
        for_backward: bool = True,
    ) -> Iterator[Step]:
        """Unless it is `for_backward`, a net that reuses its memory keeps no activations."""
        nodes, callbacks = self.graph.nodes, self.forward_callbacks
        stop = len(nodes) if stop is None else stop
        for_backward = self._keeps(for_backward)
        self._lacks_activations &= (start, stop) != (0, len(nodes))
        self.is_fresh_copy = False
        self.follow_seed()
        on_host = [index for index in self._host_layers if start <= index < stop]
        if self._has_only_sources and not self._watches(callbacks):
            for index in on_host:  # They wait for no other layer, so need not end a segment.
                self._forward_on_host(index)
            on_host = []
        if self._has_loss and not add_to_loss:
            yield Work("zero the loss", self._record_zero_loss)
        for first, last in self._pieces(start, stop, on_host, callbacks):
            yield from (partial(callback, first) for callback in callbacks.before)
            if first in self._host_layers and on_host:
                yield partial(self._forward_on_host, first)
            yield Forward(first, last, for_backward)
            if self.logs_debug_info:
                yield partial(debug_info.log_forward, nodes[first])
            yield from (partial(callback, first) for callback in callbacks.after)

    def backward_steps(
        self, start: int = 0, stop: int | None = None, sets_grads: bool = False
    ) -> Iterator[Step]:
        """`sets_grads` is for a pass over all layers that follows `clear_step(sets_grads=True)`."""
        graph, callbacks = self.graph, self.backward_callbacks
        if self.reuse and not self.reuse.for_training:
            raise UsageError(
                f"{graph.source}: this net reuses its memory, and so cannot run backward. Build "
                "another, without reuse_memory."
            )
        is_whole, stop = (start, stop) == (0, None), len(graph.nodes) if stop is None else stop
        hosts = self._host_layers.items()
        on_host = [i for i, layer in hosts if layer.runs_backward and layer.has_host_backward]
        for first, last in reversed(self._pieces(start, stop, on_host, callbacks)):
            node = graph.nodes[first]
            yield from (partial(callback, first) for callback in callbacks.before)
            yield Backward(first, last, sets_grads)
            if first in on_host:
                yield partial(self._backward_on_host, first)
            if self.logs_debug_info and node.layer.runs_backward:
                yield partial(debug_info.log_backward, node)
            yield from (partial(callback, first) for callback in callbacks.after)
        if self.logs_debug_info and is_whole:
            yield partial(debug_info.log_norms, [p.blob for p in graph.parameters.learnable])

    def clear_step(self, sets_grads: bool = False) -> Work:
        """Zeroes the parameters' diffs. With `sets_grads`, only those that no layer will set."""
        return Work(
            ("clear diffs", sets_grads), partial(recording.record_clear, self.graph, sets_grads)
        )

    @property
    def may_set_grads(self) -> bool:
        """Whether nothing could see that diffs are overwritten, and not cleared and added to."""
        both = self.forward_callbacks, self.backward_callbacks
        return not (self._runs_user_code or any(map(self._watches, both)))

    def reuse_memory(self, kept: Collection[Blob], for_training: bool = False) -> None:
        if self.reuse:
            raise UsageError(f"{self.graph.source}: reuse_memory has been called already.")
        with located(self.graph.source):
            recording.reshape(self.graph.nodes)
        self.reuse = Reuse(self.graph, kept, for_training)
        self.plans.forget()

    def watch_loss(self, record: Callable[[Ops], None] | None) -> None:
        """Have `record` add its ops after the last layer of each forward pass."""
        self._loss_watcher = record
        self.plans.forget()

    def read_loss(self) -> float:
        return float(self.loss.peek())

    def follow_seed(self) -> None:
        if self._seen_restarts != rng.restarts:
            self._seen_restarts = rng.restarts
            for node in self.graph.nodes:
                node.layer.restart_streams()

    @property
    def device(self) -> Device:
        return self.context.choice.device

    def _work_for(self, steps: Sequence[DeviceStep], passes: _Passes) -> Work:
        forward, backward = passes
        key = tuple([step.key if isinstance(step, Work) else step for step in steps])
        record, reshape = partial(self._record, steps, passes), partial(self._shape_tops, passes)
        # These are the layers for which no later segment will do anything.
        finished = backward or (forward if forward and not forward.for_backward else None)
        if self.reuse and finished and not self.logs_debug_info:  # That reads every blob.
            pending = range(forward.start, finished.start) if forward else range(0)
            observed = partial(self.reuse.observed, range(finished.start, finished.stop), pending)
            return Work((key, "reusing"), record, reshape, observed)
        return Work(key, record, reshape)

    def _run_segment(self, steps: Sequence[DeviceStep]) -> None:
        forward, backward = passes = _passes_in(steps)
        graph, device, work = self.graph, self.device, self._work_for(steps, passes)
        if backward and not forward:
            self._require_same_input_shapes()
        if forward and work.observed:
            self._lacks_activations = True
        with located(graph.source):
            if trace.is_on():
                with trace.span(" + ".join(map(self._name_of, steps)), "segment"):
                    self.plans.run(device, work)
                    device.synchronize()  # Or a GPU's time would show under some later wait.
            else:
                self.plans.run(device, work)
        if forward:
            self._note_input_shapes()
            graph.faults.after_pass(device)
        if forward and forward.stop == len(graph.nodes) and not device.is_host:
            for index, layer in self._host_layers.items():
                if isinstance(layer, Source):
                    layer.stage(device, graph.nodes[index].tops)

    def _name_of(self, step: DeviceStep) -> str:
        if isinstance(step, Work):
            return step.name
        first, last = (self.graph.nodes[index].name for index in (step.start, step.stop - 1))
        layers = first if step.stop - step.start == 1 else f"{first} to {last}"
        return f"{'forward' if isinstance(step, Forward) else 'backward'} {layers}"

    def _nodes_of(self, passes: _Passes) -> list[Node]:
        start = min((each.start for each in passes if each), default=0)
        stop = max((each.stop for each in passes if each), default=0)
        return self.graph.nodes[start:stop]

    def _shape_tops(self, passes: _Passes) -> list[Tensor]:
        return recording.shape_tops(self._nodes_of(passes))

    def _record(self, steps: Sequence[DeviceStep], passes: _Passes, ops: Recorder) -> list[Tensor]:
        graph, bound = self.graph, list[Tensor]()
        recording.reshape(self._nodes_of(passes))
        for step in steps:
            match step:
                case Forward(start, stop):
                    recording.record_forward(graph.nodes[start:stop], self.loss, ops)
                    if self._loss_watcher and stop == len(graph.nodes):
                        self._loss_watcher(ops)
                case Backward(start, stop, sets_grads):
                    bound += recording.record_backward(graph, start, stop, sets_grads, ops)
                case Work():
                    bound += step.record(ops) or ()
        return bound

    def _record_zero_loss(self, ops: Ops) -> None:
        ops.map(zero, out=self.loss.overwrite())

    @contextmanager
    def _on_host(self, node: Node) -> Iterator[None]:
        with located(self.graph.source), in_layer(node.spec), trace.span(node.name, "host layer"):
            yield

    def _forward_on_host(self, index: int) -> None:
        node = self.graph.nodes[index]
        with self._on_host(node):
            self._host_layers[index].run_on_host(self.device, node.bottoms, node.tops)
            node.weigh_tops()

    def _backward_on_host(self, index: int) -> None:
        node, layer = self.graph.nodes[index], self._host_layers[index]
        with self._on_host(node), restored(node.saved):
            layer.run_backward_on_host(node.tops, node.propagate_down, node.bottoms)

    def _watches(self, callbacks: Callbacks) -> bool:
        return bool(callbacks.before or callbacks.after or self.logs_debug_info)

    def _pieces(
        self, start: int, stop: int, on_host: Sequence[int], callbacks: Callbacks
    ) -> list[tuple[int, int]]:
        """A piece starts at each layer with work for the host, or at every one that is watched."""
        cuts = range(start, stop) if self._watches(callbacks) else on_host
        if not cuts:
            return [(start, stop)] if start < stop else []
        inner = [index for index in cuts if start < index < stop]
        return list(pairwise([start, *inner, stop])) if start < stop else []

    def _note_input_shapes(self) -> None:
        self._input_shapes = {name: self.graph.blobs[name].shape for name in self.graph.inputs}

    def _require_same_input_shapes(self) -> None:
        for name, before in self._input_shapes.items():
            if (now := self.graph.blobs[name].shape) != before:
                raise UsageError(
                    f"{self.graph.source}: the input {name!r} was reshaped from {before} to "
                    f"{now}. Run forward before backward."
                )


def _passes_in(segment: Sequence[DeviceStep]) -> _Passes:
    """It has at most one `Forward`, and then at most one `Backward`."""
    forward = backward = None
    for step in segment:
        if isinstance(step, Forward):
            forward = step
        elif isinstance(step, Backward):
            backward = step
    return forward, backward
