"""Random numbers that a layer draws on its device."""

import numpy as np

from caffe_facade import rng
from caffe_facade.blob.tensor import Tensor
from caffe_facade.ops.protocol import Array, Ops


class DeviceRng:
    """An `rng.Stream` whose count is on the device.

    `values` holds the latest draw, uniform in [0, 1). Its owner gives it a shape.
    """

    def __init__(self) -> None:
        self.values = Tensor()
        self._stream, self._state = rng.Stream(), Tensor((4,))  # A key, then a count.
        self._count_from(0)

    @property
    def name(self) -> int:
        return self._stream.name

    @property
    def draws(self) -> int:
        return int(self._state.peek().view(np.uint64)[1])

    def restart(self) -> None:
        self._stream.restart()
        self._count_from(0)

    def rename(self, name: int, draws: int = 0) -> None:
        self._stream.rename(name)
        self._count_from(draws)

    def vary_by_rank(self, rank: int) -> None:
        self._stream.vary_by_rank(rank)
        self._count_from(self.draws)

    def draw(self, ops: Ops) -> Array:
        values = self.values.overwrite()
        ops.uniform(self._state.modify(), out=values)
        return values

    def _count_from(self, draws: int) -> None:
        state = self._state.host()
        state.view(np.uint32)[:2], state.view(np.uint64)[1] = self._stream.key, draws
