"""Turns a definition into the layers that run: filtered by the net's state, and with splits."""

from collections import Counter
from collections.abc import Iterator, Sequence

from caffe_facade.errors import DefinitionError
from caffe_facade.formats.names import suggestion
from caffe_facade.formats.unsupported_fields import FieldError
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, NetState, NetStateRule

Producer = tuple[int, int]  # A layer, and one of its tops.


def active_layers(net: NetParameter) -> list[LayerParameter]:
    """Copies of the layers that the net's state admits, each with its phase set."""
    layers = []
    for layer in net.layer:
        if layer.include and layer.exclude:
            raise DefinitionError(f"layer {layer.name!r}: give include or exclude rules, not both.")
        matched = any(_matches(net.state, rule) for rule in layer.include or layer.exclude)
        if matched == bool(layer.include):
            copy = LayerParameter(phase=net.state.phase)
            copy.MergeFrom(layer)
            layers.append(copy)
    return layers


def _matches(state: NetState, rule: NetStateRule) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or rule.min_level <= state.level)
        and (not rule.HasField("max_level") or rule.max_level >= state.level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def with_splits(layers: Sequence[LayerParameter]) -> Iterator[LayerParameter]:
    """Put a Split after each top that has several uses, and rename those uses in place.

    Backward passes overwrite diffs, so every consumer needs a blob of its own.
    """
    producers = _producers_of_bottoms(layers)
    uses = Counter(producer for bottoms in producers for producer in bottoms)
    unused_copies: dict[Producer, Iterator[str]] = {}
    for index, layer in enumerate(layers):
        for position, producer in enumerate(producers[index]):
            if producer in unused_copies:
                layer.bottom[position] = next(unused_copies[producer])
        splits = []
        for position, top in enumerate(layer.top):
            # A stated loss weight is a use too. It moves to the first copy.
            weight = layer.loss_weight[position] if position < len(layer.loss_weight) else 0
            if (copies := uses[index, position] + bool(weight)) < 2:
                continue
            name = f"{top}_{layer.name}_{position}_split"
            split = LayerParameter(name=name, type="Split", bottom=[top], phase=layer.phase)
            split.top.extend(f"{name}_{copy}" for copy in range(copies))
            if weight:
                split.loss_weight.extend([weight] + [0] * (copies - 1))
            unused_copies[index, position] = iter(split.top[bool(weight) :])
            splits.append(split)
        if any(split.loss_weight for split in splits):
            layer.ClearField("loss_weight")
        yield layer
        yield from splits


def _producers_of_bottoms(layers: Sequence[LayerParameter]) -> list[list[Producer]]:
    latest: dict[str, Producer] = {}
    producers = []
    for index, layer in enumerate(layers):
        for bottom in layer.bottom:
            if bottom not in latest:
                recent = ", ".join(map(repr, list(latest)[-6:])) or "none"
                raise FieldError(
                    f"layer {layer.name!r}: unknown bottom blob {bottom!r}. "
                    f"{suggestion(bottom, latest)}No earlier layer makes it in this phase, level "
                    f"and stage (the latest blobs are: {recent}).",
                    layer,
                    ("bottom",),
                    bottom,
                )
        producers.append([latest[bottom] for bottom in layer.bottom])
        latest.update((top, (index, position)) for position, top in enumerate(layer.top))
    return producers
