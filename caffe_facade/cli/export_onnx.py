"""Write a deploy net as an ONNX model, and compare the two in ONNX Runtime."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_state_flags, add_switch, named_shape
from caffe_facade.deploy.comparison import TOLERANCE
from caffe_facade.onnx_export.export import export_onnx


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "model", "the net's deploy prototxt", required=True)
    add_flag(parser, "weights", "its caffemodel")
    add_flag(parser, "output", "the .onnx file to write", required=True)
    help = "an input's shape, as 1,3,224,224 or BLOB=1,3,224,224 (default: the prototxt's)"
    add_flag(parser, "input_shape", help, type=named_shape, action="append", default=[])
    add_switch(parser, "check", "compare with ONNX Runtime (the default; -nocheck does not)")
    parser.set_defaults(check=True)
    help = f"the greatest difference, relative to an output's largest value (default: {TOLERANCE})"
    add_flag(parser, "tolerance", help, type=float, default=TOLERANCE)
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    report = export_onnx(
        flags.model,
        flags.weights,
        flags.output,
        dict(flags.input_shape),
        check=flags.check,
        tolerance=flags.tolerance,
        level=flags.level or 0,
        stages=flags.stage,
    )
    print(report)
