"""List everything that keeps a model or a solver from running. It does not need the data."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_state_flags, comma_list, named_shape
from caffe_facade.errors import UsageError
from caffe_facade.proto.caffe_pb2 import NetState, Phase
from caffe_facade.tools.checking import check_model, check_solver


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "model", "the net's prototxt")
    add_flag(parser, "solver", "in place of -model: a solver's prototxt, with all its nets")
    add_flag(parser, "weights", "a caffemodel to compare with it", default="")
    help = "the shape of an input, or of any blob that has none, as 1,3,224,224 or BLOB=1,3,224,224"
    add_flag(parser, "shape", help, type=named_shape, action="append", default=[])
    add_flag(parser, "phase", "default: each in which the net has its inputs", choices=Phase.keys())
    add_state_flags(parser)


def run(flags: Namespace) -> int:
    if bool(flags.model) == bool(flags.solver):
        raise UsageError("check takes either -model or -solver.")
    if flags.solver and flags.phase:
        raise UsageError("A solver decides its nets' phases, so leave out -phase.")
    state = NetState(phase=flags.phase, level=flags.level, stage=flags.stage)
    if flags.solver:
        findings = check_solver(flags.solver, comma_list(flags.weights), state, dict(flags.shape))
    else:
        weights = [flags.weights] if flags.weights else []
        findings = check_model(flags.model, weights, state, dict(flags.shape))
    print(findings)
    return 1 if findings.count("error") else 0
