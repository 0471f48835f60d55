"""Writes a net's weights to a file."""

import os
from collections import Counter
from typing import BinaryIO

from caffe_facade.errors import WeightsError
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import blob_pieces, blobs_fit
from caffe_facade.formats.files import AnyPath, new_file
from caffe_facade.formats.hdf5 import group_name
from caffe_facade.formats.wire import Pieces, as_field
from caffe_facade.net.graph import Graph
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter
from caffe_facade.util import glog


def fits_protobuf(graph: Graph, with_diffs: bool = False) -> bool:
    """Whether the net makes a caffemodel that protobuf can read, judged by sizes alone."""
    counts = [blob.count * (1 + with_diffs) for node in graph.nodes for blob in node.layer.blobs]
    definition = NetParameter(name=graph.name, layer=[node.spec for node in graph.nodes])
    return blobs_fit(counts, besides=definition.ByteSize())


def save_weights(graph: Graph, path: AnyPath, as_hdf5: bool = False) -> None:
    """Weights that are too large for protobuf go under the same name as HDF5."""
    name = os.fsdecode(path)
    if is_too_large := not (as_hdf5 or fits_protobuf(graph)):
        glog.warning(
            f"The weights are over protobuf's limit of 2 GB, so {name} is written "
            "in the HDF5 format. It loads as any other weights file does."
        )
    with new_file(path) as stream:
        if as_hdf5 or is_too_large:
            write_hdf5_weights(graph, stream, name, link_shared=is_too_large)
        else:
            write_caffemodel(graph, stream)


def write_caffemodel(graph: Graph, stream: BinaryIO, with_diffs: bool = False) -> None:
    graph.faults.check()
    stream.write(NetParameter(name=graph.name).SerializeToString())
    for node in graph.nodes:
        layer: Pieces = [node.spec.SerializeToString()]
        for index, blob in enumerate(node.layer.blobs):
            data = blob.values.peek().reshape(node.saved_shapes.get(index, blob.shape))
            diff = blob.grads.peek() if with_diffs else None
            layer += as_field(LayerParameter.BLOBS_FIELD_NUMBER, blob_pieces(data, diff))
        stream.writelines(as_field(NetParameter.LAYER_FIELD_NUMBER, layer))


def require_hdf5_names(graph: Graph) -> None:
    for name, count in Counter(node.name for node in graph.nodes if node.layer.blobs).items():
        if not name or count > 1:
            raise WeightsError(
                f"in HDF5, each layer with weights needs a name of its own, and {name!r} is not."
            )


def write_hdf5_weights(
    graph: Graph, stream: BinaryIO, name: str, with_diffs: bool = False, link_shared: bool = False
) -> None:
    """A shared parameter's data is stored once, under the layer that owns it.

    With `link_shared` the other layers name it too, so that a net with only those still loads it.
    """
    graph.faults.check()
    with hdf5.writing_hdf5(stream, "w", name) as file:
        require_hdf5_names(graph)
        file.create_group("data")
        for node in graph.nodes:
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
