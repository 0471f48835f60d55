"""The numbers 0, 1, 2..., for formulas that need to know an element's place."""

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.ops.protocol import Array

EXACT_INDICES = 2**24  # A float32 holds every whole number up to this one.


class Ramp:
    def __init__(self) -> None:
        self._numbers = Tensor((0,))

    def reshape(self, *lengths: int) -> None:
        """Make it long enough for each of these lengths."""
        if (length := max(lengths)) > self._numbers.count:
            self._numbers.reshape((length,))
            self._numbers.storage.write_host((length,), np.arange(length, dtype=np.float32))

    def along(self, length: int, axes_after: int = 0) -> Array:
        """The first `length` numbers, on the axis that has so many others after it."""
        return self._numbers.read()[:length].reshape(length, *(1,) * axes_after)
