"""Brings trained weights into a net, from a file or another net. Layers are matched by name."""

import os
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from math import prod

from caffe_facade import glog
from caffe_facade.backends.protocol import HostArray
from caffe_facade.blob import Blob
from caffe_facade.errors import WeightsError, located
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import read_data, read_data_as, read_shape
from caffe_facade.formats.caffemodels import read_weights
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import Node
from caffe_facade.proto.caffe_pb2 import BlobProto

_Copies = list[tuple[Blob, HostArray]]
_RENAME_HINT = "Weights are matched by layer name, so give the layer a new name to start it afresh."
# By type, blobs saved and blobs needed: the weights are of another fork's layer of that name.
_FORK_HINTS = {
    ("BatchNorm", 5, 3): "It is NVCaffe's: give it batch_norm_param { scale_bias: true }.",
    ("BN", 4, 2): "It is PSPNet's BN, not SegNet's: give it bn_param { eps: 1e-5 }.",
    ("BN", 2, 4): "It is SegNet's BN, not PSPNet's: give it bn_param { bn_mode: INFERENCE }.",
    ("Normalize", 0, 1): "It is the Normalize of caffe-windows, which is not supported, not SSD's.",
}
# Forks disagree on the axes around these layers' vectors: (C,), (1, C) or (1, C, 1, 1).
_VECTOR_TYPES = ("BatchNorm", "BN", "Normalize")


def load_weights(graph: Graph, path: AnyPath) -> list[Blob]:
    """The format is told from the content. All of the file is checked before any is copied.

    Returns the parameters that it has filled.
    """
    layers = [] if hdf5.is_hdf5(path) else read_weights(path)
    nodes = _by_name(graph)
    with located(os.fsdecode(path)):
        pairs = [
            (node, saved) for saved in layers if (node := _namesake(nodes, saved.name, saved.blobs))
        ]
        copies = [
            (blob, read_param(node, index, saved.blobs[index]))
            for node, saved in pairs
            for index, blob in enumerate(matching_params(node, len(saved.blobs)))
        ]
    if not layers:
        copies = _read_hdf5(graph, path)
    if not copies and graph.parameters.learnable:
        glog.warning(f"{os.fsdecode(path)} has weights for none of the layers of {graph.source}")
    for blob, values in copies:
        blob.data[...] = values
    for node, saved in pairs:
        if node.spec.type == "BN":  # Each fork that has one loads only its own shapes.
            node.saved_shapes = dict(enumerate(map(read_shape, saved.blobs)))
    return [blob for blob, _ in copies]


def matching_params(node: Node, saved_count: int) -> list[Blob]:
    """A layer's parameters, if it has as many as were saved."""
    blobs = list(node.layer.blobs)
    if saved_count != len(blobs):
        hint = _FORK_HINTS.get((node.spec.type, saved_count, len(blobs)), _RENAME_HINT)
        raise _wrong_count(node.name, saved_count, len(blobs), hint)
    return blobs


def read_param(node: Node, index: int, saved: BlobProto) -> HostArray:
    needed = node.layer.blobs[index].shape
    with _matching(f"blob {index} of layer {node.name!r}"):
        shapes = read_shape(saved), needed
        lengths = {length for shape in shapes for length in (prod(shape), max(shape, default=1))}
        if node.spec.type in _VECTOR_TYPES and len(lengths) == 1:
            return read_data(saved).reshape(needed)
        return read_data_as(saved, needed)


def share_weights(graph: Graph, owner: Graph) -> None:
    """Rebind `graph`'s parameter data, but not its diffs, to `owner`'s."""
    with located(f"Sharing the weights of {owner.source}"):
        pairs = list(_pairs(graph, owner))
        for place, blob, theirs in pairs:
            if blob.shape != theirs.shape:
                raise WeightsError(
                    f"{place}: it has shape {theirs.shape}, but {graph.source} needs {blob.shape}."
                )
    for _, blob, theirs in pairs:
        blob.values.share(theirs.values)


def _read_hdf5(graph: Graph, path: AnyPath) -> _Copies:
    copies, owned = [], owned_blobs(graph)
    layers: dict[str, list[Blob]] = {
        node.name: node.layer.blobs for node in graph.nodes if node.layer.blobs
    }
    known = {node.name for node in graph.nodes}
    with hdf5.open_hdf5(path) as file:
        for name, group in layer_groups(file):
            saved, blobs = hdf5.dataset_names(group), layers.get(name, [])
            if name not in known:
                if saved:
                    glog.info(f"Ignoring source layer {name}")
                continue
            if len(saved) > len(blobs):
                raise _wrong_count(name, len(saved), len(blobs))
            for index, blob in enumerate(blobs):
                if str(index) in saved:
                    with _matching(f"blob {index} of layer {name!r}"):
                        values = hdf5.read_numbers(group, str(index), WeightsError)
                        copies.append((blob, hdf5.require_shape(values, blob.shape)))
                elif id(blob) in owned:
                    raise _wrong_count(name, len(saved), len(blobs))
    return copies


def layer_groups(file: hdf5.Group) -> list[tuple[str, hdf5.Group]]:
    """A slash in a layer's name nests its group in others, which are not layers for that."""
    if not hdf5.is_group(file.get("data")):
        raise WeightsError("it has no group named 'data', so it does not hold weights.")
    members: list[tuple[str, hdf5.Group]] = []
    file["data"].visititems(lambda *named: members.append(named))
    return [
        (name, group)
        for name, group in members
        if hdf5.is_group(group) and (not len(group) or hdf5.dataset_names(group))
    ]


def owned_blobs(graph: Graph) -> set[int]:
    return {id(parameter.blob) for parameter in graph.parameters.learnable}


@contextmanager
def _matching(place: str) -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        raise WeightsError(f"{place}: {error} {_RENAME_HINT}") from None


def _wrong_count(name: str, saved: int, needed: int, hint: str = _RENAME_HINT) -> WeightsError:
    return WeightsError(f"layer {name!r} has {saved} blobs, but this net needs {needed}. {hint}")


def _by_name(graph: Graph) -> dict[str, Node]:
    """As in Caffe, weights go to the first layer of a name."""
    return {node.name: node for node in reversed(graph.nodes)}


def _namesake(nodes: dict[str, Node], name: str, blobs: Sized) -> Node | None:
    if name not in nodes and len(blobs):
        glog.info(f"Ignoring source layer {name}")
    return nodes.get(name)


def _pairs(graph: Graph, owner: Graph) -> Iterator[tuple[str, Blob, Blob]]:
    """Each parameter that has a counterpart in `owner`, with a description of its place."""
    nodes = _by_name(graph)
    for other in owner.nodes:
        theirs = other.layer.blobs
        if node := _namesake(nodes, other.name, theirs):
            for index, blob in enumerate(matching_params(node, len(theirs))):
                yield f"blob {index} of layer {node.name!r}", blob, theirs[index]
