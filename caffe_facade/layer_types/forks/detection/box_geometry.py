"""What detectors do with boxes on the host. A box is a row of (x1, y1, x2, y2)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import DefinitionError
from caffe_facade.ops.geometry import CENTER_SIZE, CORNER
from caffe_facade.ops.protocol import HostArray

Indices = NDArray[np.intp]
_BLOCK = 256


def require_positive(name: str, values: Sequence[float]) -> None:
    for value in values:
        if not 0 < value < math.inf:
            raise DefinitionError(f"{name} is {value:g}, but must be positive and finite.")


def areas(boxes: HostArray, in_pixels: bool = False) -> HostArray:
    """Corners that are `in_pixels` name pixels inside the box, so each side is 1 longer."""
    return _area(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1], in_pixels)


def _area(widths: HostArray, heights: HostArray, in_pixels: bool) -> HostArray:
    if in_pixels:
        return np.where((widths < 0) | (heights < 0), 0, (widths + 1) * (heights + 1))
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def overlaps(a: HostArray, b: HostArray, in_pixels: bool = False) -> HostArray:
    """Intersection over union, with a row for each box of `a`. It is 0 where it would be NaN."""
    with np.errstate(all="ignore"):
        widths, heights = (
            np.minimum(a[:, axis + 2, None], b[:, axis + 2])
            - np.maximum(a[:, axis, None], b[:, axis])
            for axis in (0, 1)
        )
        shared = _area(widths, heights, in_pixels)
        unions = areas(a, in_pixels)[:, None] + areas(b, in_pixels) - shared
        ratios: HostArray = np.fmax(shared / unions, 0)
    return ratios


def best_first(scores: HostArray) -> Indices:
    """Ties keep their order, and NaN comes last."""
    return np.argsort(-scores, kind="stable")


def suppress(boxes: HostArray, limit: float, most: int, in_pixels: bool = False) -> Indices:
    """The first `most` boxes that overlap no earlier one of those kept by more than `limit`."""
    kept: list[int] = []
    # By blocks, so that NumPy compares many pairs at once, but few after the last box is found.
    for start in range(0, len(boxes), _BLOCK):
        block = boxes[start : start + _BLOCK]
        is_free = overlaps(boxes[kept], block, in_pixels).max(0, initial=-np.inf) <= limit
        is_apart = overlaps(block, block, in_pixels) <= limit
        for index in range(len(block)):
            if is_free[index]:
                kept.append(start + index)
                is_free &= is_apart[index]
        if len(kept) >= most:
            break
    return np.array(kept[:most], np.intp)


def encode(boxes: HostArray, priors: HostArray, code_type: int) -> HostArray:
    """SSD's offsets from each prior to its box, before they are divided by the variances."""
    if code_type == CORNER:
        return boxes - priors
    sizes: HostArray = priors[:, 2:] - priors[:, :2]
    if code_type != CENTER_SIZE:
        offsets: HostArray = (boxes - priors) / np.tile(sizes, 2)
        return offsets
    shifts = (_centres(boxes) - _centres(priors)) / sizes
    return np.hstack([shifts, np.log((boxes[:, 2:] - boxes[:, :2]) / sizes)])


def decode(offsets: HostArray, priors: HostArray, code_type: int) -> HostArray:
    """The inverse of `encode`."""
    if code_type == CORNER:
        return priors + offsets
    sizes = priors[:, 2:] - priors[:, :2]
    if code_type != CENTER_SIZE:
        return priors + offsets * np.tile(sizes, 2)
    return around(_centres(priors) + offsets[:, :2] * sizes, np.exp(offsets[:, 2:]) * sizes)


def around(centres: HostArray, sizes: HostArray) -> HostArray:
    """Boxes from rows of (x, y) and of (width, height)."""
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def _centres(boxes: HostArray) -> HostArray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2
