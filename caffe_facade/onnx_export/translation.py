"""Walks a net's layers, and names the resulting values after its blobs."""

from collections import defaultdict
from dataclasses import replace

from caffe_facade.deploy.axes import Axes
from caffe_facade.errors import ExportError
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.onnx_export import converters  # noqa: F401 (registers them)
from caffe_facade.onnx_export.builder import Builder, Label, Value
from caffe_facade.onnx_export.registry import CONVERTERS, Site


class Translation:
    """`inputs` and `outputs` are by blob name. `bottoms` has what each layer was given."""

    def __init__(self, graph: Graph, axes: Axes) -> None:
        self._graph, self._axes = graph, axes
        self.builder = Builder(graph.blobs)
        self.bottoms: dict[Node, list[Value]] = {}
        self._current: dict[str, Value] = {}
        self._written: dict[str, Value] = {}  # By the last layer that has the blob as a top.
        self._sharers: dict[object, set[str]] = defaultdict(set)
        for name in graph.inputs:
            self._bind(name, Value(self.builder, Label(name)))
        self.inputs = dict(self._current)
        for node in graph.nodes:
            if not node.layer.is_input:
                self._convert(node)
        # Caffe counts an input that nothing reads among the outputs.
        names = [name for name in graph.outputs if self._current[name] is not self.inputs.get(name)]
        if not names:
            raise ExportError(f"{graph.source}: it computes no output.")
        self.outputs = {name: self._current[name] for name in names}
        self._name_values()

    def _convert(self, node: Node) -> None:
        self.builder.scope = node.name
        self.bottoms[node] = bottoms = [self._current[name] for name in node.spec.bottom]
        results = CONVERTERS[node.spec.type](Site(self.builder, node), *bottoms)
        tops = [results] if isinstance(results, Value) else results
        for name, value in zip(node.top_names, tops, strict=True):
            is_new = name not in self._current
            is_copy = value.label in self.builder.constants or any(
                value.label is bottom.label for bottom in bottoms
            )
            if not is_new and value.label is self._current[name].label:
                continue
            if is_copy and not _is_automatic(node):  # Each blob needs a value to bear its name.
                value = value.op("Identity")
            self._written[name] = self._bind(name, value)
            if not is_new:
                self._update_sharers(name)
        if _is_automatic(node):
            for name in node.top_names:
                del self._written[name]

    def _bind(self, name: str, value: Value) -> Value:
        blob = self._graph.blobs[name]
        self._sharers[blob.values.storage].add(name)
        self._current[name] = replace(value, shape=blob.shape, varying=self._axes.varying(name))
        return self._current[name]

    def _update_sharers(self, name: str) -> None:
        """A layer in place also changes the blobs that Reshape and the like gave that memory."""
        for other in sorted(self._sharers[self._graph.blobs[name].values.storage] - {name}):
            self._bind(other, self._current[name].reshape(*self._current[other].sizes()))

    def _name_values(self) -> None:
        for name, value in (self._written | self.outputs).items():
            if name not in self.inputs:
                value.label.name = name
            elif name in self.outputs:  # The input has the name already.
                value.label.name = self.builder.unique(f"{name}_out")


def _is_automatic(node: Node) -> bool:
    """Whether the net put this layer in, to give a blob to several others."""
    return node.spec.type == "Split" and all(
        top == f"{node.name}_{number}" and node.name.endswith("_split")
        for number, top in enumerate(node.top_names)
    )
