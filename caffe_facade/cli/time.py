"""Time each layer of a net, forward and backward."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_model_flags, use_first_gpu
from caffe_facade.net import Net
from caffe_facade.net.measure import time_net
from caffe_facade.proto.caffe_pb2 import Phase
from caffe_facade.runtime import set_precision


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_flag(parser, "phase", "default: TRAIN", choices=Phase.keys(), default="TRAIN")


def run(flags: Namespace) -> None:
    use_first_gpu(flags)
    set_precision(flags.precision)
    net = Net(flags.model, Phase.Value(flags.phase), flags.level or 0, flags.stage)
    time_net(net, flags.iterations)
