"""The points in the training loop at which a solver can work with those of other processes."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from caffe_facade import ranks
from caffe_facade.net.passes import Passes
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.updater import Updater

Item = TypeVar("Item")


class Team:
    """A solver on its own. `distributed` has the others, whose ranks must all make each call."""

    def __init__(self, passes: Passes, updater: Updater) -> None:
        self._passes, self._updater = passes, updater
        self.leads = ranks.solver_rank() == 0  # Whether this rank writes the snapshots.
        self.rank = 0  # Among those that `gather` reaches.
        self.dealt_batches: Counter[int] = Counter()  # Of each test net, to all ranks together.
        self.requests: set[Effect] = set()  # What the loop is to do at its next safe point.

    @property
    def is_alone(self) -> bool:
        """Whether an iteration may go without `backward`, `compute_update` and `after_update`."""
        return type(self) is Team

    def request(self, effect: Effect) -> None:
        """For a signal handler to call, on one rank."""
        self.requests.add(effect)

    def begin_iteration(self) -> None: ...

    def backward(self) -> None:
        """The last backward pass of an iteration."""
        self._passes.backward()

    def compute_update(self, iteration: int, rate: float, and_apply: bool) -> None:
        self._updater.compute(iteration, rate, and_apply)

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

    def consensus(self, with_history: bool) -> AbstractContextManager[None]:
        """Hold the team's weights for a while, and then go on with this rank's own."""
        return nullcontext()

    def rewriting(self) -> AbstractContextManager[None]:
        """Hold the team's state for a block, after which all go on from what rank 0 has."""
        return nullcontext()
