"""Random numbers that a layer draws on its device."""

import numpy as np

from caffe_facade import rng
from caffe_facade.backends.protocol import Array, Ops
from caffe_facade.blob.tensor import Tensor


class Chances:
    """`values` holds the latest draw, uniform in [0, 1). Its owner gives it a shape."""

    def __init__(self) -> None:
        self.values = Tensor()
        self._stream, self._state = rng.Stream(), Tensor((4,))  # A key, then a count.
        self.restart()

    def restart(self) -> None:
        self._stream.restart()
        self._state.host().view(np.uint32)[...] = [*self._stream.key, 0, 0]

    def vary_by_rank(self, rank: int) -> None:
        self._stream.vary_by_rank(rank)
        self._state.host().view(np.uint32)[:2] = self._stream.key

    def draw(self, ops: Ops) -> Array:
        values = self.values.overwrite()
        ops.uniform(self._state.modify(), out=values)
        return values
