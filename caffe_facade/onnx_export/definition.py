"""Builds the net that is exported: in the TEST phase, on the CPU, with the inputs asked for."""

import operator
import os
from collections.abc import Mapping, Sequence

from caffe_facade.errors import ExportError, UsageError, located
from caffe_facade.formats.definitions import read_net
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.net import Net, net_from
from caffe_facade.net.rewrite import active_layers
from caffe_facade.onnx_export.registry import objection_to
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter, NetState

Shapes = Mapping[str, Sequence[int]]


def build_net(model: AnyPath, state: NetState, shapes: Shapes) -> Net:
    """In `shapes`, "" names the first input."""
    source, definition = os.fsdecode(model), read_net(model)
    definition.state.MergeFrom(state)
    with located(source):
        layers = active_layers(definition)
        used = {bottom for layer in layers for bottom in layer.bottom}
        layers = [_as_input(s, used) if s.type == "MemoryData" else s for s in layers]
        problems = [(spec, reason) for spec in layers if (reason := objection_to(spec))]
        if problems:
            lines = (f"\n  layer {spec.name!r} ({spec.type}): {why}" for spec, why in problems)
            raise ExportError(f"these layers cannot be exported to ONNX:{''.join(lines)}")
        _set_shapes([layer for layer in layers if layer.type == "Input"], shapes)
    definition = NetParameter(name=definition.name, layer=layers, state=definition.state)
    return net_from(definition, source).cpu()


def _as_input(memory: LayerParameter, used: set[str]) -> LayerParameter:
    """Labels that nothing reads are left out."""
    options, layer = memory.memory_data_param, LayerParameter(name=memory.name, type="Input")
    images = [options.batch_size, options.channels, options.height, options.width]
    for top, shape in zip(memory.top, (images, images[:1]), strict=False):
        if shape is images or top in used:
            layer.top.append(top)
            layer.input_param.shape.add(dim=shape)
    return layer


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
            if 0 in shape:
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
