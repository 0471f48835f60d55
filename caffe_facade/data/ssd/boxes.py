"""An image's boxes, and what becomes of them when a window is cut from the image.

Boxes and windows have the corners xmin, ymin, xmax and ymax, as fractions of the image's sides.
They are float32, as records store them, so that a box that ends where a window begins is outside.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_facade.data.transform import Image
from caffe_facade.proto.caffe_pb2 import EmitConstraint

Corners = NDArray[np.float32]  # The last axis has the four corners.
# Rows of the layer's second top: image, class, instance, the four corners, and difficult.
Boxes = NDArray[np.float32]
COLUMNS, IMAGE, CORNERS = 8, 0, slice(3, 7)


class Example(NamedTuple):
    image: Image
    boxes: Boxes


def area(corners: Corners) -> NDArray[np.float32]:
    sides = np.maximum(corners[..., 2:] - corners[..., :2], 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def shared_area(first: Corners, second: Corners) -> NDArray[np.float32]:
    width = np.minimum(first[..., 2], second[..., 2]) - np.maximum(first[..., 0], second[..., 0])
    height = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    return np.asarray(np.maximum(width, 0) * np.maximum(height, 0))


def pixel_window(image: Image, top: int, left: int, height: int, width: int) -> Corners:
    """It may reach beyond the image."""
    _, rows, columns = image.shape
    corners = [left / columns, top / rows, (left + width) / columns, (top + height) / rows]
    return np.array(corners, np.float32)


def projected(boxes: Boxes, window: Corners, emit: EmitConstraint | None) -> Boxes:
    """The boxes as fractions of the window, clipped to it, without those that `emit` rejects."""
    boxes = boxes[_is_emitted(boxes[:, CORNERS], window, emit)] if emit else boxes.copy()
    origin, sides = window[[0, 1, 0, 1]], (window[2:] - window[:2])[[0, 1, 0, 1]]
    boxes[:, CORNERS] = ((boxes[:, CORNERS] - origin) / sides).clip(0, 1)
    return _without_empty(boxes)


def mirrored(boxes: Boxes) -> Boxes:
    boxes = boxes.copy()
    corners = boxes[:, CORNERS]
    corners[:, [0, 2]] = 1 - corners[:, [2, 0]]
    return _without_empty(boxes)  # The subtraction can round a sliver's width to 0.


def _without_empty(boxes: Boxes) -> Boxes:
    kept: Boxes = boxes[area(boxes[:, CORNERS]) > 0]
    return kept


def _is_emitted(corners: Corners, window: Corners, emit: EmitConstraint) -> NDArray[np.bool_]:
    if emit.emit_type == EmitConstraint.MIN_OVERLAP:
        return shared_area(corners, window) > emit.emit_overlap * area(corners)
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    return np.asarray(((window[:2] <= centres) & (centres <= window[2:])).all(axis=1))
