"""Log lines in glog's format on standard error, which is what Caffe's log parsers read."""

import contextlib
import errno
import functools
import os
import platform
import sys
import threading
from collections.abc import Hashable
from datetime import datetime
from pathlib import Path
from typing import TextIO

_SEVERITIES = "IWE"
settings: dict[str, str] = {}  # From flags and `init_log`. They override the GLOG_ variables.
is_follower = False  # Another rank writes the log, so this one adds only warnings and errors.
_warned_of: set[Hashable] = set()


def init_log(level: int | None = None, to_stderr: bool | None = None) -> None:
    """Drop messages below `level` (0 info, 1 warning, 2 error); `to_stderr` forgoes a log file."""
    if level is not None:
        settings["minloglevel"] = str(int(level))
    if to_stderr is not None:
        settings["logtostderr"] = str(int(to_stderr))


def info(message: str) -> None:
    """Write a line to the log."""
    _write(0, message)


def warning(message: str) -> None:
    _write(1, message)


def warn_once(topic: Hashable, message: str) -> None:
    if topic not in _warned_of:
        _warned_of.add(topic)
        warning(message)


def error(message: str) -> None:
    _write(2, message)


def _setting(name: str) -> str:
    return settings.get(name) or os.environ.get(f"GLOG_{name}", "")


def _write(level: int, message: str) -> None:
    threshold = _setting("minloglevel")
    if level < max(int(threshold) if threshold.isdecimal() else 0, is_follower):
        return
    caller = sys._getframe(2)
    prefix = (
        f"{_SEVERITIES[level]}{datetime.now():%m%d %H:%M:%S.%f} {threading.get_native_id():5} "
        f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}] "
    )
    # Parsers take every line for a log line, so each gets the prefix and none is blank.
    text = "".join(f"{prefix}{line}\n" for line in str(message).splitlines() if line.strip())
    only_stderr = _setting("logtostderr").lower() in ("1", "true", "t", "yes", "y")
    folder = "" if only_stderr else _setting("log_dir")
    for stream in filter(None, (sys.stderr, _log_file(folder) if folder else None)):
        _try_to_write(stream, text)


def _try_to_write(stream: TextIO, text: str) -> None:
    """A log must not end a run: Ctrl-C kills `tee` before the snapshot is announced."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as failure:
        # A full disk may recover. A dead pipe or terminal would fail the progress bar and the exit.
        if failure.errno in (errno.EPIPE, errno.EIO):
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


@functools.cache
def _log_file(folder: str) -> TextIO | None:
    """Named as glog names it, and with its `caffe.INFO` link to the newest one."""
    user = os.environ.get("USER") or os.environ.get("USERNAME") or "invalid-user"
    started = f"{datetime.now():%Y%m%d-%H%M%S}.{os.getpid()}"
    path, link = (
        Path(folder, f"caffe.{platform.node()}.{user}.log.INFO.{started}"),
        Path(folder, "caffe.INFO"),
    )
    try:
        stream = path.open("a", encoding="utf-8")
    except OSError as refusal:
        print(f"Cannot write a log file in {folder}: {refusal.strerror}.", file=sys.stderr)
        return None
    with contextlib.suppress(OSError):
        if link.is_symlink():
            link.unlink()
        link.symlink_to(path.name)
    return stream
