"""Draw a net as a graph."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag
from caffe_facade.draw import draw_net_to_file
from caffe_facade.formats.definitions import read_net
from caffe_facade.proto.caffe_pb2 import Phase


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="the net's prototxt")
    parser.add_argument("output", help="a .png, .svg, .pdf or other picture, or a .dot file")
    add_flag(parser, "rankdir", "the direction: LR (the default), RL, TB or BT", default="LR")
    add_flag(parser, "phase", "default: ALL", choices=[*Phase.keys(), "ALL"], default="ALL")
    add_flag(parser, "display_lrm", "show learning rate multipliers", action="store_true")


def run(flags: Namespace) -> None:
    phase = None if flags.phase == "ALL" else Phase.Value(flags.phase)
    draw_net_to_file(read_net(flags.model), flags.output, flags.rankdir, phase, flags.display_lrm)
    print(f"Drew the net to {flags.output}")
