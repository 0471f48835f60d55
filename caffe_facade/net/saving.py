"""Writes a net's weights to a file."""

import os
from collections import Counter

from caffe_facade import glog
from caffe_facade.errors import WeightsError
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import blobs_fit, write_blob
from caffe_facade.formats.files import AnyPath, write_bytes
from caffe_facade.formats.hdf5_weights import group_name
from caffe_facade.net.graph import Graph
from caffe_facade.proto.caffe_pb2 import NetParameter


def fits_protobuf(graph: Graph, with_diffs: bool = False) -> bool:
    """Whether the net makes a caffemodel that protobuf can read, judged by sizes alone."""
    counts = [blob.count * (1 + with_diffs) for node in graph.nodes for blob in node.layer.blobs]
    definition = NetParameter(name=graph.name, layer=[node.spec for node in graph.nodes])
    return blobs_fit(counts, besides=definition.ByteSize())


def save_weights(graph: Graph, path: AnyPath, with_diffs: bool = False) -> None:
    """Weights that are too large for protobuf go under the same name as HDF5."""
    if not fits_protobuf(graph, with_diffs):
        glog.warning(
            f"The weights are over protobuf's limit of 2 GB, so {os.fsdecode(path)} is written "
            "in the HDF5 format. It loads as any other weights file does."
        )
        save_weights_hdf5(graph, path, with_diffs, link_shared=True)
        return
    graph.faults.check()
    saved = NetParameter(name=graph.name)
    for node in graph.nodes:
        layer = saved.layer.add()
        layer.CopyFrom(node.spec)
        for index, blob in enumerate(node.layer.blobs):
            shape = node.saved_shapes.get(index, blob.shape)
            diff = blob.grads.peek() if with_diffs else None
            write_blob(layer.blobs.add(), blob.values.peek().reshape(shape), diff)
    write_bytes(path, saved.SerializeToString())


def save_weights_hdf5(
    graph: Graph, path: AnyPath, with_diffs: bool = False, *, link_shared: bool = False
) -> None:
    """A shared parameter's data is stored once, under the layer that owns it.

    With `link_shared` the other layers name it too, so that a net with only those still loads it.
    """
    graph.faults.check()
    names = Counter(node.name for node in graph.nodes if node.layer.blobs)
    with hdf5.new_hdf5(path) as file:
        file.create_group("data")
        for node in graph.nodes:
            if node.layer.blobs and (not node.name or names[node.name] > 1):
                raise WeightsError(
                    f"each layer with weights needs a name of its own, and {node.name!r} is not."
                )
            file.require_group(f"data/{group_name(node.name)}")
            if with_diffs:
                diffs = file.require_group(f"diff/{group_name(node.name)}")
                for index, blob in enumerate(node.layer.blobs):
                    diffs[str(index)] = blob.grads.peek()
        for parameter in graph.parameters.learnable:
            (owner, place), *sharers = parameter.uses
            stored = file.create_dataset(
                f"data/{group_name(owner.name)}/{place}", data=parameter.blob.values.peek()
            )
            for node, index in sharers if link_shared else ():
                blob = node.layer.blobs[index]
                is_alike = blob.shape == stored.shape
                file[f"data/{group_name(node.name)}/{index}"] = (
                    stored if is_alike else blob.values.peek()
                )
