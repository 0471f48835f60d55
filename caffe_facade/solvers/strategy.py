"""The points in the training loop at which a solver can work with those of other processes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from caffe_facade import ranks
from caffe_facade.net.executor import Executor, Step
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.updater import Updater

Item = TypeVar("Item")


class Strategy:
    """That of a solver on its own. `distributed` has the others, whose ranks all make each call."""

    def __init__(self, executor: Executor, updater: Updater) -> None:
        self._executor, self._updater = executor, updater
        self.leads = ranks.solver_rank() == 0  # Whether this rank writes the snapshots.
        self.rank = 0  # Among those that `gather` reaches.
        self.dealt_batches: Counter[int] = Counter()  # Of each test net, to all ranks together.
        self.requests: set[Effect] = set()  # What the loop is to do at its next safe point.

    def request(self, effect: Effect) -> None:
        """For a signal handler to call, on one rank."""
        self.requests.add(effect)

    def take_request(self, effect: Effect) -> bool:
        if requested := effect in self.requests:
            self.requests.discard(effect)
        return requested

    def begin_iteration(self) -> None: ...

    def backward_steps(self, sets_grads: bool) -> Iterator[Step]:
        """Of the last backward pass of an iteration."""
        return self._executor.backward_steps(sets_grads=sets_grads)

    def update_steps(self, iteration: int, rate: float, and_apply: bool) -> Iterator[Step]:
        yield self._updater.prepare(iteration, rate, and_apply)

    def note_diffs(self) -> None:
        """The solver has just set the diffs for a script, which may now change them."""

    def before_update_by_hand(self, subtracts_only: bool = False) -> None:
        """The diffs may come from passes that the script has run itself."""

    def after_update_by_hand(self, iteration: int) -> None:
        """A script has called `update`, which leaves `iter` to it."""

    def count_by_hand(self, old: int, new: int) -> None:
        """A script sets `iter`, perhaps after updates by a rule of its own."""

    def after_update(self, updates: int) -> None:
        """`updates` counts from the start of training, and includes this one."""

    def end_iteration(self) -> None:
        """The safe point of `step`."""

    def gather(self, own: Item) -> list[Item]:
        """What each rank has, in their order."""
        return [own]

    def test_batches(self, net: int, batches: int) -> range:
        """This rank's part of the next so many batches of a test net."""
        return range(batches if self.leads else 0)

    def keep_alive(self) -> None:
        """Show that a long job is getting on."""

    def alone(self) -> AbstractContextManager[None]:
        """For passes over the training net that the other ranks do not run."""
        return nullcontext()

    def consensus(self, with_history: bool) -> AbstractContextManager[None]:
        """Hold the weights that all ranks agree on for a while, and then go on with its own."""
        return nullcontext()

    def rewriting(self) -> AbstractContextManager[None]:
        """Hold the agreed state for a block, after which all go on from what rank 0 has."""
        return nullcontext()
