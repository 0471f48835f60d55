"""Builds the net that is to be written in another form, on the CPU and with its weights."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from caffe_facade.errors import ExportError, FileError, UsageError, located
from caffe_facade.formats.definitions import UNKNOWN_SHAPE, input_layer, read_net
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.names import suggestion
from caffe_facade.net.fork_choice import choose_forks
from caffe_facade.net.net import Net, executor_of, net_from
from caffe_facade.net.rewrite import active_layers
from caffe_facade.proto.caffe_pb2 import TEST, LayerParameter, NetParameter, NetState
from caffe_facade.util import glog

Shapes = Mapping[str, Sequence[int]]
Objection = Callable[[LayerParameter], str | None]  # Why a layer rules the net out, if it does.


class DeployNet(NamedTuple):
    net: Net
    definition: NetParameter  # Only the layers that were built, with no automatic splits.
    outputs: list[str]  # The names of blobs. Chosen ones may also be other layers' bottoms.


def read_deploy_net(
    model: AnyPath,
    weights: AnyPath | None,
    input_shape: Sequence[int] | Shapes | None,
    level: int,
    stages: Iterable[str],
    outputs: Iterable[str] | None = None,
    *,
    goal: str,
    objection: Objection,
) -> DeployNet:
    """In the TEST phase. With `outputs`, it has only the layers that those blobs depend on.

    `input_shape` is the first input's, or maps inputs' names to theirs. `goal` completes an
    error's "these layers cannot be".
    """
    if not isinstance(input_shape, Mapping):
        input_shape = {} if input_shape is None else {"": input_shape}
    source, whole = os.fsdecode(model), read_net(model)
    whole.state.MergeFrom(NetState(phase=TEST, level=level, stage=_names(stages)))
    choose_forks(whole, [] if weights is None else [weights])
    with located(source):
        layers, chosen = active_layers(whole), _names(outputs or ())
        used = {bottom for layer in layers for bottom in layer.bottom}
        layers = [_as_input(s, used) if s.type == "MemoryData" else s for s in layers]
        if chosen:
            layers = _needed_for(chosen, layers)
        if problems := [(spec, reason) for spec in layers if (reason := objection(spec))]:
            lines = (f"\n  layer {spec.name!r} ({spec.type}): {why}" for spec, why in problems)
            raise ExportError(f"these layers cannot be {goal}:{''.join(lines)}")
        _set_shapes([layer for layer in layers if layer.type == "Input"], input_shape)
    definition = NetParameter(name=whole.name, layer=layers, state=whole.state)
    net = net_from(definition, source).cpu()
    # Weights for the layers that were left out are then no cause for a warning.
    executor_of(net).graph.defined_names.update(layer.name for layer in whole.layer)
    if weights is not None:
        net.copy_from(weights)
    elif net.params:
        glog.warning("No weights are given, so the model has the values that the prototxt sets.")
    return DeployNet(net, definition, chosen or net.outputs)


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def _needed_for(outputs: Sequence[str], layers: Sequence[LayerParameter]) -> list[LayerParameter]:
    """A blob stands for its last value, after all the layers that work on it in place."""
    tops = {top for layer in layers for top in layer.top}
    if unknown := [name for name in outputs if name not in tops]:
        hint = suggestion(str(unknown[0]), tops)
        raise UsageError(f"it has no blob {unknown[0]!r} to be an output. {hint}".rstrip())
    needed, kept = set(outputs), []
    for layer in reversed(layers):
        if not needed.isdisjoint(layer.top):
            needed.update(layer.bottom)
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


def check_target(target: Path, *sources: AnyPath | None) -> None:
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise FileError(f"Cannot write {target}: it must name a file in a folder that exists.")
    for source in filter(None, sources):
        if os.path.exists(target) and os.path.exists(source) and os.path.samefile(target, source):
            raise UsageError(f"The output {target} is a file that the export reads. Name another.")


def _as_input(memory: LayerParameter, used: set[str]) -> LayerParameter:
    """Labels that nothing reads are left out."""
    options = memory.memory_data_param
    images = [options.batch_size, options.channels, options.height, options.width]
    tops = [*memory.top[:1], *(label for label in memory.top[1:2] if label in used)]
    return input_layer(memory.name, tops, [images, images[:1]][: len(tops)])


def _set_shapes(layers: Sequence[LayerParameter], shapes: Shapes) -> None:
    inputs = [top for layer in layers for top in layer.top]
    named = {name or next(iter(inputs), ""): _checked(shape) for name, shape in shapes.items()}
    if unknown := named.keys() - set(inputs):
        raise UsageError(f"a shape is given for {min(unknown)!r}, but the inputs are {inputs}.")
    for layer in layers:
        stated = [list(shape.dim) for shape in layer.input_param.shape]
        if len(stated) not in (0, 1, len(layer.top)):
            continue  # The layer reports this.
        layer.input_param.ClearField("shape")
        for position, top in enumerate(layer.top):
            shape = named.get(top, stated[position % len(stated)] if stated else [0])
            if 0 in shape or tuple(shape) == UNKNOWN_SHAPE:
                raise UsageError(
                    f"its input {top!r} has no size. Give one, as in -input_shape {top}=1,3,224,224"
                )
            layer.input_param.shape.add(dim=shape)


def _checked(shape: Sequence[int]) -> list[int]:
    try:
        sizes = list(map(operator.index, shape))
    except TypeError:
        sizes = [0]
    if not all(0 < size < 2**31 for size in sizes):
        raise UsageError(f"an input's shape is made of positive integers, not {shape!r}.")
    return sizes
