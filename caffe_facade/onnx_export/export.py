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
from caffe_facade.deploy.reading import Shapes, check_target, read_deploy_net
from caffe_facade.errors import UsageError
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.net import Net, executor_of
from caffe_facade.onnx_export.builder import Value
from caffe_facade.onnx_export.registry import objection_to
from caffe_facade.onnx_export.report import Report
from caffe_facade.onnx_export.translation import Translation

if TYPE_CHECKING:
    from caffe_facade.onnx_export.model import Draft

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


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

    check_tolerance(tolerance)
    target = Path(os.fsdecode(output))
    check_target(target, model, weights)
    net = read_deploy_net(
        model, weights, input_shape, level, stages, goal="exported to ONNX", objection=objection_to
    ).net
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


def _compare(
    net: Net, translation: Translation, axes: Axes, draft: "Draft", tolerance: float
) -> list[Difference]:
    from caffe_facade.onnx_export.comparison import Comparison

    comparison = Comparison(net, translation)
    trials = [axes.stated] + [axes.grown] * (axes.grown != axes.stated)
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
