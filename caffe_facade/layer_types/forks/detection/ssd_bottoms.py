"""Checks and reads the blobs that SSD's layers have in common."""

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.blob import Blob
from caffe_facade.errors import DataError, ShapeError
from caffe_facade.layer_types.base import Blobs
from caffe_facade.layer_types.forks.detection.box_geometry import Indices
from caffe_facade.ops.protocol import HostArray

TRUTH_COLUMNS = "image", "class", "instance", "x1", "y1", "x2", "y2", "difficult"
DETECTION_COLUMNS = "image", "class", "score", "x1", "y1", "x2", "y2"


class Truth(NamedTuple):
    """The true boxes of a batch, with an entry for each in every array."""

    images: Indices
    labels: Indices
    boxes: HostArray
    difficult: NDArray[np.bool_]

    def where(self, chosen: NDArray[np.bool_]) -> "Truth":
        return Truth(*(column[chosen] for column in self))  # type: ignore[arg-type]


def count_priors(bottoms: Blobs, classes: int, locations_each: int) -> int:
    """The first three bottoms are locations, confidences and priors, which must fit each other."""
    locations, confidences, priors = (bottom.shape for bottom in bottoms[:3])
    count, rest = divmod(prod(priors[2:]), 4)
    if rest or priors[1:2] != (2,) or not priors[0]:
        raise ShapeError(f"its priors must have shape (1, 2, 4 * boxes), but have {priors}.")
    needed = count * locations_each, count * classes
    found = prod(locations[1:]), prod(confidences[1:])
    if found != needed or not locations or locations[:1] != confidences[:1]:
        raise ShapeError(
            f"{count} priors and {classes} classes need {needed[0]} locations and {needed[1]} "
            f"confidences for each image, but those bottoms are {locations} and {confidences}. "
            "Check num_classes. FaceBoxes and TextBoxes lay out other priors than SSD: for their "
            'nets give -fork faceboxes or -fork textboxes (in Python, fork="textboxes"). '
            "TextBoxes++ needs use_polygon: true, and cannot be trained."
        )
    return count


def no_detections(images: int, columns: int = len(DETECTION_COLUMNS)) -> HostArray:
    """With no detection at all, SSD gives each image a row of -1."""
    rows = np.full((images, columns), -1, np.float32)
    rows[:, 0] = np.arange(images)
    return rows


def require_rows(blob: Blob, role: str, columns: tuple[str, ...]) -> None:
    if blob.shape[-1:] != (len(columns),):
        raise ShapeError(
            f"its {role} must be rows of ({', '.join(columns)}), in the shape "
            f"(1, 1, rows, {len(columns)}), but they have the shape {blob.shape}."
        )


def read_truth(blob: Blob, background: int, classes: int, images: int) -> Truth:
    """From AnnotatedData's second top. A row whose image is -1 stands for no box."""
    require_rows(blob, "true boxes", TRUTH_COLUMNS)
    rows = blob.values.peek().reshape(-1, len(TRUTH_COLUMNS))
    rows = rows[rows[:, 0] != -1]
    require_below("a true box", "image", rows[:, 0], images)
    require_classes("a true box", rows[:, 1], background, classes)
    if not (is_finite := np.isfinite(rows[:, 3:7]).all(1)).all():
        raise DataError(f"a true box is {rows[~is_finite][0, 3:7]}, but must be finite.")
    numbers = rows[:, :2].astype(np.intp)
    return Truth(numbers[:, 0], numbers[:, 1], rows[:, 3:7], rows[:, 7] != 0)


def require_classes(subject: str, labels: HostArray, background: int, classes: int) -> None:
    require_below(subject, "class", labels, classes)
    if (np.trunc(labels) == background).any():
        raise DataError(
            f"{subject} has the class {background}, which is the background_label_id. Objects "
            "need other classes."
        )


def require_below(subject: str, column: str, values: HostArray, count: int) -> None:
    if (wrong := values[~((values >= 0) & (values < count))]).size:
        raise DataError(
            f"{subject} has the {column} {wrong[0]:g}, but that must be from 0 to {count - 1}."
        )
