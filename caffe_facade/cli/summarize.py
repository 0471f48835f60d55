"""List a net's layers, with their shapes, parameters, FLOPs and memory."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_state_flags, named_shape
from caffe_facade.proto.caffe_pb2 import NetState, Phase
from caffe_facade.tools.summary import summarize


def add_flags(parser: ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("prototxt", nargs="?", help="the net")
    model.add_argument("-model", "--model", help="the same, as the other commands take it")
    help = "an input's shape, as 1,3,224,224 or BLOB=1,3,224,224; its data is then not opened"
    add_flag(parser, "shape", help, type=named_shape, action="append", default=[])
    add_flag(parser, "phase", "default: TEST", choices=Phase.keys(), default="TEST")
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    state = NetState(phase=flags.phase, level=flags.level or 0, stage=flags.stage)
    print(summarize(flags.prototxt or flags.model or "", state, dict(flags.shape)))
