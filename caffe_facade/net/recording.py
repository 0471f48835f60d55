"""Has a range of layers shape their tops, and record their forward or backward ops."""

from collections.abc import Sequence

from caffe_facade.blob import Blob
from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.recorder import Recorder
from caffe_facade.layer_types.base import Source
from caffe_facade.net.gradients import sole_writers
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.ops.formula import product, zero
from caffe_facade.ops.protocol import Ops, Row


def shape_tops(nodes: Sequence[Node]) -> list[Tensor]:
    """Returns the tensors whose shapes decide what these layers record."""
    for node in _built_in(nodes):
        node.shape_tops()
    return [blob.values for node in nodes for blob in _recorded_blobs(node)]


def _recorded_blobs(node: Node) -> list[Blob]:
    """SSD's boxes change in number with every batch, and that must not cost a new plan."""
    layer = node.layer
    if isinstance(layer, Source) and not any(node.loss_weights):
        return []  # It records nothing. Its tops count where they are another layer's bottoms.
    bottoms = (b for index, b in enumerate(node.bottoms) if index not in layer.host_only_bottoms)
    return [*bottoms, *node.tops, *layer.blobs]


def reshape(nodes: Sequence[Node]) -> None:
    """Layers must be up to date with their shapes before they record."""
    for node in _built_in(nodes):
        node.reshape()


def _built_in(nodes: Sequence[Node]) -> list[Node]:
    """A Python layer's reshape runs with its forward, and often loads data, so not here too."""
    return [node for node in nodes if not node.layer.runs_user_code]


def record_forward(nodes: Sequence[Node], loss: Tensor, ops: Recorder) -> None:
    left = list(reversed(nodes))
    while left:
        node = left.pop()
        if left and _record_forward_together(node, left[-1], ops):
            node = left.pop()
        else:
            with ops.in_layers(node.label):
                node.layer.forward(ops, node.bottoms, node.tops)
        for saved in node.saved.values() if node.layer.runs_backward else ():
            with ops.in_layers(node.label):
                saved.save(ops)
        for top, weight in zip(node.tops, node.loss_weights, strict=True):
            if weight:  # The top's diff holds the weight.
                with ops.in_layers(node.label):
                    terms = top.values.read(), top.grads.read()
                    ops.reduce(product, *terms, out=loss.modify(), accumulate=True)


def record_backward(
    graph: Graph, start: int, stop: int, sets_grads: bool, ops: Recorder
) -> list[Tensor]:
    """Returns the tensors whose rebinding would change the ops, as `Work.record` may."""
    left = graph.nodes[start:stop]
    writers = sole_writers(graph.nodes) if sets_grads else set()
    for node in left:
        node.layer.adds_to_grads = node not in writers
    while left:
        node = left.pop()
        if not node.layer.runs_backward:
            continue
        if left and _record_backward_together(left[-1], node, ops):
            left.pop()
        else:
            copies = {t.storage: saved.read().storage for t, saved in node.saved.items()}
            with ops.in_layers(node.label), ops.substituting(copies):
                node.layer.backward(ops, node.tops, node.propagate_down, node.bottoms)
    return _param_grads(graph) if sets_grads else []


def record_clear(graph: Graph, sets_grads: bool, ops: Ops) -> list[Tensor]:
    writers = sole_writers(graph.nodes) if sets_grads else set()
    rows = []
    for parameter in graph.parameters.learnable:
        node, index = parameter.uses[0]
        if not (node in writers and node.layer.needs_param_grad[index]):
            rows.append(Row([], [parameter.blob.grads.overwrite()]))
    ops.map_each(zero, rows)
    return _param_grads(graph)


def _param_grads(graph: Graph) -> list[Tensor]:
    """Rebinding any of them may change which layers are the sole writers of their own."""
    return [blob.grads for node in graph.nodes for blob in node.layer.blobs]


def _record_forward_together(first: Node, second: Node, ops: Recorder) -> bool:
    with ops.in_layers(first.label, second.label):
        return _continues_in_place(first, second) and second.layer.forward_with(
            first.layer, ops, first.bottoms, second.tops
        )


def _record_backward_together(first: Node, second: Node, ops: Recorder) -> bool:
    with ops.in_layers(second.label, first.label):
        return _continues_in_place(first, second) and second.layer.backward_with(
            first.layer, ops, second.tops, second.propagate_down, first.bottoms
        )


def _continues_in_place(first: Node, second: Node) -> bool:
    is_in_place = len(first.tops) == 1 and first.tops == second.bottoms == second.tops
    return is_in_place and not (any(first.loss_weights) or first.saved or second.saved)
