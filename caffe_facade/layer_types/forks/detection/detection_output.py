"""Turns SSD's predictions into a list of detections."""

from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, HostLayer, require_range
from caffe_facade.layer_types.forks.detection.polygons import suppress_with_polygons
from caffe_facade.layer_types.forks.detection.prior_layouts import locations_of_a_prior
from caffe_facade.layer_types.forks.detection.ssd_bottoms import count_priors, no_detections
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.geometry import CENTER_SIZE, Detection
from caffe_facade.ops.protocol import Device, HostArray, Ops
from caffe_facade.util import glog


@register
class DetectionOutput(HostLayer):
    """From locations, confidences and priors to rows of (image, label, score, x1, y1, x2, y2).

    The host does the work, since the top's shape depends on the result. Until it has, the top has
    one row. With `use_polygon`, each row goes on with the four corners of a quadrilateral.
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
        has_extras = options.variance_encoded_in_target or options.clip or nms.eta != 1
        if options.use_polygon and (has_extras or options.code_type != CENTER_SIZE):
            raise DefinitionError(
                "use_polygon needs code_type: CENTER_SIZE, and no variance_encoded_in_target, clip "
                "or eta."
            )
        self._rows, self._columns = 1, 15 if options.use_polygon else 7

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        self.settings(bottoms)
        tops[0].reshape(1, 1, self._rows, self._columns)

    def settings(self, bottoms: Blobs) -> Detection:
        """The options as they apply to these bottoms, whose shapes it checks."""
        options, nms = self._options, self._options.nms_param
        priors = count_priors(bottoms, options.num_classes, locations_of_a_prior(self.spec))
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

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        # This loads Numba, which other nets on a GPU do without.
        from caffe_facade.backends.cpu.fork_ops import suppress

        arrays = (bottom.values.peek() for bottom in bottoms[:3])
        choose = suppress_with_polygons if self._options.use_polygon else suppress
        rows = self._best_rows(*choose(self.settings(bottoms), *arrays))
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
        if not images.size:
            return no_detections(len(counts), self._columns)
        rows = np.empty((images.size, self._columns), np.float32)
        rows[:, 0], rows[:, 1], rows[:, 2:] = images, labels, kept[images, labels, :, ranks]
        return rows

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        for bottom in range(len(bottoms)):
            self.refuse_gradient(propagate_down, bottom, "predictions")
