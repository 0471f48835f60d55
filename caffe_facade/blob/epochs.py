"""Tells a plan at a glance that none of its thousands of tensors needs looking at."""

import os


class Epoch:
    """`now` becomes a new object after each change of some kind, anywhere in the process."""

    def __init__(self) -> None:
        self.advance()

    def advance(self) -> None:
        self.now = object()  # Unlike a count, this needs no lock.


BINDINGS = Epoch()  # Shapes, storages and device addresses.
READINESS = Epoch()  # The state of any storage that a plan has stopped acquiring.
FORKS = Epoch()  # It advances in the child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=FORKS.advance)


class ReadinessWatch:
    """Lets plans skip one storage until it changes. After that they check it before every run."""

    def __init__(self) -> None:
        self._is_skipped = self._has_changed = False

    def begin(self) -> bool:
        """Whether plans may skip the storage until `READINESS` advances."""
        self._is_skipped = not self._has_changed
        return self._is_skipped

    def invalidate(self) -> None:
        """Goes with every change that could leave the storage less ready."""
        if self._is_skipped:
            self._is_skipped, self._has_changed = False, True
            READINESS.advance()
