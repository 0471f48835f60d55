"""Lists everything that keeps a model from running, without needing its data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from caffe_facade.errors import CaffeError, UsageError, located
from caffe_facade.formats.definitions import upgrade_net
from caffe_facade.formats.outline import outline
from caffe_facade.formats.prototxt import parse_text, read_text
from caffe_facade.formats.unknown_fields import without_unknown_fields
from caffe_facade.net.rewrite import active_layers
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, NetState
from caffe_facade.tools.checking.findings import Findings
from caffe_facade.tools.checking.saved import SavedWeights
from caffe_facade.tools.checking.walk import Walk
from caffe_facade.util import glog


def check_model(
    model: str, weights: str | None, state: NetState, shapes: Mapping[str, Shape]
) -> Findings:
    """`shapes` stand in for those that cannot be known. "" names the first input.

    If `state` has no phase, that is TEST, and TRAIN too for a net that reads its own data.
    """
    text = read_text(model)
    findings = Findings(model, outline(text))
    saved = SavedWeights(weights, findings)
    text, unknown = without_unknown_fields(text, NetParameter.DESCRIPTOR)
    for entry, _, complaint in unknown:
        if complaint:
            findings.add("error", complaint, entry.line)
    try:
        definition = parse_text(text, NetParameter, model)
        with located(model):
            upgrade_net(definition)
            definition.state.MergeFrom(state)
            nets = _in_each_phase(definition)
    except CaffeError as error:
        findings.add_located("error", str(error))
        return findings
    if not any(nets):
        findings.add("error", "it defines no layers in this phase, level and stage.")
    tops = {top for layer in definition.layer for top in layer.top}
    if strangers := shapes.keys() - {"", *tops}:
        raise UsageError(f"-shape names {min(strangers)!r}, but {model} has no such blob.")
    with _only_warnings():
        for layers in nets:
            Walk(findings, saved, shapes).run(layers)
    saved.report_unmatched({layer.name for layer in definition.layer})
    return findings


def _in_each_phase(definition: NetParameter) -> Sequence[list[LayerParameter]]:
    rules = [rule for layer in definition.layer for rule in (*layer.include, *layer.exclude)]
    if definition.state.HasField("phase") or not any(rule.HasField("phase") for rule in rules):
        return [active_layers(definition)]
    nets = []
    for phase in TEST, TRAIN:
        definition.state.phase = phase
        nets.append(active_layers(definition))
    # A net that is fed by hand in TEST is for deployment, whatever is left in it from training.
    if {layer.type for layer in nets[0] if not layer.bottom} == {"Input"}:
        return nets[:1]
    # A file for training alone has no input in the other phase.
    return [layers for layers in nets if any(not layer.bottom for layer in layers)] or nets


@contextmanager
def _only_warnings() -> Iterator[None]:
    before = dict(glog.settings)
    glog.init_log(1)
    try:
        yield
    finally:
        glog.settings.clear()
        glog.settings.update(before)
