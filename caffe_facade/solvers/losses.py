"""The latest training losses, kept on the device until someone asks for them."""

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

    def restart(self) -> None:
        """Begin a new average."""
        self._filled = 0

    def add(self, batches: int) -> None:
        """Note the net's present loss, which is a sum over so many batches."""
        self._passes.plans.run(self._passes.placement.device, *self.prepare(batches))

    def prepare(self, batches: int) -> Work:
        """As `add`, for the caller to run once."""
        device = self._passes.placement.device
        self._latest = (self._latest + 1) % self._size
        self._filled = min(self._size, self._filled + 1)
        self._batches[self._latest] = batches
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
