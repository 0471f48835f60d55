"""Decides which layer of a net takes each saved layer's weights."""

from collections import defaultdict
from collections.abc import Sequence

from caffe_facade import glog
from caffe_facade.formats.names import printable
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node


def namesakes(graph: Graph, saved: Sequence[tuple[str, int]]) -> list[Node | None]:
    """For each saved layer, given as its name and its number of blobs.

    Layers that share a name pair off in order, if both sides have as many with weights.
    Otherwise all go to the first, as in Caffe.
    """
    nodes: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        nodes[node.name].append(node)
    places: defaultdict[str, list[int]] = defaultdict(list)
    for place, (name, _) in enumerate(saved):
        places[name].append(place)
    takers: dict[int, Node] = {}
    for name, named in places.items():
        givers = [place for place in named if saved[place][1]]
        if not (found := [node for node in nodes[name] if node.layer.blobs] or nodes[name]):
            if givers:
                glog.info(f"Ignoring source layer {printable(name)}")
        elif len(givers) == len(found):
            takers.update(zip(givers, found, strict=True))
        else:
            takers.update(dict.fromkeys(givers or named, found[0]))
    return [takers.get(place) for place in range(len(saved))]
