"""Builds the net that is to be written in another form, on the CPU and with its weights."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from caffe_facade.deploy.pruning import advice_to_stop, needed_for
from caffe_facade.errors import ExportError, FileError, UsageError, located
from caffe_facade.formats.definitions import UNKNOWN_SHAPE, input_layer, upgrade_net
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.prototxt import parse_text, read_text
from caffe_facade.formats.unknown_fields import blanked, without_unknown_fields
from caffe_facade.layer_types import layer_type_list
from caffe_facade.layer_types.registry import layer_class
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
    stated, chosen = read_definition(model, level, stages, outputs)
    source = os.fsdecode(model)
    return build_deploy_net(stated, source, weights, input_shape, chosen, goal, objection)


def read_definition(
    model: AnyPath, level: int, stages: Iterable[str], outputs: Iterable[str] | None
) -> tuple[NetParameter, list[str]]:
    """The net in the form that its file has, with its state set, and the outputs as a list.

    Fields that the schema lacks are no error in a layer that the outputs do not need. Nor are they
    in a layer of an unknown type, which is refused for that if it is needed.
    """
    source, text, chosen = os.fsdecode(model), read_text(model), _names(outputs or ())
    if level and abs(level) >= 2**31:
        raise UsageError(f"The level is {level!r}, but must be a 32-bit integer.")
    state, types = NetState(phase=TEST, level=level, stage=_names(stages)), set(layer_type_list())

    def parsed(text: str) -> NetParameter:
        net = parse_text(text, NetParameter, source)
        net.state.MergeFrom(state)
        return net

    known_text, unknown = without_unknown_fields(text, NetParameter.DESCRIPTOR)
    faults = [(layer, field) for field, layer, complaint in unknown if layer and complaint]
    needed = {layer.layer_name for layer, _ in faults}
    if faults and chosen:
        draft = parsed(known_text)
        with located(source):
            upgrade_net(draft)
            needed = {layer.name for layer in needed_for(chosen, active_layers(draft))}
    spans = [
        field.span
        for layer, field in faults
        if layer.layer_name not in needed
        or (layer.name == "layer" and set(layer.values("type")) - types)
    ]
    return parsed(blanked(text, spans)), chosen


def build_deploy_net(
    stated: NetParameter,
    source: str,
    weights: AnyPath | None,
    input_shape: Sequence[int] | Shapes | None = None,
    chosen: Sequence[str] = (),
    goal: str = "built",
    objection: Objection = lambda spec: None,
) -> DeployNet:
    """As `read_deploy_net`, from what `read_definition` has returned."""
    if not isinstance(input_shape, Mapping):
        input_shape = {} if input_shape is None else {"": input_shape}
    whole = NetParameter()
    whole.CopyFrom(stated)
    with located(source):
        upgrade_net(whole)
    choose_forks(whole, [] if weights is None else [weights])
    with located(source):
        layers = active_layers(whole)
        used = {*chosen, *(bottom for layer in layers for bottom in layer.bottom)}
        layers = active = [_as_input(s, used) if s.type == "MemoryData" else s for s in layers]
        inputs = [top for layer in layers if layer.type == "Input" for top in layer.top]
        if chosen:
            layers = needed_for(chosen, layers)
        refuse([(spec, why) for spec in layers if (why := objection(spec))], layers, goal)
        _set_shapes([layer for layer in layers if layer.type == "Input"], input_shape, inputs)
    definition = NetParameter(name=whole.name, layer=layers, state=whole.state)
    net = net_from(definition, source).cpu()
    # Weights for the layers that were left out are then no cause for a warning.
    executor_of(net).graph.defined_names.update(layer.name for layer in whole.layer)
    if weights is not None and (related := _related_tops(net, layers, active)):
        larger = build_deploy_net(stated, source, weights, input_shape, [*chosen, *related])
        _copy_params(larger.net, net)
    elif weights is not None:
        net.copy_from(weights)
    elif net.params:
        glog.warning("No weights are given, so the model has the values that the prototxt sets.")
    return DeployNet(net, definition, list(chosen) or net.outputs)


def _related_tops(
    net: Net, kept: Sequence[LayerParameter], layers: Sequence[LayerParameter]
) -> list[str]:
    """Those of the layers left out that bear on which saved weights the kept ones get.

    Layers with one name take theirs in turn, and a shared parameter may be saved under any user.
    """
    weighted = [node.spec for node in executor_of(net).graph.nodes if node.layer.blobs]
    names = {spec.name for spec in weighted}
    shared = {entry.name for spec in weighted for entry in spec.param if entry.name}
    made = {top for spec in kept for top in spec.top}
    return [
        top
        for spec in layers
        if spec.name in names or any(entry.name in shared for entry in spec.param)
        if (kind := layer_class(spec.type)) and spec.bottom and not kind.is_loss
        for top in spec.top
        if top not in made
    ]


def _copy_params(larger: Net, net: Net) -> None:
    """`larger` has all the layers of `net`, in the same order."""
    sources = iter(executor_of(larger).graph.nodes)
    for node in filter(lambda node: node.layer.blobs, executor_of(net).graph.nodes):
        twin = next(n for n in sources if n.layer.blobs and n.top_names == node.top_names)
        for blob, loaded in zip(node.layer.blobs, twin.layer.blobs, strict=True):
            blob.data[...] = loaded.data


def refuse(
    problems: Sequence[tuple[LayerParameter, str]], layers: Sequence[LayerParameter], goal: str
) -> None:
    """If there are any, name them all in one error, which says how to do without them."""
    if problems:
        lines = "".join(f"\n  layer {spec.name!r} ({spec.type}): {why}" for spec, why in problems)
        advice = advice_to_stop(layers, {(spec.name, spec.type) for spec, _ in problems})
        raise ExportError(f"these layers cannot be {goal}:{lines}{advice}")


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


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


def _set_shapes(layers: Sequence[LayerParameter], shapes: Shapes, inputs: list[str]) -> None:
    """`inputs` are all that the file has, of which the outputs may need only some."""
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
