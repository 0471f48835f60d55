"""The boxes to which SSD's predictions are relative."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.evidence import Evidence, Guess
from caffe_facade.layer_types.forks.detection import prior_layouts
from caffe_facade.layer_types.forks.detection.box_geometry import around, require_positive
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import identity
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray, Ops
from caffe_facade.proto.caffe_pb2 import LayerParameter


@register
class PriorBox(Layer):
    """Boxes around each cell of the first bottom, as shares of the second bottom's size.

    The top is (1, 2, 4 * boxes): their corners, then their variances. It depends only on shapes, so
    the host works it out once, into `priors`.
    """

    bottom_counts = (2, 2)
    forks: ClassVar[tuple[str, ...]] = prior_layouts.FORKS

    @classmethod
    def guess_fork(cls, spec: LayerParameter, evidence: Evidence) -> Guess | None:
        return prior_layouts.guess_by_locations(spec, evidence.layers)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.prior_box_param
        if options.reduce_boxes:
            raise DefinitionError("reduce_boxes, of SSDLite's fork, is not implemented.")
        for name in "min_size", "max_size", "aspect_ratio", "variance", "width", "height":
            require_positive(name, getattr(options, name))
        self._check_sizes()
        if len(options.variance) not in (0, 1, 4):
            raise DefinitionError(f"give variance once or 4 times, not {len(options.variance)}.")
        self._image, self._steps = self._pair("img_size", "img"), self._pair("step", "step")
        # A row for each prior of a cell, with the fields of a `Prior`.
        self.cell = np.array(prior_layouts.priors_of_a_cell(options, self.spec.fork), float)
        clips_by_default = prior_layouts.is_first_textboxes(options, self.spec.fork)
        self.clips = options.clip if options.HasField("clip") else clips_by_default
        self.priors = Tensor()
        self._made_for: tuple[Shape, Sequence[float]] | None = None

    def _check_sizes(self) -> None:
        least, most = list(self._options.min_size), list(self._options.max_size)
        if self._options.width or self._options.height:
            self._check_stated_sizes()
        elif not least:
            raise DefinitionError("it needs a prior_box_param with a min_size.")
        if most and (len(most) != len(least) or any(map(float.__ge__, least, most))):
            raise DefinitionError(f"max_size is {most}, but must exceed each min_size, {least}.")

    def _check_stated_sizes(self) -> None:
        options = self._options
        if not 0 < len(options.width) == len(options.height):
            raise DefinitionError(
                f"it needs a width and a height for each prior, but has {len(options.width)} and "
                f"{len(options.height)}."
            )
        if options.min_size or options.max_size or options.aspect_ratio:
            raise DefinitionError(
                "width and height give all its priors, so remove min_size, max_size and "
                "aspect_ratio."
            )

    def _pair(self, name: str, stem: str) -> tuple[float, ...] | None:
        """An option given once or as STEM_h and STEM_w, if at all."""
        options, fields = self._options, (f"{stem}_h", f"{stem}_w")
        given = [options.HasField(field) for field in (name, *fields)]
        if not any(given):
            return None
        if given not in ([True, False, False], [False, True, True]):
            raise DefinitionError(f"give either {name}, or both {' and '.join(fields)}.")
        values = tuple(getattr(options, name if given[0] else field) for field in fields)
        require_positive(name, values)
        return values

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        cells, image = image_shape(bottoms[0])[2:], self._image or image_shape(bottoms[1])[2:]
        tops[0].reshape(1, 2, 4 * math.prod(cells) * len(self.cell))
        if self._made_for != (cells, image):
            self.priors.reshape(tops[0].shape)
            self.priors.storage.write_host(tops[0].shape, self._lay_out(cells, image))
            self._made_for = cells, image

    def _lay_out(self, cells: Shape, image: Sequence[float]) -> HostArray:
        options, steps = self._options, self._steps or np.divide(image, cells)
        sizes, shifts, is_lowered = self.cell[:, :2], self.cell[:, 2:4], self.cell[:, 4]
        offsets = np.where(np.outer(is_lowered, [1, 0]), 1, options.offset)
        centres = (np.moveaxis(np.indices(cells), 0, -1)[:, :, None] + offsets) * steps
        corners = around(centres[..., ::-1] + shifts, sizes) / np.tile(image[::-1], 2)
        variances = np.broadcast_to(list(options.variance) or [0.1], corners.shape)
        parts = corners.clip(0, 1) if self.clips else corners, variances
        return np.array(parts, np.float32).reshape(1, 2, -1)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        ops.map(identity, self.priors.read(), out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)


@register
class PriorBoxClustered(PriorBox):
    """Each cell has a prior for each pair of `width` and `height`, as in OpenVINO's models."""

    forks = ()

    def _check_sizes(self) -> None:
        self._check_stated_sizes()
