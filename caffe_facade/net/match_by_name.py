"""Pairs saved layers with those of a net by name, and says which are left out on either side."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from caffe_facade.blob import Blob
from caffe_facade.errors import WeightsError
from caffe_facade.formats.names import printable, saved_spellings
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.util import glog


def match_by_name(graph: Graph, saved: Sequence[tuple[str, int]]) -> list[Node | None]:
    """For each saved layer, given as its name and its number of blobs.

    Layers that share a name pair off in order, if both sides have as many with weights.
    Otherwise all go to the first, as in Caffe.
    """
    nodes: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in saved_spellings(node.name):
            nodes[name].append(node)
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


@dataclass
class Match:
    """What one file has for some nets."""

    file: str
    layers: list[str]  # Those that have weights in the file.
    copies: list[tuple[Blob, HostArray]] = field(default_factory=list)
    diffs: list[tuple[Blob, HostArray]] = field(default_factory=list)
    fork_shapes: list[tuple[Node, dict[int, Shape]]] = field(default_factory=list)


def report_unmatched(graphs: Sequence[Graph], matches: Sequence[Match], strict: bool) -> None:
    """The nets and the files are judged together, as one may supply what another lacks."""
    nets = " or ".join(dict.fromkeys(graph.source for graph in graphs))
    for match in matches:
        if not match.copies and (needing := _unfilled(graphs, ())):
            raise WeightsError(
                f"{match.file} has weights for none of the layers of {nets}, so it belongs to "
                f"another net. Weights are matched by layer name: it has {_some(match.layers)}, "
                f"and the net needs {_some(needing)}."
            )
    complaints = []
    if unfilled := _unfilled(graphs, [blob for match in matches for blob, _ in match.copies]):
        files = ", ".join(match.file for match in matches)
        verb = "has" if len(matches) == 1 else "have"
        complaints.append(f"{files} {verb} no weights for {_listed(unfilled)}.")
        if not strict:
            complaints[0] += " Those layers keep the values that they had."
    # A layer that only another phase, level or stage runs is not missing from the definition.
    defined = {name for graph in graphs for name in graph.defined_names}
    known = {spelling for name in defined for spelling in saved_spellings(name)}
    for match in matches:
        if unused := [name for name in match.layers if name not in known]:
            complaints.append(
                f"{match.file} has weights that no layer of {nets} takes: {_listed(unused)}."
            )
    if strict and complaints:
        raise WeightsError(f"{' '.join(complaints)} Nothing is loaded, as strict=True.")
    for complaint in complaints:
        glog.warning(complaint)


def _unfilled(graphs: Sequence[Graph], filled: Iterable[Blob]) -> list[str]:
    """A test net's layer will share the weights of the training net's layer of that name."""
    storages = {blob.values.storage for blob in filled}
    trained = {node.name for node in graphs[0].nodes}
    names = (
        node.name
        for graph in graphs
        for node in graph.nodes
        if graph is graphs[0] or node.name not in trained
        if any(blob.values.storage not in storages for blob in node.layer.blobs)
    )
    return list(dict.fromkeys(names))


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


def _some(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return _listed(names[:most]) + rest or "none"
