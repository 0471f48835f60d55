"""Checks a net's definition, in the phases that it is meant for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from caffe_facade import user_code
from caffe_facade.errors import CaffeError, UsageError, located
from caffe_facade.formats.definitions import Definition, upgrade_net
from caffe_facade.formats.outline import outline
from caffe_facade.formats.prototxt import parse_text, read_text
from caffe_facade.formats.unknown_fields import without_unknown_fields
from caffe_facade.layer_types.registry import layer_class
from caffe_facade.net.fork_choice import choose_forks
from caffe_facade.net.rewrite import active_layers
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, NetState
from caffe_facade.tools.checking.findings import Findings
from caffe_facade.tools.checking.saved import SavedWeights
from caffe_facade.tools.checking.walk import Walk
from caffe_facade.util import glog

Layers = list[LayerParameter]


def check_model(
    model: str, weights: Sequence[str], state: NetState, shapes: Mapping[str, Shape]
) -> Findings:
    """`shapes` stand in for those that cannot be known. "" names the first input.

    If `state` has no phase, the net is checked in each phase in which it has its inputs.
    """
    text = read_text(model)
    findings = Findings(model, outline(text))
    saved = SavedWeights(weights, findings)
    if (definition := read_leniently(text, NetParameter, findings)) is not None:
        definition.state.MergeFrom(state)
        require_blobs(shapes, [definition], model)
        check_net(definition, findings, saved, shapes)
        saved.report_unmatched({layer.name for layer in definition.layer})
    return findings


def read_leniently(text: str, kind: type[Definition], findings: Findings) -> Definition | None:
    """Unknown fields are reported and left out. Returns None if it cannot be read even so."""
    user_code.load_plugins()
    text, unknown = without_unknown_fields(text, kind.DESCRIPTOR)
    for entry, _, complaint in unknown:
        if complaint:
            findings.add("error", complaint, entry.line)
    try:
        definition = parse_text(text, kind, findings.model)
        if isinstance(definition, NetParameter):
            with located(findings.model):
                upgrade_net(definition)
    except CaffeError as error:
        findings.add_located("error", str(error))
        return None
    return definition


def require_blobs(shapes: Mapping[str, Shape], nets: Sequence[NetParameter], file: str) -> None:
    tops = {top for net in nets for layer in net.layer for top in layer.top}
    if strangers := shapes.keys() - {"", *tops}:
        raise UsageError(f"-shape names {min(strangers)!r}, but {file} has no such blob.")


def check_net(
    definition: NetParameter, findings: Findings, saved: SavedWeights, shapes: Mapping[str, Shape]
) -> None:
    try:
        with located(findings.model):
            choose_forks(definition, saved.paths)
            nets = _in_each_phase(definition)
    except CaffeError as error:
        findings.add_located("error", str(error))
        return
    if not any(nets):
        findings.add("error", "it defines no layers in this phase, level and stage.")
    with only_warnings():
        for layers in nets:
            Walk(findings, saved, shapes).run(layers)


def _in_each_phase(definition: NetParameter) -> Sequence[Layers]:
    if definition.state.HasField("phase"):
        return [active_layers(definition)]
    definition.state.phase = TEST
    test = active_layers(definition)
    definition.state.phase = TRAIN
    train = active_layers(definition)
    # A net that is fed by hand in TEST is for deployment, whatever is left in it from training.
    if {layer.type for layer in test if not layer.bottom} == {"Input"}:
        return [test]
    rules = [rule for layer in definition.layer for rule in (*layer.include, *layer.exclude)]
    if not any(rule.HasField("phase") for rule in rules):
        return [train if any(map(_is_loss, train)) else test]
    pairs = (test, train), (train, test)
    return [net for net, other in pairs if not _lacks_inputs(net, other)] or [test, train]


def _is_loss(layer: LayerParameter) -> bool:
    kind = layer_class(layer.type)
    return any(layer.loss_weight) or bool(kind and kind.is_loss)


def _lacks_inputs(net: Layers, other: Layers) -> bool:
    """Whether the file is for the other phase alone, which has sources with no counterpart here."""

    def sources(layers: Layers) -> set[str]:
        return {top for layer in layers if not layer.bottom for top in layer.top}

    made = {top for layer in net for top in layer.top if top not in layer.bottom}
    wanted = {bottom for layer in net for bottom in layer.bottom} - made
    has_own = any(not layer.bottom and (layer.include or layer.exclude) for layer in net)
    return not sources(net) or (not has_own and not wanted.isdisjoint(sources(other)))


@contextmanager
def only_warnings() -> Iterator[None]:
    before = dict(glog.settings)
    glog.init_log(1)
    try:
        yield
    finally:
        glog.settings.clear()
        glog.settings.update(before)
