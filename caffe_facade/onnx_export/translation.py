"""Walks a net's layers, and names the resulting values after its blobs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from caffe_facade.deploy.affine import Chain, find_chains
from caffe_facade.deploy.axes import Axes
from caffe_facade.errors import ExportError
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.onnx_export import converters  # noqa: F401 (registers them)
from caffe_facade.onnx_export.builder import Builder, Label, Value
from caffe_facade.onnx_export.converters.normalization import gain_and_shift
from caffe_facade.onnx_export.registry import CONVERTERS, Site


class Translation:
    """`inputs` and `outputs` are by blob name. `bottoms` has what each layer was given."""

    def __init__(self, graph: Graph, axes: Axes, outputs: Sequence[str]) -> None:
        self._graph, self._axes = graph, axes
        self.builder = Builder(graph.blobs)
        self.bottoms: dict[Node, list[Value]] = {}
        self._current: dict[str, Value] = {}
        self._written: dict[str, Value] = {}  # By the last layer that has the blob as a top.
        self._sharers: dict[object, set[str]] = defaultdict(set)
        for name in graph.inputs:
            self._bind(name, Value(self.builder, Label(name)))
        self.inputs = dict(self._current)
        chains = filter(_is_worth_joining, find_chains(graph, outputs)[0])
        chain_of = {node: chain for chain in chains for node in chain.nodes}
        for node in graph.nodes:
            chain = chain_of.get(node)
            if not node.layer.is_input and (not chain or node is chain.nodes[0]):
                self._convert(node, chain)
        self.outputs = {name: self._output(name) for name in outputs}
        self._name_values()

    def _output(self, name: str) -> Value:
        """An input that is passed straight on needs a value of its own."""
        value, self.builder.scope = self._current[name], name
        return self._bind(name, value.op("Identity")) if value is self.inputs.get(name) else value

    def _convert(self, node: Node, chain: Chain | None) -> None:
        """The first layer of a chain stands for all of it."""
        self.builder.scope = node.name
        self.bottoms[node] = bottoms = [self._current[name] for name in node.spec.bottom]
        results: Value | Sequence[Value]
        if chain and chain.reason:
            results = gain_and_shift(bottoms[0], chain.affine.gain, chain.affine.shift)
        else:
            site = Site(self.builder, node, chain.folded_arrays() if chain else None)
            results = CONVERTERS[node.spec.type](site, *bottoms)
        tops = [results] if isinstance(results, Value) else results
        for name, value in zip((chain.nodes[-1] if chain else node).top_names, tops, strict=True):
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
        if "" in (*self.inputs, *self.outputs):  # In ONNX that name means a value that is left out.
            raise ExportError(f"{self._graph.source}: an input or output has no name. Give it one.")
        for name, value in (self._written | self.outputs).items():
            if name and name not in self.inputs:
                value.label.name = name
            elif name in self.outputs:  # The input has the name already.
                value.label.name = self.builder.unique(f"{name}_out")


def _is_worth_joining(chain: Chain) -> bool:
    """With no weights to fold them into, several layers can be one BatchNormalization."""
    return not chain.reason or (len(chain.nodes) > 1 and chain.affine.axis == 1)


def _is_automatic(node: Node) -> bool:
    """Whether the net put this layer in, to give a blob to several others."""
    return node.spec.type == "Split" and all(
        top == f"{node.name}_{number}" and node.name.endswith("_split")
        for number, top in enumerate(node.top_names)
    )
