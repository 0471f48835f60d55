"""Turns SSD's predictions into a list of detections."""

from collections.abc import Sequence
from math import inf, prod

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, HostLayer, require_range
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import Detection
from caffe_facade.ops.protocol import Device, HostArray, Ops
from caffe_facade.util import glog

_COLUMNS = 7


@register
class DetectionOutput(HostLayer):
    """From locations, confidences and priors to rows of (image, label, score, x1, y1, x2, y2).

    The host does the work, since the top's shape depends on the result. Until it has, the top has
    one row.
    """

    bottom_counts = (3, 4)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.detection_output_param
        nms = options.nms_param
        require_range("num_classes", [options.num_classes], 1)
        if not (nms.nms_threshold >= 0 and 0 < nms.eta <= 1):
            raise DefinitionError(
                f"nms_threshold is {nms.nms_threshold:g} and eta is {nms.eta:g}, but the first "
                "must be at least 0, and the second in (0, 1]."
            )
        # SSD's fourth bottom is the image to draw on.
        if options.HasField("objectness_score") or (len(bottoms) > 3 and not options.visualize):
            raise DefinitionError(
                "objectness_score and further bottoms, which are RefineDet's, are not implemented."
            )
        if options.visualize or options.save_output_param.output_directory:
            glog.warning(
                f"Layer {self.spec.name!r} draws and saves nothing, whatever visualize and "
                "save_output_param say. The detections are in its top."
            )
        self._rows = 1

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self.settings(bottoms)
        tops[0].reshape(1, 1, self._rows, _COLUMNS)

    def settings(self, bottoms: Blobs) -> Detection:
        """The options as they apply to these bottoms, whose shapes it checks."""
        options, nms = self._options, self._options.nms_param
        priors = self._count_priors(bottoms)
        candidates = min(nms.top_k, priors) if nms.HasField("top_k") and nms.top_k >= 0 else priors
        has_threshold = options.HasField("confidence_threshold")
        return Detection(
            priors=priors,
            classes=options.num_classes,
            background=options.background_label_id,
            shares_locations=options.share_location,
            code_type=options.code_type,
            uses_variances=not options.variance_encoded_in_target,
            clips=options.clip,
            min_score=options.confidence_threshold if has_threshold else -inf,
            top_k=candidates,
            max_kept=candidates if options.keep_top_k < 0 else min(candidates, options.keep_top_k),
            nms_threshold=nms.nms_threshold,
            eta=nms.eta,
        )

    def _count_priors(self, bottoms: Blobs) -> int:
        locations, confidences, priors = (bottom.shape for bottom in bottoms[:3])
        count, rest = divmod(prod(priors[2:]), 4)
        if rest or priors[1:2] != (2,) or not priors[0]:
            raise ShapeError(f"its priors must have shape (1, 2, 4 * boxes), but have {priors}.")
        classes = self._options.num_classes
        needed = count * 4 * (1 if self._options.share_location else classes), count * classes
        found = prod(locations[1:]), prod(confidences[1:])
        if found != needed or not locations or locations[:1] != confidences[:1]:
            raise ShapeError(
                f"{count} priors and {classes} classes need {needed[0]} locations and {needed[1]} "
                f"confidences for each image, but those bottoms are {locations} and {confidences}. "
                "Check num_classes, and whether the net's own fork lays out other priors than SSD."
            )
        return count

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        # This loads Numba, which other nets on a GPU do without.
        from caffe_facade.backends.cpu.fork_ops import suppress

        arrays = (bottom.values.peek() for bottom in bottoms[:3])
        rows = self._best_rows(*suppress(self.settings(bottoms), *arrays))
        self._rows = len(rows)
        tops[0].reshape(1, 1, *rows.shape)
        tops[0].values.storage.write_host(rows.shape, rows)

    def _best_rows(self, kept: HostArray, counts: NDArray[np.int64]) -> HostArray:
        images, labels, ranks = np.nonzero(np.arange(kept.shape[3]) < counts[..., None])
        if (most := self._options.keep_top_k) >= 0:
            order = np.lexsort((-kept[images, labels, 0, ranks], images))
            places = np.arange(images.size) - np.searchsorted(images, images)
            chosen = np.sort(order[places < most])
            images, labels, ranks = images[chosen], labels[chosen], ranks[chosen]
        # With no detection at all, SSD gives each image a row of -1.
        rows = np.full((images.size or len(counts), _COLUMNS), -1, np.float32)
        if images.size:
            rows[:, 0], rows[:, 1], rows[:, 2:] = images, labels, kept[images, labels, :, ranks]
        else:
            rows[:, 0] = np.arange(len(counts))
        return rows

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom in range(len(bottoms)):
            self.refuse_gradient(propagate_down, bottom, "predictions")
