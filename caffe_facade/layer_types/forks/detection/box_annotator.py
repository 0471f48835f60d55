"""R-FCN's online hard example mining."""

from collections.abc import Sequence
from math import prod

import numpy as np

from caffe_facade.errors import DataError, ShapeError
from caffe_facade.layer_types.base import Blobs, HostLayer, require_range
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.forks.detection.box_geometry import best_first
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.protocol import Device, Ops


@register
class BoxAnnotatorOHEM(HostLayer):
    """Passes on the labels and box weights of the regions with the highest losses in each image.

    Its bottoms are regions, losses, labels and weights. Other regions get `ignore_label` and 0.
    """

    bottom_counts = (4, 4)
    top_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = self.spec.box_annotator_ohem_param
        require_range("roi_per_img", [self._options.roi_per_img], 1)

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shapes = [(*bottom.shape, 1, 1, 1, 1)[: max(4, len(bottom.shape))] for bottom in bottoms]
        regions, _, *places = shapes[0]
        needed = [(regions, channels, *places) for channels in (5, 1, 1, shapes[3][1])]
        if shapes != needed:
            raise ShapeError(
                f"its regions, losses, labels and weights need the shapes {needed}, but have "
                f"{[bottom.shape for bottom in bottoms]}."
            )
        for top, shape in zip(tops, shapes[2:], strict=True):
            top.reshape(*shape)

    def run_on_host(self, device: Device, bottoms: Blobs, tops: Blobs) -> None:
        self.reshape(bottoms, tops)
        shape = tops[0].shape
        regions, losses, labels, weights = (bottom.values.peek() for bottom in bottoms)
        images = np.trunc(regions.reshape(shape[0], 5, prod(shape[2:]))[:, 0].ravel())
        if (wrong := images[~(images >= 0)]).size:
            raise DataError(f"a region names image {wrong[0]:g}, but images count from 0.")
        order, is_hard = best_first(losses.ravel()), np.zeros(shape, bool)
        for image in np.unique(images):
            is_hard.flat[order[images[order] == image][: self._options.roi_per_img]] = True
        others = self._options.ignore_label, 0
        for top, values, other in zip(tops, (labels, weights), others, strict=True):
            chosen = np.where(is_hard, values.reshape(top.shape), other)
            top.values.storage.write_host(top.shape, chosen)

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)
