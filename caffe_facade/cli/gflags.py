"""What gflags allows and argparse does not: glog's flags, and flags before the command."""

import re
from collections.abc import Collection, Sequence

from caffe_facade import glog

# All that glog takes. Those that `glog` does not look at are accepted, and do nothing.
_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr", "stop_logging_if_full_disk")
_VALUED = ("minloglevel", "log_dir", "stderrthreshold", "logbufsecs", "logbuflevel", "v", "vmodule")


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
    return last.startswith("-") and "=" not in last and last.lstrip("-") not in ("h", "help")
