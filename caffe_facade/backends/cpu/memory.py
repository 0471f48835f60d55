"""Host arrays that start on a cache line, so that no vector access straddles two."""

import numpy as np

from caffe_facade.backends.cpu.capacity import require_room, shortage
from caffe_facade.backends.protocol import FLOAT_BYTES, HostArray

LINE_FLOATS = 16


def aligned_zeros(count: int) -> HostArray:
    require_room(count * FLOAT_BYTES)
    try:
        block = np.zeros(count + LINE_FLOATS, np.float32)
    except MemoryError:
        raise shortage(count * FLOAT_BYTES) from None
    skip = -block.ctypes.data // FLOAT_BYTES % LINE_FLOATS
    return block[skip : skip + count]


def whole_lines(count: int) -> int:
    """Round a number of floats up to whole cache lines."""
    return count + -count % LINE_FLOATS
