"""Moves trained weights between nets and files. Layers are matched by name."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

from caffe_facade import glog
from caffe_facade.backends.protocol import HostArray
from caffe_facade.blob import Blob
from caffe_facade.errors import WeightsError, located
from caffe_facade.formats.blobs import read_data_as, write_blob
from caffe_facade.formats.definitions import read_weights
from caffe_facade.formats.files import AnyPath, write_bytes
from caffe_facade.net.graph import Graph
from caffe_facade.proto.caffe_pb2 import NetParameter

Saved = TypeVar("Saved")
_RENAME_HINT = "Weights are matched by layer name, so give the layer a new name to start it afresh."


def load_weights(graph: Graph, path: AnyPath) -> None:
    """All of the file is checked before any of it is copied."""
    layers = [(layer.name, layer.blobs) for layer in read_weights(path).layer]
    copies: list[tuple[Blob, HostArray]] = []
    with located(os.fsdecode(path)):
        for place, blob, saved in _pairs(graph, layers):
            try:
                copies.append((blob, read_data_as(saved, blob.shape)))
            except WeightsError as error:
                raise WeightsError(f"{place}: {error} {_RENAME_HINT}") from None
    if not copies and graph.parameters.learnable:
        glog.warning(f"{os.fsdecode(path)} has weights for none of the layers of {graph.source}")
    for blob, values in copies:
        blob.data[...] = values


def share_weights(graph: Graph, owner: Graph) -> None:
    """Rebind `graph`'s parameter data, but not its diffs, to `owner`'s."""
    with located(f"Sharing the weights of {owner.source}"):
        pairs = list(_pairs(graph, [(node.name, node.layer.blobs) for node in owner.nodes]))
        for place, blob, theirs in pairs:
            if blob.shape != theirs.shape:
                raise WeightsError(
                    f"{place}: it has shape {theirs.shape}, but {graph.source} needs {blob.shape}."
                )
    for _, blob, theirs in pairs:
        blob.values.share(theirs.values)


def save_weights(graph: Graph, path: AnyPath, with_diffs: bool = False) -> None:
    graph.faults.check()
    saved = NetParameter(name=graph.name)
    for node in graph.nodes:
        layer = saved.layer.add()
        layer.CopyFrom(node.spec)
        for blob in node.layer.blobs:
            write_blob(
                layer.blobs.add(), blob.values.peek(), blob.grads.peek() if with_diffs else None
            )
    write_bytes(path, saved.SerializeToString())


def _pairs(
    graph: Graph, layers: Iterable[tuple[str, Iterable[Saved]]]
) -> Iterator[tuple[str, Blob, Saved]]:
    """Each parameter that has a counterpart in `layers`, with a description of its place."""
    first_of_name = {node.name: node.layer for node in reversed(graph.nodes)}
    for name, blobs in layers:
        theirs = list(blobs)
        if name not in first_of_name:
            if theirs:
                glog.info(f"Ignoring source layer {name}")
            continue
        ours = first_of_name[name].blobs
        if len(ours) != len(theirs):
            raise WeightsError(
                f"layer {name!r} has {len(theirs)} blobs, but this net needs {len(ours)}. "
                + _RENAME_HINT
            )
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield f"blob {index} of layer {name!r}", *pair
