"""Decodes a detector's best boxes, and drops those that overlap a better one."""

import math

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import (
    Floats,
    Ints,
    address_of,
    at,
    bits_of_float,
    ints_at,
    subroutine,
)
from caffe_facade.ops.geometry import CENTER_SIZE, CORNER, Detection

Box = tuple[float, float, float, float]
_SIGN = 2**31
_LOW_WORD = 2**32 - 1


@subroutine
def _key(score: float, prior: int) -> int:
    """Greater for a higher score, and among equals for an earlier prior."""
    bits: int = bits_of_float(score) & _LOW_WORD
    return ((bits if bits < _SIGN else _SIGN - bits) << 32) + (_LOW_WORD - prior)


@subroutine
def _sink(heap: Ints, count: int, place: int, key: int) -> None:
    while 2 * place + 1 < count:
        child = 2 * place + 1
        child += heap[min(child + 1, count - 1)] > heap[child]
        if heap[child] < key:
            break
        heap[place], place = heap[child], child
    heap[place] = key


@subroutine
def _decode(d: Detection, offsets: Floats, prior: Floats) -> Box:
    a, b, c, e = offsets[0], offsets[1], offsets[2], offsets[3]
    if d.uses_variances:
        variances = at(prior, 4 * d.priors)
        a, b, c, e = a * variances[0], b * variances[1], c * variances[2], e * variances[3]
    width, height, half = prior[2] - prior[0], prior[3] - prior[1], float32(0.5)
    if d.code_type == CENTER_SIZE:
        x, y = a * width + (prior[0] + prior[2]) * half, b * height + (prior[1] + prior[3]) * half
        across, down = math.exp(c) * width * half, math.exp(e) * height * half
        return x - across, y - down, x + across, y + down
    if d.code_type != CORNER:
        a, b, c, e = a * width, b * height, c * width, e * height
    return prior[0] + a, prior[1] + b, prior[2] + c, prior[3] + e


@subroutine
def _clipped(corner: float) -> float:
    inside: float = min(max(corner, float32(0)), float32(1))
    return inside


@subroutine
def _overlaps_any(box: Box, kept: Floats, count: int, room: int, limit: float) -> bool:
    """With no early exit, so that it compiles to vectors."""
    left, top, right, bottom = box
    area, zero, hits = (right - left) * (bottom - top), float32(0), 0
    for i in range(count):
        x0, y0, x1, y1 = kept[room + i], kept[2 * room + i], kept[3 * room + i], kept[4 * room + i]
        width, height = min(right, x1) - max(left, x0), min(bottom, y1) - max(top, y0)
        shared = width * height
        overlap = shared / (area + (x1 - x0) * (y1 - y0) - shared)
        hits += (width > zero) & (height > zero) & (overlap > limit)
    return hits > 0


@Kernel
def suppress(
    task: int,
    scratch: Floats,
    d: Detection,
    locations: Floats,
    confidences: Floats,
    priors: Floats,
    out: Floats,
    counts: Ints,
) -> None:
    """A task for each image and class fills (5, max_kept) with scores and corners, best first.

    Candidates come off a heap, so only those that are looked at are sorted and decoded.
    """
    image, label = divmod(task, d.classes)
    scores = at(confidences, image * d.priors * d.classes + label)
    heap, waiting = ints_at(address_of(scratch)), 0
    for prior in range(d.priors if label != d.background else 0):
        if scores[prior * d.classes] > d.min_score:
            heap[waiting] = _key(scores[prior * d.classes], prior)
            waiting += 1
    for place in range(waiting // 2 - 1, -1, -1):
        _sink(heap, waiting, place, heap[place])

    room, count, limit = d.max_kept, 0, d.nms_threshold
    kept = at(out, task * 5 * room)
    for _ in range(min(waiting, d.top_k)):
        if count == room:
            break
        prior = _LOW_WORD - (heap[0] & _LOW_WORD)
        waiting -= 1
        _sink(heap, waiting, 0, heap[waiting])
        slot = image * d.priors + prior
        slot = slot if d.shares_locations else slot * d.classes + label
        box = _decode(d, at(locations, 4 * slot), at(priors, 4 * prior))
        is_finite = math.isfinite(box[0] + box[1] + box[2] + box[3])
        if d.clips:
            box = _clipped(box[0]), _clipped(box[1]), _clipped(box[2]), _clipped(box[3])
        if is_finite and not _overlaps_any(box, kept, count, room, limit):
            kept[count] = scores[prior * d.classes]
            for corner in range(4):
                kept[(1 + corner) * room + count] = box[corner]
            count += 1
            if limit > 0.5:
                limit *= d.eta
    counts[task] = count
