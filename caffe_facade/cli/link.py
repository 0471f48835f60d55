"""Write launchers such as build/tools/caffe, for shell scripts that call a Caffe checkout."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from caffe_facade.checkout_shims import write_launchers


def add_flags(parser: ArgumentParser) -> None:
    help = "a project's root, to get build/...; or a folder named build or tools"
    parser.add_argument("folder", type=Path, help=help)


def run(flags: Namespace) -> None:
    for path in write_launchers(flags.folder):
        print(path)
