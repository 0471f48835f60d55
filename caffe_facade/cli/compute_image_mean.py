"""Average the images of a database, for mean_file or mean_value."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from caffe_facade.cli.flags import add_backend_flag
from caffe_facade.tools.image_mean import compute_image_mean


def add_flags(parser: ArgumentParser) -> None:
    add_backend_flag(parser, "lmdb")
    parser.add_argument("database", help="the images")
    # With nargs="?", a flag between the two names would leave the second one over.
    output = parser.add_argument("output", metavar="[output]", type=Path, help="the file to write")
    output.required = False


def run(flags: Namespace) -> None:
    compute_image_mean(flags.database, flags.backend, flags.output)
