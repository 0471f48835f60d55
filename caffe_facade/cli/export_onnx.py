"""Write a deploy net as an ONNX model, and compare the two in ONNX Runtime."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_deploy_flags, add_switch, deploy_options
from caffe_facade.onnx_export.export import export_onnx


def add_flags(parser: ArgumentParser) -> None:
    add_deploy_flags(parser, "the .onnx file to write", "ONNX Runtime")
    add_switch(parser, "dynamic_size", "let the model take any height and width")


def run(flags: Namespace) -> None:
    files = flags.model, flags.weights, flags.output
    print(export_onnx(*files, dynamic_size=flags.dynamic_size, **deploy_options(flags)))
