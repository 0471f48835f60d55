"""Moves trained weights between nets and files. Layers are matched by name."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from caffe_facade import glog
from caffe_facade.backends.protocol import HostArray
from caffe_facade.blob import Blob
from caffe_facade.errors import WeightsError, located
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import read_data_as, write_blob
from caffe_facade.formats.definitions import read_weights
from caffe_facade.formats.files import AnyPath, write_bytes
from caffe_facade.net.graph import Graph
from caffe_facade.proto.caffe_pb2 import NetParameter

Saved = TypeVar("Saved")
_Copies = list[tuple[Blob, HostArray]]
_RENAME_HINT = "Weights are matched by layer name, so give the layer a new name to start it afresh."


def load_weights(graph: Graph, path: AnyPath) -> None:
    """The format is told from the content. All of the file is checked before any is copied."""
    copies = _read_hdf5(graph, path) if hdf5.is_hdf5(path) else _read_caffemodel(graph, path)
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


def save_weights_hdf5(graph: Graph, path: AnyPath, with_diffs: bool = False) -> None:
    """A shared parameter's data is stored once, under the layer that owns it."""
    graph.faults.check()
    owned = _owned_blobs(graph)
    names = Counter(node.name for node in graph.nodes if node.layer.blobs)
    with hdf5.new_hdf5(path) as file:
        file.create_group("data")
        for node in graph.nodes:
            if node.layer.blobs and (not node.name or names[node.name] > 1):
                raise WeightsError(
                    f"each layer with weights needs a name of its own, and {node.name!r} is not."
                )
            data = file.require_group(f"data/{node.name}")
            diffs = file.require_group(f"diff/{node.name}") if with_diffs else None
            for index, blob in enumerate(node.layer.blobs):
                if id(blob) in owned:
                    data[str(index)] = blob.values.peek()
                if diffs is not None:
                    diffs[str(index)] = blob.grads.peek()


def _read_caffemodel(graph: Graph, path: AnyPath) -> _Copies:
    layers = [(layer.name, layer.blobs) for layer in read_weights(path).layer]
    copies = []
    with located(os.fsdecode(path)):
        for place, blob, saved in _pairs(graph, layers):
            with _matching(place):
                copies.append((blob, read_data_as(saved, blob.shape)))
    return copies


def _read_hdf5(graph: Graph, path: AnyPath) -> _Copies:
    copies, owned = [], _owned_blobs(graph)
    layers: dict[str, list[Blob]] = {
        node.name: node.layer.blobs for node in graph.nodes if node.layer.blobs
    }
    known = {node.name for node in graph.nodes}
    with hdf5.open_hdf5(path) as file:
        if not hdf5.is_group(file.get("data")):
            raise WeightsError("it has no group named 'data', so it does not hold weights.")
        for name, group in _layer_groups(file["data"]):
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


def _layer_groups(data: hdf5.Group) -> list[tuple[str, hdf5.Group]]:
    """A slash in a layer's name nests its group in others, which are not layers for that."""
    members: list[tuple[str, hdf5.Group]] = []
    data.visititems(lambda *named: members.append(named))
    return [
        (name, group)
        for name, group in members
        if hdf5.is_group(group) and (not len(group) or hdf5.dataset_names(group))
    ]


def _owned_blobs(graph: Graph) -> set[int]:
    return {id(parameter.blob) for parameter in graph.parameters.learnable}


@contextmanager
def _matching(place: str) -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        raise WeightsError(f"{place}: {error} {_RENAME_HINT}") from None


def _wrong_count(name: str, saved: int, needed: int) -> WeightsError:
    return WeightsError(
        f"layer {name!r} has {saved} blobs, but this net needs {needed}. {_RENAME_HINT}"
    )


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
            raise _wrong_count(name, len(theirs), len(ours))
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield f"blob {index} of layer {name!r}", *pair
