"""The steps of a fold, from the original files to the new ones."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from caffe_facade.deploy.comparison import TOLERANCE, check_tolerance, require_agreement
from caffe_facade.deploy.reading import Shapes, build_deploy_net, check_target, read_definition
from caffe_facade.errors import ExportError, FileError
from caffe_facade.folding.comparison import PEER, compare
from caffe_facade.folding.report import Report
from caffe_facade.folding.rewriting import NewLayer, Rewriting
from caffe_facade.folding.writing import caffemodel, prototxt, publish_both, staged
from caffe_facade.formats.definitions import read_net
from caffe_facade.formats.files import AnyPath
from caffe_facade.net.net import Net
from caffe_facade.proto.caffe_pb2 import TEST, LayerParameter


def fold(
    model: AnyPath,
    weights: AnyPath | None,
    output: AnyPath,
    input_shape: Sequence[int] | Shapes | None = None,
    *,
    outputs: Iterable[str] | None = None,
    check: bool = True,
    tolerance: float = TOLERANCE,
    level: int = 0,
    stages: Iterable[str] = (),
) -> Report:
    """Write OUTPUT.prototxt and OUTPUT.caffemodel, with BatchNorm and Scale folded and no Dropout.

    If this raises, neither has been written. `input_shape` is the first input's shape, or maps
    inputs' names to theirs. `outputs` names the blobs to stop at. With `check`, the new files must
    agree with the old, to `tolerance` of an output's largest value.
    """
    check_tolerance(tolerance)
    targets, source = _targets(os.fsdecode(output), model, weights), os.fsdecode(model)
    stated, chosen = read_definition(model, level, stages, outputs)
    original = build_deploy_net(stated, source, weights, input_shape, chosen, "folded", _objection)
    rewriting = Rewriting(original)
    layers = rewriting.layers
    if all(layer.spec.type == "Input" for layer in layers):
        raise ExportError(f"{source}: it computes no output.")
    with (
        staged(targets[0], [prototxt(layers, stated, model)]) as new_model,
        staged(targets[1], caffemodel(layers, stated.name)) as new_weights,
    ):
        differences = []
        if check:
            folded = _read_back(new_model, new_weights, layers, targets[0])
            differences = compare(original.net, folded, original.outputs)
            require_agreement(differences, tolerance, PEER)
        publish_both([new_model, new_weights], targets)
    return Report(targets, rewriting.removed, rewriting.remarks, differences)


def _objection(spec: LayerParameter) -> str | None:
    return "running it would replace its file. Remove it." if spec.type == "HDF5Output" else None


def _targets(prefix: str, *sources: AnyPath | None) -> list[Path]:
    if os.path.basename(prefix) in ("", ".", ".."):
        raise FileError(f"The output is {prefix!r}, but must begin two files' names, as out/net.")
    targets = [Path(f"{prefix}.prototxt"), Path(f"{prefix}.caffemodel")]
    for target in targets:
        check_target(target, *sources)
        if os.path.exists(target) and not os.path.isfile(target):
            raise FileError(f"Cannot write {target}: it is not a plain file.")
    return targets


def _read_back(model: Path, weights: Path, layers: Sequence[NewLayer], target: Path) -> Net:
    """As the fork that the original is for would read the files."""
    definition = read_net(model)
    for spec, layer in zip(definition.layer, layers, strict=True):
        spec.fork = layer.spec.fork
    definition.state.phase = TEST
    return build_deploy_net(definition, str(target), weights).net
