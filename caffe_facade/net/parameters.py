"""The blobs that a solver updates, each shared one counted once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from caffe_facade.blob.blob import Blob, name_blob
from caffe_facade.blob.lists import hold_in_net
from caffe_facade.blob.storage import Storage
from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.net.node import Node
from caffe_facade.proto.caffe_pb2 import ParamSpec


@dataclass
class Parameter:
    blob: Blob
    options: ParamSpec
    owner: str
    uses: list[tuple[Node, int]] = field(default_factory=list)  # As which blob of which layers.


class ParameterTable:
    def __init__(self) -> None:
        self.learnable: list[Parameter] = []
        self._by_name: dict[str, Parameter] = {}

    def add_layer(self, node: Node) -> None:
        specs, blobs = node.spec.param, node.layer.blobs
        if len(specs) > len(blobs):
            raise DefinitionError(f"it has {len(specs)} `param` entries for {len(blobs)} blobs.")
        hold_in_net(blobs)
        for index, blob in enumerate(blobs):
            name_blob(blob, f"parameter {index} of {node.name!r}")
            options = ParamSpec()
            if index < len(specs):
                options.CopyFrom(specs[index])
            if options.name in self._by_name:
                _share(self._by_name[options.name], blob, options)
                self._by_name[options.name].uses.append((node, index))
                continue
            self.learnable.append(Parameter(blob, options, node.name, [(node, index)]))
            if options.name:
                self._by_name[options.name] = self.learnable[-1]


def distinct(parameters: Sequence[Parameter]) -> dict[int, Parameter]:
    """By index. Of those tied by assignment, the one that was given stands for all, as in Caffe."""
    tied: dict[Storage, list[int]] = {}
    for index, parameter in enumerate(parameters):
        tied.setdefault(parameter.blob.grads.storage, []).append(index)
    found = dict(enumerate(parameters))
    for indices in (group for group in tied.values() if len(group) > 1):
        given, *others = sorted(indices, key=lambda index: parameters[index].blob.grads.is_assigned)
        uses = [use for index in others for use in found.pop(index).uses]
        found[given] = replace(found[given], uses=found[given].uses + uses)
    return found


def _share(first: Parameter, blob: Blob, options: ParamSpec) -> None:
    what = f"it shares the parameter {options.name!r} with layer {first.owner!r}"
    by_count = options.share_mode == options.PERMISSIVE
    if blob.count != first.blob.count or not (by_count or blob.shape == first.blob.shape):
        raise ShapeError(f"{what}, but needs shape {blob.shape}, not {first.blob.shape}.")
    for multiplier in ("lr_mult", "decay_mult"):
        if options.HasField(multiplier):
            ours, theirs = getattr(options, multiplier), getattr(first.options, multiplier)
            if first.options.HasField(multiplier) and ours != theirs:
                raise DefinitionError(f"{what}, but its {multiplier} is {ours:g}, not {theirs:g}.")
            setattr(first.options, multiplier, ours)
    blob.values.share(first.blob.values)
    blob.grads.share(first.blob.grads)
