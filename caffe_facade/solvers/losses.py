"""The latest training losses, kept on the device until someone asks for them."""

from collections.abc import Sequence

import numpy as np

from caffe_facade.backends.formula import Value, equal, where
from caffe_facade.backends.protocol import Ops
from caffe_facade.blob.tensor import Tensor
from caffe_facade.net.passes import Passes
from caffe_facade.net.plan import Work


def _put(old: Value, number: Value, slot: Value, loss: Value) -> Value:
    return where(equal(number, slot), loss, old)


class LossWindow:
    def __init__(self, size: int, passes: Passes) -> None:
        self._size, self._passes = size, passes
        self._losses, self._numbers, self._slot = Tensor((size,)), Tensor((size,)), Tensor()
        self._numbers.host()[...] = np.arange(size)
        self._batches = [1] * size  # How many batches each loss is the sum of.
        self._latest = self._filled = 0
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
        count = self._filled = min(self._size, len(losses))
        self._losses.host()[:count] = losses[len(losses) - count :]
        self._batches[:count] = batches[len(batches) - count :]
        self._latest, self._is_resumed = (count - 1) % self._size, True

    def add(self, batches: int) -> None:
        """Note the net's present loss, which is a sum over so many batches."""
        self._passes.plans.run(self._passes.placement.device, *self.prepare(batches))

    def prepare(self, batches: int) -> Work:
        """As `add`, for the caller to run once."""
        device = self._passes.placement.device
        self._latest = (self._latest + 1) % self._size
        self._filled = min(self._size, self._filled + 1)
        self._batches[self._latest], self._is_resumed = batches, False
        if self._size > 1:
            self._slot.storage.write(device, float(self._latest))
        return Work("note the loss", self._record)

    def latest(self) -> float:
        return self._mean_of_last(1)

    def smoothed(self) -> float:
        return self._mean_of_last(self._filled)

    def _mean_of_last(self, count: int) -> float:
        losses = self._losses.peek() / self._batches
        return float(losses[self._latest - np.arange(count)].mean())

    def _record(self, ops: Ops) -> None:
        losses, slot = self._losses.modify(), self._slot.read()
        ops.map(_put, losses, self._numbers.read(), slot, self._passes.loss.read(), out=losses)
