"""Write a deploy net as a PyTorch module with its weights, and compare the two."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_state_flags, add_switch, comma_list, named_shape
from caffe_facade.deploy.comparison import TOLERANCE
from caffe_facade.torch_export.export import export_torch


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "model", "the net's deploy prototxt", required=True)
    add_flag(parser, "weights", "its caffemodel")
    add_flag(parser, "output", "the folder for model.py and model.safetensors", required=True)
    help = "an input's shape, as 1,3,224,224 or BLOB=1,3,224,224 (default: the prototxt's)"
    add_flag(parser, "input_shape", help, type=named_shape, action="append", default=[])
    help = "the blobs to return, separated by commas (default: the net's outputs)"
    add_flag(parser, "outputs", help, type=comma_list)
    add_switch(parser, "check", "compare with PyTorch (the default; -nocheck does not)")
    parser.set_defaults(check=True)
    help = f"the greatest difference, relative to an output's largest value (default: {TOLERANCE})"
    add_flag(parser, "tolerance", help, type=float, default=TOLERANCE)
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    report = export_torch(
        flags.model,
        flags.weights,
        flags.output,
        dict(flags.input_shape),
        check=flags.check,
        tolerance=flags.tolerance,
        level=flags.level or 0,
        stages=flags.stage,
        outputs=flags.outputs,
    )
    print(report)
