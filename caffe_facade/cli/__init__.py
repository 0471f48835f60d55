"""The `caffe-facade` command. Each module here turns one command's flags into calls."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from caffe_facade import user_code
from caffe_facade.alias import bind_caffe
from caffe_facade.cli import gflags
from caffe_facade.cli.flags import add_flag, add_switch
from caffe_facade.errors import CaffeError
from caffe_facade.net import fork_choice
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
        _add_common_flags(command)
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
            _environment(_variables_for(flags)),
            nullcontext() if flags.handles_signals else partials_removed_on_termination(),
        ):
            if os.environ.get(user_code.PLUGINS_VARIABLE):
                bind_caffe()  # Or a plug-in might import an old checkout that is on PYTHONPATH.
                user_code.load_plugins()
            return flags.run(flags) or 0
    except CaffeError as error:
        print(f"caffe-facade: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:  # NumPy's gives the size.
        print(f"caffe-facade: error: the host is out of memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS


def _add_common_flags(command: argparse.ArgumentParser) -> None:
    help = "a module or .py file that registers layer types. It may be repeated"
    add_flag(command, "plugin", help, action="append", default=[])
    help = f"the fork of Caffe that the net is for: {', '.join(fork_choice.fork_names())}"
    add_flag(command, "fork", help)
    add_switch(command, "forbid_python_layers", "refuse a net that would run Python code")


def _variables_for(flags: argparse.Namespace) -> dict[str, str]:
    """These flags work through variables, so that the processes which we start obey them too."""
    variables = {user_code.BAN_VARIABLE: "0"} if flags.forbid_python_layers else {}
    if flags.fork:
        variables[fork_choice.VARIABLE] = fork_choice.checked_fork(flags.fork, "-fork")
    if flags.plugin:
        earlier = os.environ.get(user_code.PLUGINS_VARIABLE)
        variables[user_code.PLUGINS_VARIABLE] = ",".join(filter(None, [earlier, *flags.plugin]))
    return variables


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
