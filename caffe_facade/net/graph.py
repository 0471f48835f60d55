"""Builds a net's layers and blobs from its definition."""

from caffe_facade import ranks, user_code
from caffe_facade.blob.blob import Blob, name_blob
from caffe_facade.engine.faults import FaultLog
from caffe_facade.errors import DefinitionError, WeightsError
from caffe_facade.formats.names import printable
from caffe_facade.formats.unsupported_fields import located_in
from caffe_facade.layer_types import create_layer
from caffe_facade.layer_types.base import Layer
from caffe_facade.net.alignment import align_crops
from caffe_facade.net.gradients import mark_gradients
from caffe_facade.net.node import Node, in_layer
from caffe_facade.net.parameters import ParameterTable
from caffe_facade.net.rewrite import active_layers, with_splits
from caffe_facade.net.sharding import shard_by_solver_rank
from caffe_facade.ops.protocol import FLOAT_BYTES
from caffe_facade.proto.caffe_pb2 import TRAIN, LayerParameter, NetParameter
from caffe_facade.util import glog

_UNNAMED_TOP = "(automatic)"


class Graph:
    def __init__(self, definition: NetParameter, source: str) -> None:
        """`source` says where the definition came from, for errors."""
        self.name, self.source = definition.name, source
        self.definition = definition.SerializePartialToString()  # For copies.
        self.defined_names = {layer.name for layer in definition.layer}  # In any phase or stage.
        self.nodes: list[Node] = []
        self.blobs: dict[str, Blob] = {}
        self.loss_weights: dict[str, float] = {}
        self.inputs: list[str] = []
        self.parameters = ParameterTable()
        self.faults = FaultLog(source)
        self._unconsumed: set[str] = set()
        user_code.load_plugins()  # The definition may have come as a message, or in a pickle.
        with located_in(source):
            for spec in with_splits(active_layers(definition)):
                with in_layer(spec):
                    node = self._add_layer(spec)
                node.reshape()
                with in_layer(spec):
                    self.parameters.add_layer(node)  # Python layers may make some in reshape.
                self._note_tops(node)
        align_crops(self.nodes)
        self.forces_backward = definition.force_backward
        mark_gradients(self.nodes, self.forces_backward)
        if ranks.solver_count() > 1 and definition.state.phase == TRAIN:
            shard_by_solver_rank(self.nodes)
        self.outputs = sorted(self._unconsumed)
        for name in self.outputs:
            glog.info(f"This network produces output {printable(name)}")
        size = FLOAT_BYTES * sum(top.count for node in self.nodes for top in node.tops)
        glog.info(f"Memory required for data: {size}")
        glog.info("Network initialization done.")

    def _add_layer(self, spec: LayerParameter) -> Node:
        layer = create_layer(spec, self.faults)
        bottoms = [self.blobs[name] for name in spec.bottom]
        self._unconsumed.difference_update(spec.bottom)
        self._unconsumed.update(spec.top)
        top_names = list(spec.top)
        tops = [self._top(layer, position) for position in range(len(top_names))]
        if layer.is_loss and not tops:
            top_names, tops = [_UNNAMED_TOP], [Blob()]
            self.blobs[_UNNAMED_TOP] = tops[0]
        _check_count("bottom", len(bottoms), *layer.bottom_counts)
        _check_count("top", len(tops), *layer.top_counts)
        _check_once_each("propagate_down", len(spec.propagate_down), "bottom", len(bottoms))
        _check_once_each("loss_weight", len(spec.loss_weight), "top", len(tops))
        weights = list(spec.loss_weight) or [
            float(layer.is_loss and not i) for i in range(len(tops))
        ]

        layer.setup(bottoms, tops)
        if len(spec.blobs) not in (0, len(layer.blobs)):
            raise WeightsError(f"it gives {len(spec.blobs)} blobs, but needs {len(layer.blobs)}.")
        spec.ClearField("blobs")
        node = Node(layer, bottoms, tops, top_names, weights)
        self.nodes.append(node)
        if layer.is_input:
            self.inputs += top_names
        return node

    def _top(self, layer: Layer, position: int) -> Blob:
        name, bottoms = layer.spec.top[position], layer.spec.bottom
        if name not in self.blobs:
            self.blobs[name] = Blob((0,))
            name_blob(self.blobs[name], f"blob {name!r}")
        elif bottoms[position : position + 1] != [name]:
            raise DefinitionError(f"its top {name!r} is already made by another layer. Rename it.")
        elif not layer.works_in_place:
            raise DefinitionError(f"it cannot work in place on {name!r}. Rename its top.")
        return self.blobs[name]

    def _note_tops(self, node: Node) -> None:
        glog.info(f"Setting up {printable(node.name)}")
        for name, top, weight in zip(node.top_names, node.tops, node.loss_weights, strict=True):
            glog.info(f"Top shape: {''.join(f'{size} ' for size in top.shape)}({top.count})")
            self.loss_weights[name] = weight
            if weight:
                glog.info(f"    with loss weight {weight:g}")


def _check_count(kind: str, count: int, least: int, most: int | None) -> None:
    if count < least or (most is not None and count > most):
        allowed = (
            f"at least {least}" if most is None else " or ".join(map(str, range(least, most + 1)))
        )
        raise DefinitionError(f"it has {count} {kind} blobs, but takes {allowed}.")


def _check_once_each(option: str, given: int, kind: str, count: int) -> None:
    if given not in (0, count):
        raise DefinitionError(f"it gives {option} {given} times, but has {count} {kind} blobs.")
