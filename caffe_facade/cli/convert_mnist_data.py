"""Convert MNIST's image and label files, plain or gzipped, to a database."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from caffe_facade.cli.flags import add_flag
from caffe_facade.data.mnist import convert_mnist


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "backend", "the kind of database", choices=["lmdb"], default="lmdb")
    parser.add_argument("images", type=Path, help="an IDX file of images")
    parser.add_argument("labels", type=Path, help="an IDX file of labels")
    parser.add_argument("database", type=Path, help="the folder to create")


def run(flags: Namespace) -> None:
    convert_mnist(flags.images, flags.labels, flags.database)
