"""Where a net stands in its data and its random streams."""

from collections import defaultdict, deque

from caffe_facade.layer_types.marks import LayerMark
from caffe_facade.net.net import Net
from caffe_facade.proto.caffe_pb2 import SolverState

NetMark = SolverState.NetMark


def mark_net(net: Net) -> NetMark:
    net._passes.follow_seed()
    mark = NetMark()
    for layer in (node.layer for node in net._graph.nodes if node.layer.has_mark):
        layer.write_mark(mark.layer.add(name=layer.spec.name, type=layer.type))
    return mark


def resume_net(net: Net, mark: NetMark) -> None:
    """Layers are matched by name and type. Those that the mark lacks stay where they are."""
    net._passes.follow_seed()  # Or the next pass would do so, and undo this.
    saved: defaultdict[tuple[str, str], deque[LayerMark]] = defaultdict(deque)
    for layer_mark in mark.layer:
        saved[layer_mark.name, layer_mark.type].append(layer_mark)
    for node in net._graph.nodes:
        if node.layer.has_mark and (namesakes := saved[node.name, node.layer.type]):
            node.layer.resume(namesakes.popleft())
