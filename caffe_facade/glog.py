"""Log lines in glog's format on standard error, which is what Caffe's log parsers read."""

import os
import sys
import threading
from datetime import datetime

_SEVERITIES = "IWE"


def info(message: str) -> None:
    _write(0, message)


def warning(message: str) -> None:
    _write(1, message)


def error(message: str) -> None:
    _write(2, message)


def _write(level: int, message: str) -> None:
    threshold = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112 (glog's own spelling)
    if (threshold.isdecimal() and level < int(threshold)) or sys.stderr is None:
        return
    caller = sys._getframe(2)
    prefix = (
        f"{_SEVERITIES[level]}{datetime.now():%m%d %H:%M:%S.%f} {threading.get_native_id():5} "
        f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}] "
    )
    # Parsers take every line for a log line, so each gets the prefix and none is blank.
    sys.stderr.write("".join(f"{prefix}{line}\n" for line in message.splitlines() if line.strip()))
    sys.stderr.flush()
