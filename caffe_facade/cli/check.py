"""List everything that keeps a model from running. It does not need the data."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_state_flags, named_shape
from caffe_facade.proto.caffe_pb2 import NetState, Phase
from caffe_facade.tools.checking import check_model


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "model", "the net's prototxt", required=True)
    add_flag(parser, "weights", "a caffemodel to compare with it")
    help = "the shape of an input, or of any blob that has none, as 1,3,224,224 or BLOB=1,3,224,224"
    add_flag(parser, "shape", help, type=named_shape, action="append", default=[])
    add_flag(
        parser, "phase", "default: TEST, or both for a net with data layers", choices=Phase.keys()
    )
    add_state_flags(parser)


def run(flags: Namespace) -> int:
    state = NetState(phase=flags.phase, level=flags.level, stage=flags.stage)
    findings = check_model(flags.model, flags.weights, state, dict(flags.shape))
    print(findings)
    return 1 if findings.count("error") else 0
