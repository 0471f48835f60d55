"""The attributes of the nn.Module that is being written: its layers, and their weights."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from caffe_facade.blob.storage import Storage
from caffe_facade.torch_export.names import MODULE_ATTRIBUTES, Namespace
from caffe_facade.torch_export.syntax import call, quoted
from caffe_facade.util import glog


@dataclass(frozen=True)
class Weight:
    """An entry of a layer's state_dict. Layers that share a parameter have the same `sources`."""

    values: NDArray[Any]
    sources: tuple[Storage, ...] = ()
    is_buffer: bool = False
    is_frozen: bool = False


class Attributes:
    """`statements` are those of __init__, and `weights` is the state_dict."""

    def __init__(self, layer_names: Iterable[str]) -> None:
        self.statements: list[str] = []
        self.weights: dict[str, NDArray[Any]] = {}
        self._names = Namespace(layer_names, MODULE_ATTRIBUTES, "layer")
        self._twins: dict[Hashable, str] = {}
        self._owners: dict[Storage, tuple[str, Weight]] = {}

    def add(self, layer: str, constructor: str, weights: Mapping[str, Weight]) -> str:
        """Returns the attribute's name."""
        name = self._names.take(layer)
        if name != re.sub(r"[-/. ]", "_", layer):
            self.statements.append(f"# The layer {quoted(layer)}.")
        self.weights |= {f"{name}.{field}": weight.values for field, weight in weights.items()}
        if any(weight.sources for weight in weights.values()):
            # Only as one module do two layers still share buffers after a move to another device.
            key = constructor, *((field, weight.sources) for field, weight in weights.items())
            if (twin := self._twins.setdefault(key, name)) != name:
                self.statements.append(f"self.{name} = self.{twin}")
                return name
        self.statements.append(f"self.{name} = {constructor}")
        self._freeze(name, weights)
        taken = [field for field, w in weights.items() if self._owners.keys() & set(w.sources)]
        if copied := [field for field in taken if not self._share(name, field, weights[field])]:
            glog.warning(
                f"Layer {layer!r} shares statistics with a layer that is not just like it. In "
                f"PyTorch it has its own {' and '.join(copied)}, which training will move apart."
            )
        for field, weight in weights.items():
            for source in weight.sources:
                self._owners.setdefault(source, (f"{name}.{field}", weight))
        return name

    def _freeze(self, name: str, weights: Mapping[str, Weight]) -> None:
        learned = [field for field, weight in weights.items() if not weight.is_buffer]
        frozen = [f"{name}.{field}" for field in learned if weights[field].is_frozen]
        for part in [name] if frozen and len(frozen) == len(learned) else frozen:
            self.statements.append(f"self.{part}.requires_grad_(False)")

    def _share(self, name: str, field: str, weight: Weight) -> bool:
        """Returns whether it could."""
        if weight.is_buffer:
            return False
        owner, first = self._owners[weight.sources[0]]
        if first.is_buffer:
            return False
        if weight.values.shape == first.values.shape:
            self.statements.append(f"self.{name}.{field} = self.{owner}")
            return True
        holder, _, last = f"{name}.{field}".rpartition(".")
        self.statements.append(
            call("share_reshaped", f"self.{holder}", quoted(last), f"self.{owner}")
        )
        del self.weights[f"{name}.{field}"]
        self.weights[f"{holder}.parametrizations.{last}.original"] = first.values
        return True
