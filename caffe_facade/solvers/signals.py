"""Lets a signal ask the training loop to stop or to snapshot at its next safe point."""

import enum
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


class Effect(enum.StrEnum):
    STOP = "stop"
    SNAPSHOT = "snapshot"
    NONE = "none"


@contextmanager
def signal_effects(requests: set[Effect], effects: Mapping[str, Effect]) -> Iterator[None]:
    """Have each named signal add its effect to `requests`. For the main thread only."""

    def request(number: int, _: object) -> None:
        requests.add(effects[signal.Signals(number).name])

    with ExitStack() as stack:
        for name in effects:
            if number := getattr(signal, name, None):  # Windows has no SIGHUP.
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield
