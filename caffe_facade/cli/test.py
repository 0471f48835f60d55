"""Score a trained net."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_model_flags, use_first_gpu
from caffe_facade.net.average_precision import AP_VERSIONS
from caffe_facade.net.measure import score_net
from caffe_facade.net.net import Net, executor_of
from caffe_facade.proto.caffe_pb2 import TEST
from caffe_facade.runtime import set_precision


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_flag(parser, "weights", "the caffemodel to score", required=True)
    help = "how DetectionEvaluate's table becomes a mean average precision (default: Integral)"
    add_flag(parser, "ap_version", help, choices=AP_VERSIONS, default="Integral")


def run(flags: Namespace) -> None:
    use_first_gpu(flags)
    set_precision(flags.precision)
    net = Net(flags.model, TEST, flags.level or 0, flags.stage, flags.weights)
    score_net(executor_of(net.reuse_memory()), flags.iterations, flags.ap_version)
