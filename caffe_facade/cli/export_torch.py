"""Write a deploy net as a PyTorch module with its weights, and compare the two."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_deploy_flags, deploy_options
from caffe_facade.torch_export.export import export_torch


def add_flags(parser: ArgumentParser) -> None:
    add_deploy_flags(parser, "the folder for model.py and model.safetensors", "PyTorch")


def run(flags: Namespace) -> None:
    print(export_torch(flags.model, flags.weights, flags.output, **deploy_options(flags)))
