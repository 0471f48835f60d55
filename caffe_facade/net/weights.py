"""Brings trained weights into a net, from a file or another net. Layers are matched by name."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from caffe_facade.blob import Blob
from caffe_facade.errors import WeightsError, located
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import read_data, read_data_as, read_diff, read_shape
from caffe_facade.formats.caffemodel import read_weights
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.hdf5 import layer_groups
from caffe_facade.formats.sniff import Kind
from caffe_facade.net.graph import Graph
from caffe_facade.net.match_by_name import Match, match_by_name, report_unmatched
from caffe_facade.net.node import Node
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import BlobProto
from caffe_facade.util import glog

_RENAME_HINT = "Weights are matched by layer name, so give the layer a new name to start it afresh."


def load_weights(graph: Graph, path: AnyPath, strict: bool = False) -> None:
    load_weight_files([graph], [path], strict)


def load_weight_files(
    graphs: Sequence[Graph], paths: Sequence[AnyPath], strict: bool = False
) -> None:
    """Later files win. Formats are told from the content. All is checked before any is copied."""
    matches = [(_match_hdf5 if hdf5.is_hdf5(p) else _match_caffemodel)(graphs, p) for p in paths]
    report_unmatched(graphs, matches, strict)
    # Opening a view can fail too, as it may allocate or fetch from a GPU.
    copies = [(blob.data, values) for match in matches for blob, values in match.copies]
    copies += [(blob.diff, values) for match in matches for blob, values in match.diffs]
    for view, values in copies:
        view[...] = values
    for match in matches:
        for node, shapes in match.fork_shapes:
            node.saved_shapes = shapes


def matching_params(node: Node, saved_count: int) -> list[Blob]:
    """A layer's parameters, if it has as many as were saved."""
    blobs = list(node.layer.blobs)
    if saved_count != len(blobs):
        raise _wrong_count(node, saved_count)
    return blobs


def read_param(node: Node, index: int, saved: BlobProto) -> HostArray:
    needed = node.layer.blobs[index].shape
    with _matching(f"blob {index} of layer {node.name!r}", _hint(read_shape(saved), needed)):
        if _is_same_vector(node, read_shape(saved), needed):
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


def _match_caffemodel(graphs: Sequence[Graph], path: AnyPath) -> Match:
    layers = read_weights(path)
    match = Match(os.fsdecode(path), [saved.name for saved in layers if saved.blobs])
    listed = [(saved.name, len(saved.blobs)) for saved in layers]
    takers = [match_by_name(graph, listed) for graph in graphs]
    with located(match.file):
        for (_, _, blobs), *nodes in zip(layers, *takers, strict=True):
            # One reading of a blob's data and diff serves all the nets.
            arrays: dict[tuple[int, Shape], tuple[HostArray, HostArray | None]] = {}
            for node in filter(None, nodes):
                for index, blob in enumerate(matching_params(node, len(blobs))):
                    if (key := (index, blob.shape)) not in arrays:
                        arrays[key] = _read_with_diff(match.file, node, index, blobs[index])
                    data, diff = arrays[key]
                    match.copies.append((blob, data))
                    if diff is not None:
                        match.diffs.append((blob, diff))
                if node.layer.keeps_saved_shapes:
                    match.fork_shapes.append((node, dict(enumerate(map(read_shape, blobs)))))
    return match


def _read_with_diff(
    file: str, node: Node, index: int, saved: BlobProto
) -> tuple[HostArray, HostArray | None]:
    data, diff = read_param(node, index, saved), read_diff(saved)
    if diff.size == data.size:
        return data, diff.reshape(data.shape)
    if diff.size:  # Nothing needs a diff, so a bad one is no reason to refuse the weights.
        glog.warning(
            f"{file}: blob {index} of layer {node.name!r} has {data.size} values but a diff of "
            f"{diff.size}, which is not loaded."
        )
    return data, None


def _match_hdf5(graphs: Sequence[Graph], path: AnyPath) -> Match:
    with hdf5.open_hdf5(path, holding=Kind.WEIGHTS) as file:
        layers = [(name, group, hdf5.dataset_names(group)) for name, group in layer_groups(file)]
        match = Match(os.fsdecode(path), [name for name, _, saved in layers if saved])
        for graph in graphs:
            owned = owned_blobs(graph)
            nodes = match_by_name(graph, [(name, len(saved)) for name, _, saved in layers])
            for (_, group, saved), node in zip(layers, nodes, strict=True):
                if not node:
                    continue
                blobs = node.layer.blobs
                if len(saved) > len(blobs):
                    raise _wrong_count(node, len(saved))
                for index, blob in enumerate(blobs):
                    if str(index) in saved:
                        match.copies.append((blob, _read_dataset(node, index, group)))
                    elif id(blob) in owned:  # A shared one is stored under its owner alone.
                        raise _wrong_count(node, len(saved))
    return match


def _read_dataset(node: Node, index: int, group: hdf5.Group) -> HostArray:
    needed = node.layer.blobs[index].shape
    with _matching(f"blob {index} of layer {node.name!r}"):
        saved = hdf5.shape_of(group, str(index), WeightsError)
        shape = saved if _is_same_vector(node, saved, needed) else needed
        return hdf5.read_blob(group, str(index), shape).reshape(needed)


def _is_same_vector(node: Node, saved: Shape, needed: Shape) -> bool:
    """Whether only axes of length 1 differ, and not as in a matrix (1, N) that is transposed."""
    saved_lengths, lengths = ([n for n in shape if n != 1] for shape in (saved, needed))
    is_per_channel = min(len(saved), len(needed)) <= 1 or node.layer.has_channel_vectors
    return is_per_channel and len(lengths) <= 1 and saved_lengths == lengths


def owned_blobs(graph: Graph) -> set[int]:
    return {id(parameter.blob) for parameter in graph.parameters.learnable}


def _hint(saved: Shape, needed: Shape) -> str:
    are_filters = len(saved) == len(needed) == 4 and (saved[0], *saved[2:]) == (
        needed[0],
        *needed[2:],
    )
    if are_filters and {saved[1], needed[1]} == {1, 3}:
        kind = "grey" if saved[1] == 1 else "colour"
        return f"They may be for {kind} images: see convert_imageset's -gray. {_RENAME_HINT}"
    return _RENAME_HINT


@contextmanager
def _matching(place: str, hint: str = _RENAME_HINT) -> Iterator[None]:
    try:
        yield
    except WeightsError as error:
        raise WeightsError(f"{place}: {error} {hint}") from None


def _wrong_count(node: Node, saved: int) -> WeightsError:
    needed = len(node.layer.blobs)
    hints = (hint for *counts, hint in node.layer.fork_hints if counts == [saved, needed])
    return WeightsError(
        f"layer {node.name!r} has {saved} blobs, but this net needs {needed}. "
        + next(hints, _RENAME_HINT)
    )


def _pairs(graph: Graph, owner: Graph) -> Iterator[tuple[str, Blob, Blob]]:
    """Each parameter that has a counterpart in `owner`, with a description of its place."""
    nodes = match_by_name(graph, [(other.name, len(other.layer.blobs)) for other in owner.nodes])
    for other, node in zip(owner.nodes, nodes, strict=True):
        theirs = other.layer.blobs
        if node:
            for index, blob in enumerate(matching_params(node, len(theirs))):
                yield f"blob {index} of layer {node.name!r}", blob, theirs[index]
