"""The latest training losses, kept on the device until someone asks for them."""

from collections.abc import Sequence

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.engine.plan import Work
from caffe_facade.net.executor import Executor
from caffe_facade.ops.formula import Value, equal, where
from caffe_facade.ops.protocol import Ops

_FIRST_ROOM = 256
_MAX_KEPT = 2**24  # Slots are numbered in float32.


def _put(old: Value, number: Value, slot: Value, loss: Value) -> Value:
    return where(equal(number, slot), loss, old)


class LossWindow:
    """A ring that grows as it fills, since a huge `average_loss` is a way to say "all"."""

    def __init__(self, size: int, executor: Executor) -> None:
        self._size, self._executor = min(size, _MAX_KEPT), executor
        self._losses, self._numbers, self._slot = Tensor(), Tensor(), Tensor()
        self._batches: list[int] = []  # How many batches each loss is the sum of.
        self._latest: int
        self._filled: int
        self._hold([], [])
        self._is_resumed = False

    def restart(self) -> None:
        """Begin a new average, unless one has just been taken over from a snapshot."""
        self._filled *= self._is_resumed

    def contents(self) -> tuple[list[float], list[int]]:
        """The losses of the present average, oldest first, and the batches in each."""
        slots = range(self._latest - self._filled + 1, self._latest + 1)
        losses = self._losses.peek().tolist()
        return [losses[slot] for slot in slots], [self._batches[slot] for slot in slots]

    def resume(self, losses: Sequence[float], batches: Sequence[int]) -> None:
        self._hold(losses[-self._size :], batches[-self._size :])
        self._is_resumed = True

    def prepare(self, batches: int) -> Work:
        """Work, to be run once, that notes the net's loss, which is a sum over so many batches."""
        device = self._executor.device
        if self._filled == len(self._batches) < self._size:
            self._hold(*self.contents())
        self._latest = (self._latest + 1) % len(self._batches)
        self._filled = min(self._size, self._filled + 1)
        self._batches[self._latest], self._is_resumed = batches, False
        if self._size > 1:
            self._slot.storage.write(device, float(self._latest))
        return Work("note the loss", self._record)

    def latest(self) -> float:
        return self._mean_of_last(1)

    def smoothed(self) -> float:
        return self._mean_of_last(self._filled)

    def _hold(self, losses: Sequence[float], batches: Sequence[int]) -> None:
        count = self._filled = len(losses)
        room = min(self._size, max(_FIRST_ROOM, 2 * count))
        for tensor, values in (self._losses, losses), (self._numbers, range(room)):
            tensor.reshape((room,))
            tensor.host()[: len(values)] = values
        self._batches = [*batches, *[1] * (room - count)]
        self._latest = (count - 1) % room

    def _mean_of_last(self, count: int) -> float:
        losses = self._losses.peek() / self._batches
        return float(losses[self._latest - np.arange(count)].mean())

    def _record(self, ops: Ops) -> None:
        losses, slot = self._losses.modify(), self._slot.read()
        ops.map(_put, losses, self._numbers.read(), slot, self._executor.loss.read(), out=losses)
