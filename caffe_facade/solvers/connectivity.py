"""Keeps the pruned weights of the layers that have a `connectivity_mode` at zero.

A weight of zero has no decay, so under every rule it stays put if its gradient and its history are
zero too. The weights themselves say which are pruned, so snapshots and ranks need know nothing.
"""

from math import gcd, prod

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.plan import Work
from caffe_facade.errors import DefinitionError
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node, in_layer
from caffe_facade.ops.formula import Value, equal, where
from caffe_facade.ops.protocol import Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter
from caffe_facade.solvers.updater import Updater


def _unless_pruned(row: Value, column: Value, *values: Value) -> tuple[Value, ...]:
    is_pruned = equal(row, 0.0) | equal(column, 0.0)
    return tuple(where(is_pruned, 0.0, value) for value in values)


class Connectivity:
    def __init__(self, graph: Graph, updater: Updater) -> None:
        nodes = [node for node in graph.nodes if node.spec.connectivity_mode]
        for node in nodes:
            if node.layer.blobs and len(node.layer.blobs[0].shape) < 2:
                with in_layer(node.spec):
                    raise DefinitionError(
                        "connectivity_mode needs a matrix of weights, but its first blob has the "
                        f"shape {node.layer.blobs[0].shape}."
                    )
        self._pruned = [
            (node, updater.history_of(index), Tensor(), Tensor())
            for index, parameter in enumerate(graph.parameters.learnable)
            for node, position in parameter.uses
            if position == 0 and node in nodes
        ]
        self._updater = updater

    def steps(self) -> list[Work]:
        """To be run just before an update."""
        return [Work("keep pruned weights at zero", self._record)] if self._pruned else []

    def _record(self, ops: Ops) -> None:
        self._updater.check_shapes()
        for node, history, rows, columns in self._pruned:
            blob, shape = node.layer.blobs[0], _matrices(node)
            weights = blob.values.read().reshape(*shape)
            sizes = weights, weights
            if node.spec.connectivity_mode == LayerParameter.DISCONNECTED_GRPWISE:
                rows.reshape((*shape[:2], 1))
                columns.reshape((shape[0], 1, shape[2]))
                for sums in rows, columns:
                    ops.reduce(abs, weights, out=sums.overwrite())
                sizes = rows.read(), columns.read()
            masked = [tensor.modify().reshape(*shape) for tensor in (blob.grads, *history)]
            ops.map(_unless_pruned, *sizes, *masked, out=masked)


def _matrices(node: Node) -> tuple[int, int, int]:
    """Each group of a convolution has a matrix of its own, with a row for each filter."""
    shape = node.layer.blobs[0].shape
    groups = gcd(node.spec.convolution_param.group, shape[0]) if len(shape) > 2 else 1
    return groups, shape[0] // groups, prod(shape[1:])
