"""Writes a net's weights to a file."""

from collections import Counter

from caffe_facade.errors import WeightsError
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import blobs_fit, write_blob
from caffe_facade.formats.files import AnyPath, write_bytes
from caffe_facade.net.graph import Graph
from caffe_facade.net.weights import owned_blobs
from caffe_facade.proto.caffe_pb2 import NetParameter


def fits_protobuf(graph: Graph, with_diffs: bool = False) -> bool:
    """Whether the net makes a caffemodel that protobuf can read, judged by sizes alone."""
    counts = [blob.count * (1 + with_diffs) for node in graph.nodes for blob in node.layer.blobs]
    definition = NetParameter(name=graph.name, layer=[node.spec for node in graph.nodes])
    return blobs_fit(counts, besides=definition.ByteSize())


def save_weights(graph: Graph, path: AnyPath, with_diffs: bool = False) -> None:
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


def save_weights_hdf5(graph: Graph, path: AnyPath, with_diffs: bool = False) -> None:
    """A shared parameter's data is stored once, under the layer that owns it."""
    graph.faults.check()
    owned = owned_blobs(graph)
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
