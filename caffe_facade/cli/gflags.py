"""What gflags allows and argparse does not: glog's flags, shared flags, and any order."""

import re
from argparse import SUPPRESS, ArgumentError, ArgumentParser
from collections.abc import Collection, Sequence
from contextlib import suppress

from caffe_facade import __version__
from caffe_facade.cli.flags import add_flag
from caffe_facade.util import glog

# All that glog takes. Those that `glog` does not look at are accepted, and do nothing.
_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr", "stop_logging_if_full_disk")
_VALUED = ("minloglevel", "log_dir", "stderrthreshold", "logbufsecs", "logbuflevel", "v", "vmodule")
_BARE = ("h", "help", "version")  # Besides switches, these take no value.

# These are one program in Caffe, with one set of flags.
_CAFFE_COMMANDS = ("train", "test", "time", "device_query")
_CAFFE_FLAGS = (
    *("gpu", "solver", "model", "phase", "level", "stage", "snapshot", "weights", "iterations"),
    *("sigint_effect", "sighup_effect"),
)


def add_ignored_flags(command: str, parser: ArgumentParser) -> None:
    """Let each of Caffe's commands take the flags that only the others use."""
    for name in _CAFFE_FLAGS if command in _CAFFE_COMMANDS else ():
        with suppress(ArgumentError):  # The command has this one already.
            add_flag(parser, name, SUPPRESS, dest="ignored")


def add_version_flag(parser: ArgumentParser) -> None:
    """Scripts such as DIGITS look for these very words."""
    line = f"caffe version {__version__}"
    add_flag(parser, "version", "print the version", action="version", version=line)


def for_argparse(arguments: Sequence[str], commands: Collection[str]) -> list[str]:
    """Apply glog's flags, and return the other arguments with the command first."""
    others: list[str] = []
    command: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        flag = re.fullmatch(r"--?(\w+)(?:=(.*))?", argument, re.DOTALL)
        name, value = flag.groups() if flag else ("", None)
        if name in _VALUED:
            glog.settings[name] = next(remaining, "") if value is None else value
        elif name.removeprefix("no") in _SWITCHES:
            glog.settings[name.removeprefix("no")] = value or str(int(name in _SWITCHES))
        elif not command and argument in commands and not _awaits_value(others):
            command = [argument]
            if argument == "run":
                others += remaining  # They are the script's.
        else:
            others.append(argument)
    return command + others


def _awaits_value(arguments: Sequence[str]) -> bool:
    """Whether the last is a flag that takes the next word, as in `-stage test train`."""
    last = arguments[-1] if arguments else ""
    return last.startswith("-") and "=" not in last and last.lstrip("-") not in _BARE
