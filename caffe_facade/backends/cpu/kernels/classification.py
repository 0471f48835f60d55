"""Softmax and label look-up, over arrays shaped (outer, classes, inner)."""

import math

from numba import float32

from caffe_facade.backends.cpu.compiler import Kernel
from caffe_facade.backends.cpu.kernels.primitives import Floats, at


@Kernel
def softmax(
    task: int,
    scratch: Floats,
    x: Floats,
    out: Floats,
    positions: int,
    share: int,
    classes: int,
    inner: int,
) -> None:
    for position in range(task * share, min(positions, (task + 1) * share)):
        start = position // inner * classes * inner + position % inner
        scores, shares = at(x, start), at(out, start)
        peak = scores[0]
        for c in range(1, classes):
            peak = max(peak, scores[c * inner])
        total = 0.0
        for c in range(classes):
            scratch[c] = math.exp(scores[c * inner] - peak)
            total += scratch[c]
        for c in range(classes):
            shares[c * inner] = scratch[c] / float32(total)


@Kernel
def gather_labels(
    task: int,
    scratch: Floats,
    x: Floats,
    labels: Floats,
    out: Floats,
    picked_classes: Floats,
    outer: int,
    classes: int,
    inner: int,
    ignores: int,
    ignored: int,
    status: Floats,
    code: int,
) -> None:
    """A single task, so that the fault it reports is the first in the batch."""
    for i in range(outer):
        for j in range(inner):
            position = i * inner + j
            label = labels[position]
            out[position], picked_classes[position] = 0.0, -1.0
            # Caffe truncates a label towards zero. NaN fails every comparison.
            if ignores and abs(label) < 2.0**31 and int(label) == ignored:
                continue
            if -1 < label < classes and classes > 0:
                out[position] = x[(i * classes + int(label)) * inner + j]
                picked_classes[position] = int(label)
            elif status[0] == 0:
                status[0], status[1], status[2] = code, label, classes
