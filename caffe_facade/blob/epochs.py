"""Tells a plan at a glance that none of its thousands of tensors needs looking at."""


class Epoch:
    """`now` becomes a new object after each change of some kind, anywhere in the process."""

    def __init__(self) -> None:
        self.advance()

    def advance(self) -> None:
        self.now = object()  # Unlike a count, this needs no lock.


BINDINGS = Epoch()  # Shapes, storages and device addresses.
READINESS = Epoch()  # The state of any storage that a plan has stopped acquiring.
