"""The steps of an export, from the prototxt to the folder."""

import importlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from caffe_facade.deploy.comparison import (
    TOLERANCE,
    Difference,
    check_tolerance,
    require_agreement,
)
from caffe_facade.deploy.reading import Shapes, read_deploy_net
from caffe_facade.errors import UsageError
from caffe_facade.formats.files import AnyPath
from caffe_facade.torch_export.folder import SOURCE, WEIGHTS, check_folder, drafted
from caffe_facade.torch_export.registry import objection_to
from caffe_facade.torch_export.report import Report
from caffe_facade.torch_export.source import model_source
from caffe_facade.torch_export.translation import Translation

_GOAL = "exported to PyTorch (to end the net before them, name its last blobs in -outputs)"


def export_torch(
    model: AnyPath,
    weights: AnyPath | None,
    output: AnyPath,
    input_shape: Sequence[int] | Shapes | None = None,
    *,
    check: bool = True,
    tolerance: float = TOLERANCE,
    level: int = 0,
    stages: Iterable[str] = (),
    outputs: Iterable[str] | None = None,
) -> Report:
    """Write a deploy net to a folder, as a PyTorch module in model.py and model.safetensors.

    `input_shape` is the first input's shape, or maps inputs' names to theirs. `outputs` names the
    blobs to return, in place of the net's own. With `check`, the module must agree with the net,
    to `tolerance` of an output's largest value. If this raises, nothing has been written.
    """
    _require("safetensors", "")
    if check:
        _require("torch", " Or skip the comparison, which is all that needs it (-nocheck).")
    check_tolerance(tolerance)
    if not os.fsdecode(output):
        raise UsageError("The output is empty, but must name a folder.")
    folder = Path(os.fsdecode(output))
    check_folder(folder)
    deployed = read_deploy_net(
        model, weights, input_shape, level, stages, outputs, goal=_GOAL, objection=objection_to
    )
    translation = Translation(deployed)
    origins = [Path(os.fsdecode(path)).name for path in (model, weights) if path is not None]
    source, differences = model_source(translation, origins), list[Difference]()
    with drafted(folder, source, translation.attributes.weights) as draft:
        if check:
            from caffe_facade.torch_export.comparison import Comparison

            differences = Comparison(deployed.net, translation, draft / SOURCE).run()
            require_agreement(differences, tolerance, "PyTorch")
    files = [folder / SOURCE, folder / WEIGHTS]
    return Report(files, translation.inputs, translation.outputs, differences)


def _require(package: str, alternative: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError:
        raise UsageError(
            f"Exporting to PyTorch needs {package}: pip install 'caffe_facade[torch]'.{alternative}"
        ) from None
