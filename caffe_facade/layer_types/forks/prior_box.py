"""The boxes to which SSD's predictions are relative."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from caffe_facade.blob.tensor import Tensor
from caffe_facade.errors import DefinitionError
from caffe_facade.layer_types.base import Blobs, Layer
from caffe_facade.layer_types.composition import clear_grads
from caffe_facade.layer_types.pooling import image_shape
from caffe_facade.layer_types.registry import register
from caffe_facade.ops.formula import identity
from caffe_facade.ops.geometry import Shape
from caffe_facade.ops.protocol import HostArray, Ops

_SAME_RATIO = 1e-6


@register
class PriorBox(Layer):
    """Boxes around each cell of the first bottom, as shares of the second bottom's size.

    The top is (1, 2, 4 * boxes): their corners, then their variances. It depends only on shapes, so
    the host works it out once, into `priors`.
    """

    bottom_counts = (2, 2)

    def setup(self, bottoms: Blobs, tops: Blobs) -> None:
        self._options = options = self.spec.prior_box_param
        if options.reduce_boxes:
            raise DefinitionError("reduce_boxes, of SSDLite's fork, is not implemented.")
        for name in "min_size", "max_size", "aspect_ratio", "variance":
            _require_positive(name, getattr(options, name))
        least, most = list(options.min_size), list(options.max_size)
        if not least:
            raise DefinitionError("it needs a prior_box_param with a min_size.")
        if most and (len(most) != len(least) or any(map(float.__ge__, least, most))):
            raise DefinitionError(f"max_size is {most}, but must exceed each min_size, {least}.")
        if len(options.variance) not in (0, 1, 4):
            raise DefinitionError(f"give variance once or 4 times, not {len(options.variance)}.")
        self._image, self._steps = self._pair("img_size", "img"), self._pair("step", "step")
        self._box_sizes = np.array(list(self._widths_and_heights()))
        self.priors = Tensor()
        self._made_for: tuple[Shape, Sequence[float]] | None = None

    def _pair(self, name: str, stem: str) -> tuple[float, ...] | None:
        """An option given once or as STEM_h and STEM_w, if at all."""
        options, fields = self._options, (f"{stem}_h", f"{stem}_w")
        given = [options.HasField(field) for field in (name, *fields)]
        if not any(given):
            return None
        if given not in ([True, False, False], [False, True, True]):
            raise DefinitionError(f"give either {name}, or both {' and '.join(fields)}.")
        values = tuple(getattr(options, name if given[0] else field) for field in fields)
        _require_positive(name, values)
        return values

    def _widths_and_heights(self) -> Iterator[tuple[float, float]]:
        options, ratios = self._options, [1.0]
        for ratio in options.aspect_ratio:
            if all(abs(ratio - known) >= _SAME_RATIO for known in ratios):
                ratios += [ratio, 1 / ratio] if options.flip else [ratio]
        for number, size in enumerate(map(int, options.min_size)):  # SSD truncates the sizes.
            yield size, size
            if options.max_size:
                side = math.sqrt(size * int(options.max_size[number]))
                yield side, side
            for root in map(math.sqrt, ratios[1:]):
                yield size * root, size / root

    def can_force_backward(self, bottom: int) -> bool:
        return False

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        cells, image = image_shape(bottoms[0])[2:], self._image or image_shape(bottoms[1])[2:]
        tops[0].reshape(1, 2, 4 * math.prod(cells) * len(self._box_sizes))
        if self._made_for != (cells, image):
            self.priors.reshape(tops[0].shape)
            self.priors.storage.write_host(tops[0].shape, self._lay_out(cells, image))
            self._made_for = cells, image

    def _lay_out(self, cells: Shape, image: Sequence[float]) -> HostArray:
        options, steps = self._options, self._steps or np.divide(image, cells)
        centres = (np.moveaxis(np.indices(cells), 0, -1) + options.offset) * steps
        centres, halves = centres[:, :, None, ::-1], self._box_sizes / 2
        corners = np.concatenate([centres - halves, centres + halves], -1) / np.tile(image[::-1], 2)
        variances = np.broadcast_to(list(options.variance) or [0.1], corners.shape)
        parts = corners.clip(0, 1) if options.clip else corners, variances
        return np.array(parts, np.float32).reshape(1, 2, -1)

    def forward(self, ops: Ops, bottoms: Blobs, tops: Blobs) -> None:
        ops.map(identity, self.priors.read(), out=tops[0].values.overwrite())

    def backward(
        self, ops: Ops, tops: Blobs, propagate_down: Sequence[bool], bottoms: Blobs
    ) -> None:
        clear_grads(ops, propagate_down, bottoms, first=0)


def _require_positive(name: str, values: Sequence[float]) -> None:
    for value in values:
        if not 0 < value < math.inf:
            raise DefinitionError(f"{name} is {value:g}, but must be positive and finite.")
