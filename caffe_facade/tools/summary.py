"""A table of a net's layers: their shapes, parameters, arithmetic and memory."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from caffe_facade.blob import Blob
from caffe_facade.errors import DefinitionError, FileError, UsageError, located
from caffe_facade.formats.definitions import input_layer, read_net
from caffe_facade.formats.names import printable
from caffe_facade.net.fork_choice import choose_forks
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.net.rewrite import active_layers
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import FLOAT_BYTES
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, NetState, Phase
from caffe_facade.tools.tables import scaled, table

_HEADINGS = ("Layer", "Type", "Output", "Parameters", "FLOPs", "Memory")


@dataclass(frozen=True)
class _Row:
    node: Node
    parameters: int
    flops: int
    elements: int

    def cells(self) -> tuple[str, ...]:
        shapes = (" x ".join(map(str, top.shape)) or "scalar" for top in self.node.tops)
        shared = "shared" if self.node.layer.blobs else ""
        return (
            printable(self.node.name),
            self.node.spec.type,
            ", ".join(shapes),
            f"{self.parameters:,}" if self.parameters else shared,
            scaled(self.flops, 1000, " KMGTP") if self.flops else "",
            _memory(self.elements) if self.elements else "",
        )


def summarize(model: str, state: NetState, shapes: Mapping[str, Shape]) -> str:
    """`shapes` are those of input blobs, whose layers then open no files. "" names the first."""
    definition = read_net(model)
    definition.state.MergeFrom(state)
    choose_forks(definition)
    with located(model):
        # An HDF5Output layer would replace its file.
        layers = [layer for layer in active_layers(definition) if layer.type != "HDF5Output"]
        if not layers:
            raise DefinitionError("it defines no layers in this phase, level and stage.")
        layers = _with_inputs(layers, shapes)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # The table says all that the log would.
            graph = Graph(NetParameter(layer=layers, state=definition.state), model)
    except FileError as error:
        raise FileError(
            f"{error} To do without the data, give its shape, as in -shape 1,3,224,224"
        ) from error
    rows = list(_rows(graph, {layer.name for layer in layers}))
    parameters, elements = sum(row.parameters for row in rows), sum(row.elements for row in rows)
    flops = scaled(sum(row.flops for row in rows), 1000, " KMGTP")
    total = ("Total", f"{len(rows)} layers", "", f"{parameters:,}", flops, _memory(elements))
    return "\n".join(
        [
            f"{printable(definition.name or model)}, {Phase.Name(definition.state.phase)} phase\n",
            *table(_HEADINGS, [row.cells() for row in rows], total, text_columns=3),
            f"\nWeights take {_memory(parameters)}, and blobs {_memory(elements)}. Training with "
            f"SGD takes about {_memory(3 * parameters + 2 * elements)}, plus workspace.",
            "FLOPs are two for each multiply-add by a weight, in a forward pass of the batch.",
        ]
    )


def _with_inputs(layers: list[LayerParameter], shapes: Mapping[str, Shape]) -> list[LayerParameter]:
    inputs = [top for layer in layers if not layer.bottom for top in layer.top]
    first = inputs[0] if inputs else ""
    named = {name or first: shape for name, shape in shapes.items()}
    if unknown := named.keys() - set(inputs):
        raise UsageError(f"-shape names {min(unknown)!r}, but the inputs are {inputs}.")
    return [
        layer if layer.bottom or named.keys().isdisjoint(layer.top) else _as_input(layer, named)
        for layer in layers
    ]


def _as_input(source: LayerParameter, shapes: Mapping[str, Shape]) -> LayerParameter:
    """A top that is given no shape keeps the one in the file, or else is a label for each item."""
    labels = next(shapes[top][:1] for top in source.top if top in shapes)
    stated = [tuple(s.dim) for s in source.input_param.shape or source.dummy_data_param.shape]
    defaults = cycle(stated or [labels])
    return input_layer(source.name, source.top, map(shapes.get, source.top, defaults))


def _rows(graph: Graph, defined: set[str]) -> Iterator[_Row]:
    counted: set[object] = set()

    def new_elements(blobs: Sequence[Blob]) -> int:
        sizes: dict[object, int] = {blob.values.storage: blob.count for blob in blobs}
        new = sizes.keys() - counted
        counted.update(new)
        return sum(sizes[storage] for storage in new)

    for node in graph.nodes:
        elements = new_elements(node.tops)
        if node.name in defined:  # The others are automatic splits.
            flops = 2 * node.layer.multiply_adds(node.bottoms, node.tops)
            yield _Row(node, new_elements(node.layer.blobs), flops, elements)


def _memory(elements: int) -> str:
    return scaled(elements * FLOAT_BYTES, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))
