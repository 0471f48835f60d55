"""Convert a folder of class folders, or a list of image files and labels, to a database."""

import os
import re
from argparse import Action, ArgumentParser, Namespace
from dataclasses import fields, replace
from pathlib import Path

from caffe_facade.cli.flags import add_backend_flag, add_flag, add_switch, whole
from caffe_facade.errors import UsageError
from caffe_facade.tools.folder_set import Split, convert_folder
from caffe_facade.tools.imageset import Conversion, convert_imageset

_FOLDER_FLAGS = "labels", "test_fraction", "test_db", "seed"
_FORMS = "Give FOLDER DB for a folder of class folders, or ROOT/ LIST DB for a list."


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] FOLDER DB\n       %(prog)s [FLAGS] ROOT/ LIST DB"
    # With nargs="?", argparse would not look for the third argument beyond a flag.
    add_list_flags(parser).required = False
    parser.epilog = (
        "FOLDER has a folder of images for each class. They are shuffled, unless -noshuffle is "
        "given. The flags marked FOLDER are only for that form."
    )
    help = "the classes' names: read if the file exists, else written (default: labels.txt by DB)"
    add_flag(parser, "labels", f"FOLDER: {help}", type=Path)
    help = "FOLDER: the share of each class to store in -test_db, such as 0.2"
    add_flag(parser, "test_fraction", help, type=float)
    add_flag(parser, "test_db", "FOLDER: a second database to create, for testing", type=Path)
    add_flag(parser, "seed", "FOLDER: chooses the order and the split (default: 0)", type=whole)


def add_list_flags(parser: ArgumentParser) -> Action:
    """Those that convert_annoset takes too. Returns the last argument."""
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
    return parser.add_argument("database", type=Path, help="the folder to create")


def run(flags: Namespace) -> None:
    options = Conversion(*(getattr(flags, field.name) for field in fields(Conversion)))
    if flags.database is None:
        # The flag is off by default, as for a list, but a folder is shuffled unless told not to be.
        is_stated = any(re.fullmatch(r"--?(no)?shuffle(=.*)?", word) for word in flags.command_line)
        _run_on_folder(flags, replace(options, shuffle=flags.shuffle or not is_stated))
    elif given := [name for name in _FOLDER_FLAGS if getattr(flags, name) is not None]:
        raise UsageError(f"-{given[0]} is for a folder of class folders, not for a list. {_FORMS}")
    else:
        convert_imageset(flags.root, flags.list, flags.database, options)


def _run_on_folder(flags: Namespace, options: Conversion) -> None:
    folder, database, fraction = Path(flags.root), flags.list, flags.test_fraction
    for path in folder, database:
        if os.path.isfile(path):
            raise UsageError(f"{path} is a file, so an argument seems to be missing. {_FORMS}")
    if (fraction is None) != (flags.test_db is None):
        raise UsageError("Give both -test_fraction and -test_db, or neither.")
    if fraction is not None and not 0 < fraction < 1:
        raise UsageError(f"-test_fraction is {fraction:g}, but must be between 0 and 1.")
    split = Split(flags.test_db, fraction) if fraction else None
    labels = flags.labels or database.parent / "labels.txt"
    convert_folder(folder, database, labels, split, flags.seed or 0, options)
