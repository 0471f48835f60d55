"""Convert a list of image files and their boxes to a database, for training SSD."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from caffe_facade.cli import convert_imageset
from caffe_facade.cli.flags import add_flag, add_switch
from caffe_facade.data.ssd.annotations import LABEL_TYPES
from caffe_facade.tools.annoset import AnnotatedConversion, convert_annoset


def add_flags(parser: ArgumentParser) -> None:
    kinds = "classification", "detection"
    help = "with detection, a line's label is a file of boxes (default: classification)"
    add_flag(parser, "anno_type", help, choices=kinds, default="classification")
    help = "the format of those files: VOC's, COCO's or plain text (default: xml)"
    add_flag(parser, "label_type", help, choices=LABEL_TYPES, default="xml")
    add_flag(parser, "label_map_file", "a prototxt with the label of each class name", default="")
    add_switch(parser, "check_label", "fail if the label map repeats a name")
    add_flag(parser, "min_dim", "enlarge images with a shorter side to this", type=int, default=0)
    add_flag(parser, "max_dim", "reduce images with a longer side to this", type=int, default=0)
    convert_imageset.add_list_flags(parser)


def run(flags: Namespace) -> None:
    values = (getattr(flags, field.name) for field in fields(AnnotatedConversion))
    convert_annoset(flags.root, flags.list, flags.database, AnnotatedConversion(*values))
