"""The tables by which kernels find the taps of a window and the pixels of an image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def grid_offsets(extents: Sequence[int], steps: Sequence[int]) -> NDArray[np.int64]:
    """The offset of each point of a grid, in C order."""
    offsets = np.zeros(1, np.int64)
    for extent, step in zip(extents, steps, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * step).ravel()
    return offsets
