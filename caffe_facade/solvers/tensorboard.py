"""Writes a run's losses, rates and scores as TensorBoard's event files."""

import glob
import os
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from caffe_facade.errors import CaffeError, UsageError
from caffe_facade.formats.files import AnyPath, file_errors
from caffe_facade.formats.names import printable
from caffe_facade.net.scores import Scores
from caffe_facade.util import glog

_ACTION = "write TensorBoard's events to the folder"


def scalars_of(scores: Scores, group: str) -> dict[str, float]:
    """The outputs that the log shows as one number, which a mean average precision is too."""
    elements = list(scores.elements())
    sizes = Counter(name for name, _ in elements)
    return {f"{group}/{printable(name)}": value for name, value in elements if sizes[name] == 1}


class Curves:
    """The event file is made for the first point, so a rank that adds none leaves none."""

    def __init__(self, folder: AnyPath) -> None:
        name = os.fsdecode(folder)
        if not name or "://" in name:
            raise UsageError(f"TensorBoard's events need a folder on a disk, not {name!r}.")
        # The script may change its folder, and tensorboardX takes `s3:x` for a bucket.
        self._folder = os.path.abspath(name)
        self._writer: Any = None
        self._last_step: int | None = None
        self._has_failed = False

    def check_writable(self) -> None:
        """Fail before training, rather than lose its curves."""
        _tensorboardx()
        with file_errors(_ACTION, self._folder):
            os.makedirs(self._folder, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()

    def restart(self) -> None:
        """The next point supersedes all that the folder holds from its step on."""
        self._last_step = None

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """They are on the disk when it returns. As with the log, a failure stops no training."""
        if self._has_failed:
            return
        try:
            with file_errors(_ACTION, self._folder):
                self._write(step, scalars)
        except CaffeError as error:
            self._has_failed = True  # No reader gets past a torn record.
            glog.warning(f"Training goes on without TensorBoard. {error}")

    def _write(self, step: int, scalars: Mapping[str, float]) -> None:
        events = _tensorboardx().proto.event_pb2
        self._writer = writer = self._writer or self._open(step)
        stamp = {"step": step, "wall_time": time.time()}
        if self._last_step is None or step < self._last_step:
            # At this event, TensorBoard drops what an earlier run wrote beyond its last snapshot.
            start = events.SessionLog(status=events.SessionLog.START)
            writer.write_event(events.Event(session_log=start, **stamp))
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        writer.write_event(events.Event(summary={"value": values}, **stamp))
        writer.flush()
        self._last_step = step

    def _open(self, step: int) -> Any:
        os.makedirs(self._folder, exist_ok=True)
        if step == 0 and glob.glob("events.out.tfevents.*", root_dir=self._folder):
            glog.warning(
                f"{self._folder} holds the curves of an earlier run, which this one will hide. "
                "To compare runs, give each a folder of its own."
            )
        # SummaryWriter writes in a thread: its flush does not wait for that, and a full disk ends
        # the thread and then blocks the caller. The suffix keeps files of one second in order.
        writer = _tensorboardx().event_file_writer.EventsWriter(
            os.path.join(self._folder, "events"), f".{time.time_ns()}"
        )
        weakref.finalize(self, _close, writer)
        return writer


def _close(writer: Any) -> None:
    with suppress(OSError):  # `add` has reported it.
        writer.close()


def _tensorboardx() -> Any:
    try:
        import tensorboardX
    except ImportError as error:
        raise UsageError(
            "Curves for TensorBoard need the tensorboard extra: "
            f"pip install 'caffe_facade[tensorboard]' ({error})."
        ) from None
    return tensorboardX
