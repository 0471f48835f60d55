"""Show the properties of GPUs."""

from argparse import ArgumentParser, Namespace

from caffe_facade.backends.cuda.device import open_device
from caffe_facade.cli.flags import add_gpu_flag, chosen_gpus
from caffe_facade.util import glog


def add_flags(parser: ArgumentParser) -> None:
    add_gpu_flag(parser, "all")


def run(flags: Namespace) -> None:
    flags.gpu = flags.gpu or "all"
    glog.info(f"Querying GPUs {flags.gpu}")
    for index in chosen_gpus(flags) or ():
        for heading, value in open_device(index).properties().items():
            glog.info(f"{heading + ':':31}{value}")
