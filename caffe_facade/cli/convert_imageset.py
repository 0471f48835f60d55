"""Convert a list of image files and labels to a database."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from caffe_facade.cli.flags import add_backend_flag, add_flag, add_switch
from caffe_facade.tools.imageset import Conversion, convert_imageset


def add_flags(parser: ArgumentParser) -> None:
    add_backend_flag(parser, "lmdb")
    add_switch(parser, "gray", "store one channel")
    add_switch(parser, "shuffle", "store the images in random order")
    for side in "height", "width":
        add_flag(parser, f"resize_{side}", f"the {side} to resize to", type=int, default=0)
    add_switch(parser, "check_size", "fail unless all images have one shape")
    add_switch(parser, "encoded", "store image files and not pixels")
    add_flag(parser, "encode_type", "encode each image as this, such as png or jpg", default="")
    parser.add_argument("root", help="what to put before each name, such as images/")
    parser.add_argument("list", type=Path, help="a text file with a name and a label on each line")
    parser.add_argument("database", type=Path, help="the folder to create")


def run(flags: Namespace) -> None:
    options = Conversion(*(getattr(flags, field.name) for field in fields(Conversion)))
    convert_imageset(flags.root, flags.list, flags.database, options)
