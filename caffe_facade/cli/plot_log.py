"""Plot the loss and accuracy in training logs, or save them as CSV."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag
from caffe_facade.tools.curves import plot_logs


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", help="logs to compare, or a run's parts in order")
    help = "a .png, .svg, .pdf or .csv file; may be repeated (default: LOG.png and LOG.csv)"
    add_flag(parser, "output", help, action="append")


def run(flags: Namespace) -> None:
    outputs = flags.output or [f"{flags.logs[0]}.csv", f"{flags.logs[0]}.png"]
    plot_logs(flags.logs, outputs)
    print(f"Wrote {' and '.join(outputs)}")
