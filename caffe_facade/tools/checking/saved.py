"""Compares a weights file with the layers that a check meets."""

import copy
from collections import defaultdict, deque
from collections.abc import Sequence

from caffe_facade.errors import CaffeError, WeightsError
from caffe_facade.formats import hdf5
from caffe_facade.formats.blobs import read_shape, write_blob
from caffe_facade.formats.caffemodel import read_weights
from caffe_facade.formats.hdf5 import layer_groups
from caffe_facade.formats.names import saved_spellings
from caffe_facade.formats.sniff import Kind
from caffe_facade.net.node import Node
from caffe_facade.net.weights import matching_params, read_param
from caffe_facade.proto.caffe_pb2 import BlobProto, LayerParameter
from caffe_facade.tools.checking.findings import Findings

_Blobs = dict[int, BlobProto]
# The types that surely have weights, for when a layer cannot be built to ask it.
_CONVOLUTIONS = ("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
_WEIGHTED = (*_CONVOLUTIONS, "InnerProduct", "BatchNorm", "BN", "PReLU", "Embed", "LSTM", "RNN")


class SavedWeights:
    def __init__(self, paths: Sequence[str], findings: Findings) -> None:
        """Where several files have a layer, the last wins."""
        self.paths, self._path, self.findings = paths, ",".join(paths), findings
        self._layers: dict[str, _Blobs] | None = None
        self._namesakes: defaultdict[str, deque[_Blobs]] = defaultdict(deque)  # Not yet met.
        self._also_bare: set[str] = set()  # The names of saved layers with no blobs.
        self._is_hdf5 = False
        self._met: set[str] = set()
        self._needed: set[str] = set()
        try:
            layers: dict[str, _Blobs] = {}
            for path in paths:
                is_hdf5 = hdf5.is_hdf5(path)
                self._is_hdf5 |= is_hdf5
                layers |= _read_hdf5(path) if is_hdf5 else self._read_caffemodel(path)
            self._layers = layers if paths else None
        except CaffeError as error:
            findings.add_located("error", str(error))

    def reporting_to(self, findings: Findings) -> "SavedWeights":
        """For one of a solver's nets. The layers that it meets count as met here too."""
        other = copy.copy(self)
        other.findings = findings
        return other

    def input_channels(self, convolution: LayerParameter) -> int | None:
        weights = (self._layers or {}).get(convolution.name, {}).get(0)
        shape = read_shape(weights) if weights else ()
        return shape[1] * convolution.convolution_param.group if len(shape) == 4 else None

    def compare(self, node: Node, shared: set[int]) -> None:
        """`shared` are the indices of the parameters that an earlier layer owns."""
        blobs = self._find(node.spec, needed=len(node.layer.blobs) > len(shared))
        if blobs is None:
            return
        try:  # An HDF5 file holds a shared parameter only under its owner.
            count = len(
                matching_params(node, len(blobs.keys() | (shared if self._is_hdf5 else ())))
            )
        except WeightsError as error:
            self.findings.add_at("error", f"{self._path}: {error}", node.spec)
            return
        for index, blob in blobs.items():
            try:
                if index >= count:
                    raise WeightsError(f"layer {node.name!r} has no blob {index}.")
                read_param(node, index, blob)
            except WeightsError as error:
                self.findings.add_at("error", f"{self._path}: {error}", node.spec)

    def compare_unbuilt(self, spec: LayerParameter) -> None:
        """Without the bottom's shape, the definition still says how many outputs there are."""
        blobs = self._find(spec, needed=spec.type in _WEIGHTED and not _names_params(spec))
        if not blobs or 0 not in blobs:
            return
        shape = read_shape(blobs[0])
        if spec.type == "Convolution":
            needed, found = spec.convolution_param.num_output, shape[:1]
            count = 1 + spec.convolution_param.bias_term
        elif spec.type == "InnerProduct":
            options = spec.inner_product_param
            needed, found = options.num_output, shape[-1:] if options.transpose else shape[-2:-1]
            count = 1 + options.bias_term
        else:
            return
        place = f"{self._path}: layer {spec.name!r} has"
        if found != (needed,):
            message = f"{place} weights of shape {shape}, but its num_output is {needed}."
            self.findings.add_at("error", message, spec)
        if len(blobs) != count and not (self._is_hdf5 and _names_params(spec)):
            message = f"{place} {len(blobs)} blobs, but this net needs {count}."
            self.findings.add_at("error", message, spec)

    def report_unmatched(self, defined: set[str]) -> None:
        """`defined` names the layers of every phase, level and stage."""
        if self._layers is None:
            return
        known = {spelling for name in defined for spelling in saved_spellings(name)}
        held = {name: blobs for name, blobs in self._layers.items() if blobs}
        for name, blobs in held.items():
            if name not in known:
                shapes = ", ".join(str(read_shape(blob)) for blob in blobs.values())
                message = f"no layer is named {name!r}, so its weights are not used: {shapes}."
                self.findings.add_located("warning", f"{self._path}: {message}")
        if self._needed and self._met.isdisjoint(held):
            message = f"{self._path} has weights for none of the layers of {self.findings.model}."
            self.findings.add_located("error", message)

    def _find(self, spec: LayerParameter, needed: bool) -> _Blobs | None:
        if self._layers is None:
            return None
        name = next((n for n in saved_spellings(spec.name) if n in self._layers), spec.name)
        self._met.add(name)
        self._needed.update([name] * needed)
        if needed and name not in self._layers:
            message = (
                f"layer {spec.name!r} ({spec.type}) has no weights in {self._path}, "
                "so it would run with its initial values."
            )
            self.findings.add_at("warning", message, spec)
        if needed and self._namesakes[name]:
            return self._namesakes[name].popleft()
        return None if not needed and name in self._also_bare else self._layers.get(name)

    def _read_caffemodel(self, path: str) -> dict[str, _Blobs]:
        """Of the layers with one name, the first with weights stands."""
        layers: dict[str, _Blobs] = {}
        for name, _, saved in read_weights(path):
            blobs = dict(enumerate(saved))
            if name not in layers:
                self._namesakes.pop(name, None)  # Those of an earlier file.
            layers[name] = layers.get(name) or blobs
            if blobs:
                self._namesakes[name].append(blobs)
            else:
                self._also_bare.add(name)
        return layers


def _names_params(spec: LayerParameter) -> bool:
    return any(entry.name for entry in spec.param)


def _read_hdf5(path: str) -> dict[str, _Blobs]:
    layers: dict[str, _Blobs] = {}
    with hdf5.open_hdf5(path, holding=Kind.WEIGHTS) as file:
        for name, group in layer_groups(file):
            blobs = layers[name] = {}
            for index in filter(str.isdecimal, hdf5.dataset_names(group)):
                blob = blobs[int(index)] = BlobProto()
                write_blob(blob, hdf5.read_stored(group, index))
    return layers
