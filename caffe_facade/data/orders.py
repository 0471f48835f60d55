"""The order in which each pass over some items takes them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from caffe_facade import rng


class Order:
    def __init__(self, shuffle: bool) -> None:
        self._stream = rng.Stream() if shuffle else None
        self.streams = [self._stream] if self._stream else []
        self._latest = (0, 0, 0), np.arange(0)

    @property
    def key(self) -> int:
        return self._stream.name if self._stream else 0

    def follow(self, key: int) -> None:
        """Shuffle as the order with this key does, in any process."""
        if self._stream:
            self._stream.rename(key)

    def of(self, epoch: int, count: int) -> NDArray[np.int_]:
        """The indices of `count` items. They depend on the arguments and the seed alone."""
        arguments, indices = self._latest
        if arguments != (self.key, epoch, count):
            indices = np.arange(count)
            if self._stream:
                self._stream.at(epoch).shuffle(indices)
            self._latest = (self.key, epoch, count), indices
        return indices
