"""Write an old caffemodel in the current format."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_upgrade_arguments
from caffe_facade.tools.upgrade_files import upgrade_net_file


def add_flags(parser: ArgumentParser) -> None:
    add_upgrade_arguments(parser)


def run(flags: Namespace) -> None:
    upgrade_net_file(flags.source, flags.target, binary=True)
