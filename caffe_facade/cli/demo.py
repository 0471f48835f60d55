"""Train LeNet on a bundled sample of Fashion-MNIST."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from caffe_facade.cli.flags import add_flag, add_gpu_flag, chosen_gpus, positive
from caffe_facade.demo import run_demo


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "output", "a new or empty folder (default: caffe-demo)", type=Path)
    add_flag(parser, "iterations", "how long to train (default: 2000)", type=positive)
    add_gpu_flag(parser, "0 if there is a GPU, or else none")


def run(flags: Namespace) -> None:
    print(run_demo(flags.output, flags.iterations, chosen_gpus(flags)))
