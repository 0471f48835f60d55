"""Scores a detector by the area under each class's curve of precision against recall."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from caffe_facade.ops.protocol import HostArray

_Curve = NDArray[np.float64]


def _integral(precisions: _Curve, recalls: _Curve) -> float:
    return float((precisions * np.diff(recalls, prepend=0)).sum())


def _max_integral(precisions: _Curve, recalls: _Curve) -> float:
    """Each step gets the best precision from the point before it on. VOC's rule omits that one."""
    best = np.maximum.accumulate(precisions[::-1])[::-1]
    return _integral(np.append(best[0], best[:-1]), recalls)


def _eleven_points(precisions: _Curve, recalls: _Curve) -> float:
    # SSD's recalls are float32, so 7 of 10 falls short of 0.7. Published figures include that.
    recalls = recalls.astype(np.float32).astype(np.float64)
    return sum(float(precisions[recalls >= n / 10].max(initial=0)) for n in range(11)) / 11


AP_VERSIONS: dict[str, Callable[[_Curve, _Curve], float]] = {
    "11point": _eleven_points,
    "Integral": _integral,
    "MaxIntegral": _max_integral,
}


def average_precisions(table: HostArray, version: str) -> dict[int, float]:
    """By class, from DetectionEvaluate's rows. A class with no box or no detection gets 0."""
    is_count = table[:, 0] == -1
    counts, judged = table[is_count], table[~is_count & table[:, 3:].any(1)]
    judged = judged[np.argsort(-judged[:, 2], kind="stable")]
    precisions = {}
    for label in np.unique(counts[:, 1]):
        boxes = counts[counts[:, 1] == label, 2].sum(dtype=np.float64)
        found = judged[judged[:, 1] == label, 3].cumsum(dtype=np.float64)
        precisions[int(label)] = 0.0
        if boxes and found.size:
            ranks = np.arange(1, found.size + 1)
            precisions[int(label)] = AP_VERSIONS[version](found / ranks, found / boxes)
    return precisions
