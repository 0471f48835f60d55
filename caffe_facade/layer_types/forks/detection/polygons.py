"""The detections of TextBoxes++, which predicts a quadrilateral along with each box."""

import numpy as np
from numpy.typing import NDArray

from caffe_facade.layer_types.forks.detection.box_geometry import best_first, decode, suppress
from caffe_facade.ops.geometry import Detection
from caffe_facade.ops.protocol import HostArray

_CLOCKWISE = [0, 1, 2, 1, 2, 3, 0, 3]  # A box's four corners, from the top left.


def suppress_with_polygons(
    d: Detection, locations: HostArray, confidences: HostArray, priors: HostArray
) -> tuple[HostArray, NDArray[np.int64]]:
    """As the CPU's `suppress`, with 8 more coordinates. Only the boxes decide what is kept."""
    images, slots = len(locations), 1 if d.shares_locations else d.classes
    locations = locations.reshape(images, d.priors, slots, 12)
    confidences = confidences.reshape(images, d.priors, d.classes)
    corners, variances = priors[0].reshape(2, d.priors, 4)
    counts = np.zeros((images, d.classes), np.int64)
    kept = np.empty((*counts.shape, 13, d.max_kept), np.float32)
    for image, label in np.ndindex(counts.shape):
        scores = confidences[image, :, label]
        best = np.flatnonzero((scores > d.min_score) & (label != d.background))
        best = best[best_first(scores[best])[: d.top_k]]
        offsets, own = locations[image, best, label % slots], corners[best]
        with np.errstate(all="ignore"):
            boxes = decode(offsets[:, :4] * variances[best], own, d.code_type)
            units = np.tile(variances[best, :2] * (own[:, 2:] - own[:, :2]), 4)
            polygons = own[:, _CLOCKWISE] + offsets[:, 4:] * units
        rows = np.column_stack([scores[best], boxes, polygons])
        rows = rows[np.isfinite(rows[:, 1:]).all(1)]
        rows = rows[suppress(rows[:, 1:5], d.nms_threshold, d.max_kept)]
        counts[image, label], kept[image, label, :, : len(rows)] = len(rows), rows.T
    return kept, counts
