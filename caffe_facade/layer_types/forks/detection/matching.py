"""Decides which of an image's priors are to predict which of its true boxes."""

import heapq

import numpy as np
from numpy.typing import NDArray

from caffe_facade.layer_types.forks.detection.box_geometry import Indices, overlaps
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import MultiBoxLossParameter

UNMATCHED, IGNORED = -1, -2
_LEAST_OVERLAP = 1e-6


def match(
    boxes: HostArray, priors: HostArray, options: MultiBoxLossParameter
) -> tuple[Indices, HostArray]:
    """For each prior, the index of its box or one of the two marks, and its greatest overlap."""
    table, matches = overlaps(boxes, priors), np.full(len(priors), UNMATCHED, np.intp)
    if options.ignore_cross_boundary_bbox:
        crosses = is_outside(priors).any(1)
        table[:, crosses], matches[crosses] = 0, IGNORED
    greatest = table.max(0)
    if options.match_type == options.PER_PREDICTION:
        close = (greatest >= options.overlap_threshold) & (greatest > _LEAST_OVERLAP)
        matches[close] = table[:, close].argmax(0)
    for prior, box in _best_pairs(table).items():
        matches[prior] = box
    return matches, greatest


def is_outside(corners: HostArray) -> NDArray[np.bool_]:
    return (corners < 0) | (corners > 1)


def _best_pairs(table: HostArray) -> dict[int, int]:
    """Pair the free prior and free box that overlap most, again and again. Spoils the table."""

    def wish(box: int) -> tuple[float, int, int]:
        prior = int(table[box].argmax())
        return -float(table[box, prior]), prior, box

    # A box looks for another prior only when it finds that its first choice has been taken.
    wishes, pairs = sorted(map(wish, range(len(table)))), dict[int, int]()
    while wishes and -wishes[0][0] > _LEAST_OVERLAP:
        _, prior, box = heapq.heappop(wishes)
        if prior in pairs:
            heapq.heappush(wishes, wish(box))
        else:
            pairs[prior], table[:, prior] = box, 0
    return pairs
