"""Writes old net and solver files again in the current format."""

from pathlib import Path

from caffe_facade.errors import DefinitionError, located
from caffe_facade.formats.definitions import Upgrade, read_caffemodel, upgrade_net, upgrade_solver
from caffe_facade.formats.files import write_bytes
from caffe_facade.formats.prototxt import format_text, read_text_message
from caffe_facade.proto.caffe_pb2 import NetParameter, SolverParameter
from caffe_facade.util import glog


def upgrade_net_file(source: Path, target: Path, binary: bool) -> None:
    net = read_caffemodel(source) if binary else read_text_message(source, NetParameter)
    with located(str(source)):
        upgrade = upgrade_net(net, keep_shapeless_inputs=False)
    _log(upgrade, source)
    write_bytes(target, net.SerializeToString() if binary else format_text(net))
    glog.info(f"Wrote upgraded NetParameter {'binary' if binary else 'text'} proto to {target}")
    if upgrade.losses:
        raise DefinitionError(f"{target} is not all of {source}: {'; '.join(upgrade.losses)}.")


def upgrade_solver_file(source: Path, target: Path) -> None:
    solver = read_text_message(source, SolverParameter)
    with located(str(source)):
        _log(upgrade_solver(solver), source)
    write_bytes(target, format_text(solver))
    glog.info(f"Wrote upgraded SolverParameter text proto to {target}")


def _log(upgrade: Upgrade, source: Path) -> None:
    for form in upgrade.forms:
        glog.info(f"Successfully upgraded file specified using deprecated {form}")
    if not upgrade.forms:
        glog.info(f"File already in latest proto format: {source}")
