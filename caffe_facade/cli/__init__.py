"""The `caffe-facade` command. Each module here turns one command's flags into calls."""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from caffe_facade.cli import gflags
from caffe_facade.cli.flags import add_switch
from caffe_facade.errors import CaffeError
from caffe_facade.layer_types.python import python_layers_forbidden
from caffe_facade.solvers.signals import INTERRUPTED_STATUS
from caffe_facade.util.atomic_write import partials_removed_on_termination

_HANDLE_OWN_SIGNALS = "run", "train"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="caffe-facade", description="Caffe for today's machines.")
    gflags.add_version_flag(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{name}")
        if not hasattr(module, "add_flags"):
            continue
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_flags(command)
        add_switch(command, "forbid_python_layers", "refuse a net that would run Python code")
        gflags.add_version_flag(command)
        gflags.add_ignored_flags(name, command)
        command.set_defaults(run=module.run, handles_signals=name in _HANDLE_OWN_SIGNALS)
    arguments = sys.argv[1:] if arguments is None else arguments
    flags = parser.parse_args(gflags.for_argparse(arguments, commands.choices))
    flags.command_line = arguments
    if "run" not in flags:
        parser.print_help(sys.stderr)
        return 2
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper) and (out.errors == "strict" or out.encoding == "ascii"):
        out.reconfigure(errors="backslashreplace")  # A name may be beyond its encoding.
    try:
        with (
            python_layers_forbidden() if flags.forbid_python_layers else nullcontext(),
            nullcontext() if flags.handles_signals else partials_removed_on_termination(),
        ):
            return flags.run(flags) or 0
    except CaffeError as error:
        print(f"caffe-facade: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:  # NumPy's gives the size.
        print(f"caffe-facade: error: the host is out of memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
