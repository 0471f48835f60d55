"""Finds the layers that chosen blobs depend on, in a definition that need not be buildable."""

from collections.abc import Collection, Sequence

from caffe_facade.errors import UsageError
from caffe_facade.formats.names import suggestion
from caffe_facade.proto.caffe_pb2 import LayerParameter


def memory_owners(layers: Sequence[LayerParameter]) -> dict[str, str]:
    """For each blob, the first that has its memory. A layer in place changes all that share it."""
    owners: dict[str, str] = {}
    for layer in layers:
        is_one_to_one = len(layer.bottom) == len(layer.top) == 1
        shares = layer.type in ("Flatten", "Reshape", "Split") or (
            layer.type in ("Concat", "Slice") and is_one_to_one
        )
        for bottom in layer.bottom:
            owners.setdefault(bottom, bottom)
        for top in layer.top:
            owners.setdefault(top, owners[layer.bottom[0]] if shares and layer.bottom else top)
    return owners


def overwritten(layer: LayerParameter, owners: dict[str, str]) -> set[str]:
    """The owners of the memory in which a layer works in place."""
    return {owners[top] for top in layer.top if top in layer.bottom}


def needed_for(outputs: Sequence[str], layers: Sequence[LayerParameter]) -> list[LayerParameter]:
    """A blob stands for its last value, after all the layers that work on it in place."""
    tops = {top for layer in layers for top in layer.top}
    if unknown := [name for name in outputs if name not in tops]:
        name = unknown[0]
        named = [list(layer.top) for layer in layers if layer.name == name and layer.top]
        hint = (
            f"That is a layer, with the tops {named[0]}." if named else suggestion(str(name), tops)
        )
        raise UsageError(f"it has no blob {name!r} to be an output. {hint}".rstrip())
    owners, needed, kept = memory_owners(layers), set(outputs), []
    memory = {owners[name] for name in needed}
    for layer in reversed(layers):
        if needed.intersection(layer.top) or memory & overwritten(layer, owners):
            needed.update(layer.bottom)
            memory.update(owners[name] for name in layer.bottom)
            kept.append(_only_tops(layer, needed) if layer.type == "Input" else layer)
    return kept[::-1]


def _only_tops(inputs: LayerParameter, needed: set[str]) -> LayerParameter:
    shapes, is_shared = inputs.input_param.shape, len(inputs.input_param.shape) != len(inputs.top)
    for position in reversed(range(len(inputs.top))):
        if inputs.top[position] not in needed:
            del inputs.top[position]
            if not is_shared:
                del shapes[position]
    return inputs


def advice_to_stop(layers: Sequence[LayerParameter], refused: Collection[tuple[str, str]]) -> str:
    """A line that names the outputs which leave the refused layers out, if there are any.

    Those layers are given by name and type.
    """
    lost: set[str] = set()
    ends: list[str] = []
    read = {bottom for layer in layers for bottom in layer.bottom if bottom not in layer.top}
    for layer in layers:
        if (layer.name, layer.type) in refused or lost.intersection(layer.bottom):
            lost.update(layer.top)
            ends += layer.bottom
        else:
            ends += [top for top in layer.top if top not in read]
    computed = {top for layer in layers if layer.bottom for top in layer.top} - lost
    names = ",".join(name for name in dict.fromkeys(ends) if name in computed)
    return names and f"\nTo stop before them, give -outputs {names} (in Python, a list as outputs)."
