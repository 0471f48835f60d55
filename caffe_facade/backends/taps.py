"""The sparse matrices by which an axis is resampled."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Taps:
    """out[targets[t]] += weights[t] * x[sources[t]], in the order of t."""

    in_size: int
    out_size: int
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float32]

    def transposed(self) -> Taps:
        return Taps(self.out_size, self.in_size, self.targets, self.sources, self.weights)

    def tables(self) -> tuple[NDArray[np.int64], ...]:
        """For kernels: where each output's taps begin, their sources, and their weights' bits."""
        order = np.argsort(self.targets, kind="stable")
        starts = np.searchsorted(self.targets[order], np.arange(self.out_size + 1))
        return starts, self.sources[order], self.weights[order].view(np.uint32).astype(np.int64)
