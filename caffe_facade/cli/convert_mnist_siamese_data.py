"""Convert MNIST's files to a database of random pairs, for a siamese net."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_backend_flag, add_mnist_arguments
from caffe_facade.tools.mnist import convert_mnist_pairs


def add_flags(parser: ArgumentParser) -> None:
    add_backend_flag(parser, "leveldb")
    add_mnist_arguments(parser)


def run(flags: Namespace) -> None:
    convert_mnist_pairs(flags.images, flags.labels, flags.database, flags.backend)
