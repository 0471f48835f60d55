"""Write a deploy net again as Caffe's files, with BatchNorm and Scale folded and no Dropout."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_deploy_flags, deploy_options
from caffe_facade.folding import fold


def add_flags(parser: ArgumentParser) -> None:
    add_deploy_flags(parser, "the PREFIX of PREFIX.prototxt and PREFIX.caffemodel", "the original")


def run(flags: Namespace) -> None:
    print(fold(flags.model, flags.weights, flags.output, **deploy_options(flags)))
