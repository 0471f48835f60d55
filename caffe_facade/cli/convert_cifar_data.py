"""Convert the binary version of CIFAR-10 to a training and a test database."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from caffe_facade.data.db.databases import BACKENDS
from caffe_facade.tools.cifar import convert_cifar


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the folder of the .bin files")
    parser.add_argument("folder", type=Path, help="the folder to create both databases in")
    parser.add_argument("backend", choices=BACKENDS, help="the kind of database")


def run(flags: Namespace) -> None:
    convert_cifar(flags.source, flags.folder, flags.backend)
