"""The steps of an export, from the prototxt to the file."""

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from caffe_facade.errors import ExportError, FileError, UsageError
from caffe_facade.formats.definitions import UNKNOWN_SHAPE, input_layer
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.fork_choice import choose_forks
from caffe_facade.net.net import Net, executor_of
from caffe_facade.onnx_export.axes import Axes
from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.report import Difference, Dimensions, Report
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.proto.caffe_pb2 import TEST, NetState
from caffe_facade.util import glog

if TYPE_CHECKING:
    from caffe_facade.onnx_export.model import Draft

import operator

from caffe_facade.errors import located
from caffe_facade.formats.definitions import read_net
from caffe_facade.net.net import net_from
from caffe_facade.net.rewrite import active_layers
from caffe_facade.onnx_export.registry import objection_to
from caffe_facade.proto.caffe_pb2 import LayerParameter, NetParameter

TOLERANCE = 1e-3
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
Shapes = Mapping[str, Sequence[int]]


def export_onnx(
    model: AnyPath,
    weights: AnyPath | None,
    output: AnyPath,
    input_shape: Sequence[int] | Shapes | None = None,
    *,
    check: bool = True,
    tolerance: float = TOLERANCE,
    level: int = 0,
    stages: Iterable[str] = (),
) -> Report:
    """Write a deploy net as an ONNX model. If this raises, nothing has been written.

    `input_shape` is the first input's shape, or maps inputs' names to theirs. With `check`, the
    model must agree with the net in ONNX Runtime, to `tolerance` of an output's largest value.
    """
    _require("onnx")
    if check:
        _load_runtime()
    from caffe_facade.onnx_export.model import drafted

    if not tolerance >= 0:
        raise UsageError(f"The tolerance is {tolerance}, but must be 0 or more.")
    target = Path(os.fsdecode(output))
    _check_target(target, model, weights)
    if not isinstance(input_shape, Mapping):
        input_shape = {} if input_shape is None else {"": input_shape}
    stages = [stages] if isinstance(stages, str) else stages
    net = build_net(model, NetState(phase=TEST, level=level, stage=stages), input_shape, weights)
    _load(net, weights)
    axes = Axes(executor_of(net).graph)
    translation = Translation(executor_of(net).graph, axes)
    translation.builder.prune(value.label for value in translation.outputs.values())
    with drafted(translation, axes, executor_of(net).graph.name or "net", target) as draft:
        differences = _compare(net, translation, axes, draft, tolerance) if check else []
        files = draft.publish()
    ends = (_dimensions(values, axes) for values in (translation.inputs, translation.outputs))
    return Report(files, next(ends), next(ends), differences)


def _require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UsageError(
            f"Exporting to ONNX needs {package}: pip install 'caffe_facade[onnx]'"
        ) from None


def _load_runtime() -> None:
    """ONNX Runtime reports to its makers by default. Turn that off, unless the user has chosen."""
    # Only the variable stops the uploader, and only if it is set before the first import.
    os.environ[_NO_TELEMETRY] = os.environ.get(_NO_TELEMETRY) or "1"
    onnxruntime = _require("onnxruntime")
    if os.environ[_NO_TELEMETRY] == "1":
        # For a script that has imported it already, and for builds that ignore the variable.
        onnxruntime.disable_telemetry_events()


def _check_target(target: Path, *sources: AnyPath | None) -> None:
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise FileError(f"Cannot write {target}: it must name a file in a folder that exists.")
    for source in filter(None, sources):
        if os.path.exists(target) and os.path.exists(source) and os.path.samefile(target, source):
            raise UsageError(f"The output {target} is a file that the export reads. Name another.")


def _load(net: Net, weights: AnyPath | None) -> None:
    if weights is not None:
        net.copy_from(weights)
    elif net.params:
        glog.warning("No weights are given, so the model has the values that the prototxt sets.")


def _compare(
    net: Net, translation: Translation, axes: Axes, draft: "Draft", tolerance: float
) -> list[Difference]:
    from caffe_facade.onnx_export.comparison import Comparison

    comparison = Comparison(net, translation)
    trials = [axes.stated] + [axes.grown] * (axes.grown != axes.stated)
    differences = comparison.run(draft.with_outputs(comparison.needed), trials)
    if large := [difference for difference in differences if difference.relative > tolerance]:
        lines = "".join(f"\n  {difference}" for difference in large)
        raise ExportError(
            f"ONNX Runtime's results differ from the net's by more than {tolerance:g} of the "
            f"largest value, so nothing was written:{lines}\n"
            "To write the model anyway, raise the tolerance or turn the check off (-nocheck)."
        )
    return differences


def _dimensions(values: Mapping[str, Value], axes: Axes) -> dict[str, Dimensions]:
    return {
        value.label.name: tuple(
            axes.names.get((blob, axis), size) or "?" for axis, size in enumerate(value.shape)
        )
        for blob, value in values.items()
    }


def build_net(
    model: AnyPath, state: NetState, shapes: Shapes, weights: AnyPath | None = None
) -> Net:
    """In `shapes`, "" names the first input."""
    source, definition = os.fsdecode(model), read_net(model)
    definition.state.MergeFrom(state)
    choose_forks(definition, [] if weights is None else [weights])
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
