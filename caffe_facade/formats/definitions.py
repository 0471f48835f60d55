"""Net and solver definitions, from files or a script's messages, brought to their current form."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from caffe_facade.errors import DefinitionError, UsageError, WeightsError, located
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.messages import read_binary_message
from caffe_facade.formats.old_layers import upgrade_layers
from caffe_facade.formats.prototxt import read_text_message
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter
from caffe_facade.util import glog

UNKNOWN_SHAPE = (-1,)  # A net can be drawn with it, but not built until it is replaced.
_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


@dataclass
class Upgrade:
    """The old forms that a definition used, and what could not be carried over."""

    forms: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)


Definition = TypeVar("Definition", NetParameter, SolverParameter)


def read_net(path: AnyPath) -> NetParameter:
    net = read_text_message(path, NetParameter)
    with located(os.fsdecode(path)):
        upgrade_net(net)
    return net


def read_caffemodel(path: AnyPath) -> NetParameter:
    """The file with its settings, which only a stock file's can be trusted to be."""
    net = read_binary_message(path, NetParameter, "a caffemodel", WeightsError)
    if not net.layer and not net.layers:
        raise WeightsError(f"{os.fsdecode(path)}: it holds no layers, so it is not a caffemodel.")
    return net


def read_solver(path: AnyPath) -> SolverParameter:
    solver = read_text_message(path, SolverParameter)
    with located(os.fsdecode(path)):
        upgrade_solver(solver)
    return solver


def upgrade_solver(solver: SolverParameter) -> Upgrade:
    if not solver.HasField("solver_type"):
        return Upgrade()
    if solver.HasField("type"):
        raise DefinitionError("give type or solver_type, not both.")
    solver.type = _SOLVER_TYPES[solver.solver_type]
    solver.ClearField("solver_type")
    return Upgrade(["'solver_type' field (enum)"])


def upgrade_net(net: NetParameter, keep_shapeless_inputs: bool = True) -> Upgrade:
    """Caffe drops an `input` that has no shape. One that is kept has `UNKNOWN_SHAPE`."""
    upgrade = Upgrade()
    _upgrade_layers(net, upgrade)
    for loss in upgrade.losses:
        glog.warning(f"In the V0 format, {loss}")
    if net.input:
        upgrade.forms.append("input fields")
        _replace_input_fields(net, keep_shapeless_inputs)
    # Old files list BatchNorm's three statistics as parameters, which a solver must not update.
    statistics = [
        spec
        for layer in net.layer
        if layer.type == "BatchNorm" and len(layer.param) == 3
        for spec in layer.param
    ]
    if statistics:
        upgrade.forms.append("batch norm params")
    for spec in statistics:
        spec.lr_mult = spec.decay_mult = 0
    return upgrade


def _upgrade_layers(net: NetParameter, upgrade: Upgrade) -> None:
    if not net.layers:
        return
    if net.layer:
        raise DefinitionError(
            f"it mixes `layer` entries ({net.layer[0].name!r} is the first) with `layers` entries, "
            "which are an older format. Write them all as `layer`, with the type in quotes."
        )
    if any(entry.HasField("layer") for entry in net.layers):
        upgrade.forms.append("V0LayerParameter")
    upgrade.forms.append("V1LayerParameter")
    for layer in upgrade_layers(net.layers, upgrade.losses):
        net.layer.add().CopyFrom(layer)
    net.ClearField("layers")


def _replace_input_fields(net: NetParameter, keep_shapeless: bool) -> None:
    dims, count = net.input_dim, len(net.input)
    shapes = [list(shape.dim) for shape in net.input_shape]
    shapes = shapes or [dims[start : start + 4] for start in range(0, len(dims) - 3, 4)]
    if (dims and not shapes) or 1 < len(shapes) < count:
        raise DefinitionError("each `input` needs one input_shape, or four input_dim values.")
    if len(shapes) > count or len(dims) % 4:
        glog.warning("Each `input` takes one input_shape or four input_dim. The rest are ignored.")
    if shapes:
        net.layer.insert(0, input_layer("input", net.input, shapes[:count]))
    elif keep_shapeless and (needed := _needed_inputs(net)):
        net.layer.insert(0, input_layer("input", needed, [UNKNOWN_SHAPE]))
    for name in ("input", "input_shape", "input_dim"):
        net.ClearField(name)


def _needed_inputs(net: NetParameter) -> list[str]:
    """Those that a layer reads, and that none makes."""
    read = {bottom for layer in net.layer for bottom in layer.bottom}
    made = {top for layer in net.layer for top in layer.top if top not in layer.bottom}
    return [name for name in net.input if name in read and name not in made]


def input_layer(name: str, tops: Iterable[str], shapes: Iterable[Sequence[int]]) -> LayerParameter:
    layer = LayerParameter(name=name, type="Input", top=tops)
    for shape in shapes:
        layer.input_param.shape.add(dim=shape)
    return layer


def given_net(argument: AnyPath | Message) -> tuple[NetParameter, str]:
    """A definition that is ours to change, and what errors should call it."""
    if not isinstance(argument, Message):
        return read_net(argument), os.fsdecode(argument)
    with located(source := "NetParameter"):
        upgrade_net(net := _copied(argument, NetParameter()))
    return net, source


def given_solver(argument: AnyPath | Message) -> tuple[SolverParameter, str]:
    """As `given_net`."""
    if not isinstance(argument, Message):
        return read_solver(argument), os.fsdecode(argument)
    with located(source := "SolverParameter"):
        upgrade_solver(solver := _copied(argument, SolverParameter()))
    return solver, source


def _copied(given: Message, copy: Definition) -> Definition:
    if isinstance(given, type(copy)):
        copy.CopyFrom(given)
    elif given.DESCRIPTOR.name != copy.DESCRIPTOR.name:
        raise UsageError(f"it needs one of those, or a file, but got a {given.DESCRIPTOR.name}.")
    else:
        # From a script's own caffe_pb2, whose fork may number its fields otherwise.
        try:
            text_format.Parse(text_format.MessageToString(given), copy)
        except text_format.ParseError as error:
            raise DefinitionError(f"it is from another fork's schema. {error}") from None
    return copy
