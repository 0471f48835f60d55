"""Convert MNIST's image and label files, plain or gzipped, to a database."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_backend_flag, add_mnist_arguments
from caffe_facade.tools.mnist import convert_mnist


def add_flags(parser: ArgumentParser) -> None:
    add_backend_flag(parser, "lmdb")
    add_mnist_arguments(parser)


def run(flags: Namespace) -> None:
    convert_mnist(flags.images, flags.labels, flags.database, flags.backend)
