"""The steps of an export, from the prototxt to the file."""

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from caffe_facade.deploy.axes import Axes
from caffe_facade.deploy.comparison import (
    TOLERANCE,
    Difference,
    Dimensions,
    check_tolerance,
    require_agreement,
)
from caffe_facade.deploy.reading import Shapes, check_target, read_deploy_net, refuse
from caffe_facade.deploy.sizes import free_sizes
from caffe_facade.errors import ExportError, UsageError, located
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.graph import Graph
from caffe_facade.net.net import Net, executor_of
from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import bound_to_size, objection_to
from caffe_facade.onnx_export.report import Report
from caffe_facade.onnx_export.translation import Translation
from caffe_facade.ops.geometry import Shape

if TYPE_CHECKING:
    from caffe_facade.onnx_export.model import Draft

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


def export_onnx(
    model: AnyPath,
    weights: AnyPath | None,
    output: AnyPath,
    input_shape: Sequence[int] | Shapes | None = None,
    *,
    outputs: Iterable[str] | None = None,
    dynamic_size: bool = False,
    check: bool = True,
    tolerance: float = TOLERANCE,
    level: int = 0,
    stages: Iterable[str] = (),
) -> Report:
    """Write a deploy net as an ONNX model. If this raises, nothing has been written.

    `input_shape` is the first input's shape, or maps inputs' names to theirs. `outputs` names the
    blobs to stop at, and `dynamic_size` lets the model take any height and width. With `check`, the
    model must agree with the net in ONNX Runtime, to `tolerance` of an output's largest value.
    """
    _require("onnx")
    if check:
        _load_runtime()
    from caffe_facade.onnx_export.model import drafted

    check_tolerance(tolerance)
    target = Path(os.fsdecode(output))
    check_target(target, model, weights)
    goal = "exported to ONNX"
    net, definition, names = read_deploy_net(
        model, weights, input_shape, level, stages, outputs, goal=goal, objection=objection_to
    )
    graph = executor_of(net).graph
    axes = Axes(graph)
    trials = [axes.stated] + [axes.grown] * (axes.grown != axes.stated)
    if dynamic_size:
        trials += free_sizes(graph, axes)
        with located(graph.source):
            refuse(bound_to_size(graph, axes), definition.layer, f"{goal} with -dynamic_size")
    # Caffe counts an input that nothing reads among the outputs.
    idle = set() if outputs else _untouched_inputs(graph)
    if not (names := [name for name in names if name not in idle]):
        raise ExportError(f"{graph.source}: it computes no output. Name some blobs with -outputs.")
    translation = Translation(graph, axes, names)
    translation.builder.prune(value.label for value in translation.outputs.values())
    with drafted(translation, axes, graph.name or "net", target) as draft:
        differences = _compare(net, translation, trials, draft, tolerance) if check else []
        files = draft.publish()
    ends = (_dimensions(values, axes) for values in (translation.inputs, translation.outputs))
    return Report(files, next(ends), next(ends), differences)


def _untouched_inputs(graph: Graph) -> set[str]:
    return set(graph.inputs).difference(*(node.spec.bottom for node in graph.nodes))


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


def _compare(
    net: Net,
    translation: Translation,
    trials: list[dict[str, Shape]],
    draft: "Draft",
    tolerance: float,
) -> list[Difference]:
    from caffe_facade.onnx_export.comparison import Comparison

    comparison = Comparison(net, translation)
    differences = comparison.run(draft.with_outputs(comparison.needed), trials)
    require_agreement(differences, tolerance, "ONNX Runtime")
    return differences


def _dimensions(values: Mapping[str, Value], axes: Axes) -> dict[str, Dimensions]:
    return {
        value.label.name: tuple(
            axes.names.get((blob, axis), size) or "?" for axis, size in enumerate(value.shape)
        )
        for blob, value in values.items()
    }
