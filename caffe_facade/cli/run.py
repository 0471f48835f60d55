"""Run a Python script with `caffe` bound to this package, whatever it puts on sys.path."""

from argparse import REMAINDER, ArgumentParser, Namespace

from caffe_facade.checkout_shims import run_script


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("script", help="the script's file")
    parser.add_argument("arguments", nargs=REMAINDER, help="the script's own arguments")


def run(flags: Namespace) -> None:
    run_script(flags.script, flags.arguments)
