"""Time each layer of a net, forward and backward."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import (
    add_flag,
    add_model_flags,
    add_switch,
    add_trace_flag,
    use_first_gpu,
)
from caffe_facade.net.measure import time_net
from caffe_facade.net.net import Net, executor_of
from caffe_facade.proto.caffe_pb2 import Phase
from caffe_facade.runtime import set_precision
from caffe_facade.tools.op_table import time_ops
from caffe_facade.util import trace


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_flag(parser, "phase", "default: TRAIN", choices=Phase.keys(), default="TRAIN")
    add_switch(parser, "ops", "list the ops of the fused pass, in place of the layers")
    add_trace_flag(parser)


def run(flags: Namespace) -> None:
    use_first_gpu(flags)
    set_precision(flags.precision)
    net = Net(flags.model, Phase.Value(flags.phase), flags.level or 0, flags.stage)
    with trace.recording_to(flags.trace):
        if flags.ops:
            print(time_ops(executor_of(net), flags.iterations))
        else:
            time_net(executor_of(net), flags.iterations)
