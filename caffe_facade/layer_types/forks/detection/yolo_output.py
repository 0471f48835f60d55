"""Turns YOLO's predictions into a list of detections, as MobileNet-YOLO's fork does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, HostLayer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.forks.detection.box_geometry import (
    around,
    best_first,
    require_positive,
    suppress,
)
from caffe_facade.layer_types.forks.detection.ssd_bottoms import DETECTION_COLUMNS, no_detections
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.protocol import Device, HostArray, Ops
from caffe_facade.proto.caffe_pb2 import (
    YoloDetectionOutputParameter,
    Yolov3DetectionOutputParameter,
)


def _sigmoid(x: HostArray) -> HostArray:
    result: HostArray = np.reciprocal(1 + np.exp(-x))
    return result


class _YoloOutput(HostLayer, ABC):
    """Each cell of a bottom has (x, y, width, height, object, classes...) for each of its anchors.

    The top is as DetectionOutput's, by image and falling score. Classes count from 1 there.
    """

    _anchors: list[HostArray]  # For each bottom, rows of (width, height) in cells.

    def _prepare(
        self, options: YoloDetectionOutputParameter | Yolov3DetectionOutputParameter
    ) -> HostArray:
        """Returns the `biases` in pairs."""
        require_range("num_classes and num_box", [options.num_classes, options.num_box], 1)
        if not 0 <= options.nms_threshold <= 1:
            raise DefinitionError(
                f"nms_threshold is {options.nms_threshold:g}, but must be from 0 to 1."
            )
        require_positive("one of the biases", options.biases)
        if len(options.biases) % 2:
            raise DefinitionError(
                f"it has {len(options.biases)} biases, but they must be pairs of width and height."
            )
        self._options, self._rows = options, 1
        return np.array(options.biases, np.float32).reshape(-1, 2)

    @abstractmethod
    def _best_class_chance(self, scores: HostArray) -> HostArray:
        """From the classes' scores, which lie along axis 1."""

    @abstractmethod
    def _is_confident(self, scores: HostArray) -> NDArray[np.bool_]: ...

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        options, shapes = self._options, [bottom.shape for bottom in bottoms]
        channels = options.num_box * (5 + options.num_classes)
        if any(len(shape) != 4 or shape[:2] != (*shapes[0][:1], channels) for shape in shapes):
            raise ShapeError(
                f"its bottoms must be images of one batch, with num_box * (5 + num_classes) = "
                f"{channels} channels, but have the shapes {shapes}."
            )
        tops[0].reshape(1, 1, self._rows, len(DETECTION_COLUMNS))

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self.reshape(bottoms, tops)
        maps, found = [bottom.values.peek() for bottom in bottoms], []
        # An overlap that equals the threshold suppresses too.
        limit = float(np.nextafter(np.float32(self._options.nms_threshold), np.float32(-1)))
        for image, grids in enumerate(zip(*maps, strict=True)):
            with np.errstate(all="ignore"):
                rows = np.vstack(list(map(self._candidates, grids, self._anchors)))
            rows = rows[best_first(rows[:, 1])]
            found.append(np.insert(rows[suppress(rows[:, 2:], limit, len(rows))], 0, image, axis=1))
        table = np.vstack(found) if any(map(len, found)) else no_detections(len(found))
        self._rows = len(table)
        tops[0].reshape(1, 1, *table.shape)
        tops[0].values.storage.write_host(table.shape, table)

    def _candidates(self, grid: HostArray, anchors: HostArray) -> HostArray:
        """Rows of (class, score, corners). A box would suppress its own lesser classes."""
        height, width = grid.shape[1:]
        grid = grid.reshape(len(anchors), 5 + self._options.num_classes, height, width)
        scores = _sigmoid(grid[:, 4]) * self._best_class_chance(grid[:, 5:])
        anchor, row, column = chosen = np.nonzero(self._is_confident(scores))
        values, size = grid[anchor, :, row, column], np.array([width, height], np.float32)
        centres = (np.column_stack([column, row]) + _sigmoid(values[:, :2])) / size
        boxes = around(centres, np.exp(values[:, 2:4]) * anchors[anchor] / size)
        rows = np.column_stack([values[:, 5:].argmax(1) + 1, scores[chosen], boxes])
        rows = rows.astype(np.float32)
        return rows.compress(np.isfinite(rows).all(1), axis=0)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)


@register
class YoloDetectionOutput(_YoloOutput):
    """YOLOv2's: a softmax over the classes, and the same anchors for both bottoms."""

    bottom_counts = (1, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options = self.spec.yolo_detection_output_param
        biases = self._prepare(options)
        if options.coords != 4:
            raise DefinitionError(f"coords is {options.coords}, but a box has 4.")
        if len(biases) < options.num_box:
            raise DefinitionError(
                f"num_box is {options.num_box}, but it has only {len(biases)} pairs of biases."
            )
        self._anchors = [biases[: options.num_box]] * len(bottoms)

    def _best_class_chance(self, scores: HostArray) -> HostArray:
        chances: HostArray = 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)
        return chances

    def _is_confident(self, scores: HostArray) -> NDArray[np.bool_]:
        return scores >= self._options.confidence_threshold


@register
class Yolov3DetectionOutput(_YoloOutput):
    """YOLOv3's: a sigmoid for each class, and a `mask` that deals the anchors to the bottoms."""

    bottom_counts = (1, None)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        options, count = self.spec.yolov3_detection_output_param, len(bottoms)
        biases, mask, scales = self._prepare(options), list(options.mask), options.anchors_scale
        if options.gaussian_box:
            raise DefinitionError("gaussian_box is not implemented.")
        if options.mask_group_num != count or len(scales) < count:
            raise DefinitionError(
                f"its {count} bottoms need that mask_group_num, and an anchors_scale each, but it "
                f"has mask_group_num: {options.mask_group_num} and anchors_scale: {list(scales)}."
            )
        require_range("anchors_scale", scales, 1)
        each = len(mask) // count
        if each < options.num_box or max(mask) >= len(biases):
            raise DefinitionError(
                f"mask is {mask}, but must choose num_box = {options.num_box} of the "
                f"{len(biases)} pairs of biases for each bottom."
            )
        chosen = (biases[mask[index * each :][: options.num_box]] for index in range(count))
        self._anchors = [a / np.float32(scale) for a, scale in zip(chosen, scales, strict=False)]

    def _best_class_chance(self, scores: HostArray) -> HostArray:
        return _sigmoid(scores.max(1))

    def _is_confident(self, scores: HostArray) -> NDArray[np.bool_]:
        return scores > self._options.confidence_threshold
