"""What a model's files reveal of the fork that it was written for."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from caffe_facade import user_code
from caffe_facade.errors import CaffeError
from caffe_facade.formats import hdf5
from caffe_facade.formats.caffemodel import read_weights
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.sniff import Kind
from caffe_facade.proto.caffe_pb2 import LayerParameter
from caffe_facade.util.fork_safety import cached_property


class Guess(NamedTuple):
    fork: str
    reason: str  # It follows "as" in the log: "the net has an AutoCrop layer".


class Saved(NamedTuple):
    """A layer in a weights file. HDF5 and the oldest formats do not give its type."""

    type: str
    blob_count: int


class Evidence:
    def __init__(self, layers: Sequence[LayerParameter], weights: Sequence[AnyPath] = ()) -> None:
        """`layers` are those of all phases, so that a solver's nets agree."""
        # A type that the user wrote says nothing of the stock layers around it, whatever its name.
        self.layers = [layer for layer in layers if layer.type not in user_code.registered_types]
        self.types = {layer.type for layer in self.layers}
        self._weights = weights

    @cached_property
    def saved(self) -> dict[str, Saved]:
        """The layers in the weights, by name. This reads the files, so ask it last."""
        layers: dict[str, Saved] = {}
        for path in self._weights:
            with suppress(CaffeError):  # Loading the weights will report it.
                layers |= _saved_layers(path)
        return layers


def _saved_layers(path: AnyPath) -> dict[str, Saved]:
    if not hdf5.is_hdf5(path):
        return {name: Saved(kind, len(blobs)) for name, kind, blobs in read_weights(path)}
    with hdf5.open_hdf5(path, holding=Kind.WEIGHTS) as file:
        groups = hdf5.layer_groups(file)
        return {name: Saved("", len(hdf5.dataset_names(group))) for name, group in groups}
