"""Bottoms that cannot have a gradient."""

from collections.abc import Sequence

from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Layer


def refuse_gradient(layer: Layer, wanted: Sequence[bool], bottom: int, role: str) -> None:
    """Raise if the net wants a gradient for that bottom. `role` says what it holds."""
    if wanted[bottom]:
        raise DefinitionError(
            f"it has no gradient for its {role}, but {layer.spec.bottom[bottom]!r} asks for one. "
            "Set propagate_down to false for that bottom."
        )
