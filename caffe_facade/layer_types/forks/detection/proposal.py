"""Turns the predictions of a region proposal network into regions of interest."""

import math
from collections.abc import Sequence

import numpy as np

from caffe_facade.errors import DataError, DefinitionError, ShapeError
from caffe_facade.layer_types.base import Blobs, HostLayer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.forks.detection.box_geometry import (
    around,
    best_first,
    require_positive,
    suppress,
)
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.protocol import Device, HostArray, Ops


@register
class Proposal(HostLayer):
    """PVANet's. Its bottoms are scores, deltas, and the image's (height, width, scale, scale).

    The first top gets rows of (0, x1, y1, x2, y2), best first, and a second one their scores.
    Until the first pass there are `post_nms_topn` of them.
    """

    bottom_counts = (3, 3)
    top_counts = (1, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.proposal_param
        for name in "base_size", "feat_stride", "pre_nms_topn", "post_nms_topn":
            require_range(name, [getattr(options, name)], 1)
        if not (options.ratio and options.scale):
            raise DefinitionError("it needs a proposal_param with a ratio and a scale.")
        require_positive("ratio", options.ratio)
        require_positive("scale", options.scale)
        if not options.nms_thresh >= 0:
            raise DefinitionError(f"nms_thresh is {options.nms_thresh:g}, but must be at least 0.")
        ratios = np.array(options.ratio, np.float32)
        with np.errstate(over="ignore"):
            widths = np.floor(np.sqrt(options.base_size**2 / ratios) + 0.5)
            sizes = np.column_stack([widths, np.floor(widths * ratios + 0.5)])
            scaled = sizes[:, None] * np.array(options.scale, np.float32)[:, None]
        self._anchor_sizes: HostArray = scaled.reshape(-1, 2)
        self._rows = options.post_nms_topn

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        anchors, cells = len(self._anchor_sizes), image_shape(bottoms[0])[2:]
        needed = [(1, 2 * anchors, *cells), (1, 4 * anchors, *cells)]
        if (found := [image_shape(bottom) for bottom in bottoms[:2]]) != needed:
            raise ShapeError(
                f"it takes one image, and its {anchors} anchors need scores and deltas of the "
                f"shapes {needed}, but they have {found}."
            )
        if bottoms[2].count < 3:
            raise ShapeError(
                "its third bottom must hold the image's height, width and scale, but has the shape "
                f"{bottoms[2].shape}."
            )
        for top, shape in zip(tops, [(self._rows, 5), (self._rows,)], strict=False):
            top.reshape(*shape)

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self.reshape(bottoms, tops)
        options, (scores, deltas, info) = self._options, (b.values.peek() for b in bottoms)
        info = info.ravel()[:4]
        if not (np.isfinite(info).all() and info[:2].min() >= 1):
            raise DataError(
                f"{self.spec.bottom[2]!r} holds {info}, but needs the image's height, width and "
                "scale."
            )
        with np.errstate(all="ignore"):
            boxes = self._boxes(deltas.reshape(image_shape(bottoms[1])[1:]))
            boxes = boxes.clip(0, np.tile(info[1::-1], 2) - 1)
            is_large = (boxes[:, 2:] - boxes[:, :2] + 1 >= options.min_size * info[:1:-1]).all(1)
            # The second half of the channels scores the objects. A small box stays, but comes last.
            scores = scores.reshape(2, len(self._anchor_sizes), -1)[1].T.ravel() * is_large
        best = best_first(scores)[: options.pre_nms_topn]
        limits = options.nms_thresh, options.post_nms_topn
        best = best[suppress(boxes[best], *limits, in_pixels=True)]
        self._rows = len(best)
        self.reshape(bottoms, tops)
        results = np.pad(boxes[best], [(0, 0), (1, 0)]), scores[best]
        for top, values in zip(tops, results, strict=False):
            top.values.storage.write_host(values.shape, values)

    def _boxes(self, deltas: HostArray) -> HostArray:
        """By row, column and anchor."""
        options, sizes, cells = self._options, self._anchor_sizes, deltas.shape[1:]
        places = np.indices(cells, np.float32)[::-1].reshape(2, -1, 1).transpose(1, 2, 0)
        centres = places * options.feat_stride + options.base_size / 2
        deltas = deltas.reshape(len(sizes), 4, math.prod(cells)).transpose(2, 0, 1)
        boxes = around(centres + deltas[..., :2] * sizes, np.exp(deltas[..., 2:]) * sizes)
        return boxes.reshape(-1, 4)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)
