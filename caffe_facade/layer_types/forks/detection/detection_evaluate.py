"""Judges a detector's detections against the true boxes."""

from collections.abc import Sequence

import numpy as np

from caffe_facade.blob import Blob
from caffe_facade.data.lists import read_lines
from caffe_facade.errors import DataError, DefinitionError
from caffe_facade.layer_types.base import Blobs, HostLayer, LayerMark, require_range
from caffe_facade.layer_types.forks.detection import ssd_bottoms
from caffe_facade.layer_types.forks.detection.box_geometry import best_first, overlaps
from caffe_facade.layer_types.forks.detection.ssd_bottoms import DETECTION_COLUMNS, Truth
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.protocol import Device, HostArray, Ops

COLUMNS = 5
_MAX_COUNT = 2**24  # Images and classes are numbered in floats.


@register
class DetectionEvaluate(HostLayer):
    """From detections and true boxes to a table, from which a test gets its average precision.

    First comes (-1, class, number of boxes, -1, -1) for each class but the background. Then comes
    (image, class, score, is true, is false) for each detection.
    """

    scores_detections = True
    bottom_counts = (2, 2)
    host_only_bottoms = (0, 1)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.detection_evaluate_param
        if not 0 < options.num_classes <= _MAX_COUNT:
            raise DefinitionError(f"num_classes is {options.num_classes}, but must be 1 to 2^24.")
        if not options.overlap_threshold > 0:
            raise DefinitionError(
                f"overlap_threshold is {options.overlap_threshold:g}, but must be positive."
            )
        resize = options.resize_param
        if resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD:
            require_range("resize_param's height and width", [resize.height, resize.width], 1)
        classes = np.arange(options.num_classes)
        self._classes = classes[classes != options.background_label_id]
        self._rows = len(self._classes)
        self._sizes = _read_sizes(options.name_size_file) if options.name_size_file else []
        self._next_size = 0

    def can_force_backward(self, bottom: int) -> bool:
        return False

    @property
    def has_state(self) -> bool:
        return bool(self._sizes)

    @property
    def needs_every_batch(self) -> bool:
        return self.has_state

    def save_state(self, saved_state: LayerMark) -> None:
        saved_state.row = self._next_size

    def load_state(self, saved_state: LayerMark) -> None:
        self._next_size = saved_state.row % len(self._sizes)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        ssd_bottoms.require_rows(bottoms[0], "detections", DETECTION_COLUMNS)
        tops[0].reshape(1, 1, self._rows, COLUMNS)

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        options = self._options
        classes = options.background_label_id, options.num_classes
        truth = ssd_bottoms.read_truth(bottoms[1], *classes, _MAX_COUNT)
        detections = self._read_detections(bottoms[0])
        images = 1 + max(int(detections[:, 0].max(initial=-1)), int(truth.images.max(initial=-1)))
        detections = detections[detections[:, 1] != -1]
        ssd_bottoms.require_classes("a detection", detections[:, 1], *classes)
        detections = detections[np.lexsort((detections[:, 1], detections[:, 0]))]

        # A detection is false unless its image has boxes of its class, which are looked at next.
        judged = np.zeros((len(detections), COLUMNS), np.float32)
        judged[:, :3], judged[:, 4] = detections[:, :3], 1
        for image, label in set(zip(truth.images.tolist(), truth.labels.tolist(), strict=True)):
            rows = (detections[:, 0] == image) & (detections[:, 1] == label)
            own = truth.where((truth.images == image) & (truth.labels == label))
            judged[rows, 2:] = self._judge(detections[rows], own, image)
        if self._sizes:
            self._next_size = (self._next_size + images) % len(self._sizes)

        table = np.vstack([self._counts(truth), judged])
        self._rows = len(table)
        tops[0].reshape(1, 1, *table.shape)
        tops[0].values.storage.write_host(table.shape, table)

    def _read_detections(self, blob: Blob) -> HostArray:
        ssd_bottoms.require_rows(blob, "detections", DETECTION_COLUMNS)
        rows: HostArray = blob.values.peek().reshape(-1, len(DETECTION_COLUMNS))
        rows = rows.compress(rows[:, 0] != -1, axis=0)
        ssd_bottoms.require_below("a detection", "image", rows[:, 0], _MAX_COUNT)
        rows[:, :2] = np.trunc(rows[:, :2])
        return rows

    def _counts(self, truth: Truth) -> HostArray:
        labels = truth.labels[self._options.evaluate_difficult_gt | ~truth.difficult]
        rows = np.full((len(self._classes), COLUMNS), -1, np.float32)
        counts = np.bincount(labels, minlength=self._options.num_classes)
        rows[:, 1], rows[:, 2] = self._classes, counts[self._classes]
        return rows

    def _judge(self, detections: HostArray, truth: Truth, image: int) -> HostArray:
        """Rows of (score, is true, is false) by falling score, for one image and class."""
        detections = detections[best_first(detections[:, 2])]
        boxes = [detections[:, 3:], truth.boxes]
        if self._sizes:
            size = self._sizes[(self._next_size + image) % len(self._sizes)]
            boxes = [self._in_pixels(each, *size) for each in boxes]
        table = overlaps(boxes[0], boxes[1], in_pixels=bool(self._sizes))
        nearest, is_hit = table.argmax(1), table.max(1) >= self._options.overlap_threshold
        hits, is_true = np.flatnonzero(is_hit), np.zeros(len(detections), bool)
        is_true[hits[np.unique(nearest[hits], return_index=True)[1]]] = True  # Each box's first.
        counts = ~(is_hit & truth.difficult[nearest]) | self._options.evaluate_difficult_gt
        return np.column_stack([detections[:, 2], is_true & counts, ~is_true & counts])

    def _in_pixels(self, boxes: HostArray, height: int, width: int) -> HostArray:
        """Of the image as it was before `resize_param` fitted it to the net."""
        resize, size = self._options.resize_param, np.array([width, height] * 2, np.float32)
        scales = np.array([resize.width_scale, resize.height_scale] * 2, np.float32)
        if resize.resize_mode != resize.FIT_SMALL_SIZE or not scales.all():
            scales = size
        if resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD:
            shares = size / np.array([resize.width, resize.height] * 2, np.float32)
            covered = shares / shares.max()  # The picture's part of the padded image.
            boxes = ((boxes - (1 - covered) / 2) / covered).astype(np.float32)
        pixels: HostArray = np.clip(boxes * scales, 0, size)
        return pixels

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom in range(len(bottoms)):
            self.refuse_gradient(propagate_down, bottom, "boxes")


def _read_sizes(path: str) -> list[tuple[int, int]]:
    sizes = []
    for number, line in read_lines(path):
        words = line.rsplit(maxsplit=2)[1:]
        size = [int(word) for word in words if word.isdecimal() and len(word) < 10]
        if len(size) != 2 or 0 in size:
            raise DataError(
                f"{path}:{number}: the line is {line!r}, but needs an image's name, its height and "
                "its width."
            )
        sizes.append((size[0], size[1]))
    return sizes
