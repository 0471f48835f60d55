"""Checks a solver's options, and each of its nets in the state that it would have."""

from collections.abc import Mapping, Sequence

from caffe_facade.errors import CaffeError, FileError, located
from caffe_facade.formats.definitions import input_layer, upgrade_net, upgrade_solver
from caffe_facade.formats.outline import outline
from caffe_facade.formats.prototxt import read_text
from caffe_facade.formats.sniff import Kind
from caffe_facade.ops.geometry import Shape
from caffe_facade.proto.caffe_pb2 import NetParameter, NetState, SolverParameter
from caffe_facade.solvers import paths
from caffe_facade.solvers.nets import TRAIN_FIELDS, NetSource, net_sources
from caffe_facade.solvers.state import TrainingState
from caffe_facade.tools.checking.findings import Findings
from caffe_facade.tools.checking.nets import (
    check_net,
    only_warnings,
    read_leniently,
    require_blobs,
)
from caffe_facade.tools.checking.saved import SavedWeights


def check_solver(
    solver_file: str, weights: Sequence[str], state: NetState, shapes: Mapping[str, Shape]
) -> Findings:
    """As in `train`, `weights` replace the file's own, and `state` applies to the training net."""
    text = read_text(solver_file, Kind.SOLVER)
    findings = Findings(solver_file, outline(text))
    options = read_leniently(text, SolverParameter, findings)
    if options is None:
        return findings
    options.train_state.MergeFrom(state)
    _check_options(options, findings)
    try:
        sources = net_sources(options)
    except CaffeError as error:
        findings.add("error", str(error))
        return findings
    saved = SavedWeights(weights or paths.weight_files(options, solver_file), findings)
    nets = [net for source in sources if (net := _read_net(source, findings))]
    for definition, its_findings in nets:
        check_net(definition, its_findings, saved.reporting_to(its_findings), shapes)
    if len(nets) == len(sources):
        require_blobs(shapes, [definition for definition, _ in nets], solver_file)
        saved.report_unmatched({layer.name for net, _ in nets for layer in net.layer})
    return findings


def _check_options(options: SolverParameter, findings: Findings) -> None:
    """By making a real solver of them, around a net that needs no data."""
    bare = SolverParameter()
    bare.CopyFrom(options)
    for field in *TRAIN_FIELDS, "test_net", "test_net_param", "test_state", "weights":
        bare.ClearField(field)
    bare.ClearField("random_seed")
    bare.net_param.layer.append(input_layer("input", ["data"], [(1,)]))
    bare.test_interval = max(bare.test_interval, 1)  # That is reported with the nets.
    try:
        with only_warnings():
            with located(findings.model):
                upgrade_solver(bare)
            wants_snapshots, bare.snapshot = bare.snapshot or bare.snapshot_after_train, 0
            state = TrainingState(bare, findings.model)
            with located(findings.model):
                state.schedule.check()
                if wants_snapshots:
                    state.snapshots.check_writable()
    except CaffeError as error:
        findings.add_located("note" if isinstance(error, FileError) else "error", str(error))


def _read_net(source: NetSource, solver: Findings) -> tuple[NetParameter, Findings] | None:
    findings, definition = solver, NetParameter()
    try:
        if isinstance(source.content, str):
            file = paths.find(source.content, solver.model)
            findings = solver.of_other_file(file, outline(text := read_text(file)))
            if (read := read_leniently(text, NetParameter, findings)) is None:
                return None
            definition = read
        else:
            definition.CopyFrom(source.content)
            upgrade_net(definition)
    except CaffeError as error:
        solver.add("error", str(error))
        return None
    source.prepare(definition, solver.model)
    return definition, findings
