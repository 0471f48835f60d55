"""Lets a signal ask the training loop to stop or to snapshot at its next safe point."""

import enum
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

INTERRUPTED_STATUS = 128 + signal.SIGINT  # As a shell reports a program that Ctrl-C has ended.


class Effect(enum.StrEnum):
    STOP = "stop"
    SNAPSHOT = "snapshot"
    NONE = "none"


@contextmanager
def signal_effects(
    request: Callable[[Effect], None], effects: Mapping[str, Effect]
) -> Iterator[None]:
    """Have each named signal `request` its effect. For the main thread only."""

    def handle(number: int, _: object) -> None:
        effect = effects[signal.Signals(number).name]
        if number == signal.SIGTERM and effect is Effect.STOP:
            request(Effect.SNAPSHOT)  # Nobody chose to give this run up, whatever its file says.
        request(effect)

    with ExitStack() as stack:
        for name in effects:
            if number := getattr(signal, name, None):  # Windows has no SIGHUP.
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
