"""The steps that take one stored image and its boxes to what the net sees, in the fork's order."""

import numpy as np

from caffe_facade.data.ssd.boxes import CORNERS, Corners, Example, mirrored, pixel_window, projected
from caffe_facade.data.ssd.distortion import check_distortion, distorted
from caffe_facade.data.ssd.options import require_rising
from caffe_facade.data.ssd.resizing import exact_size, on_canvas, resized
from caffe_facade.data.ssd.samplers import WindowSampler
from caffe_facade.data.transform import Transform
from caffe_facade.errors import DataError, located
from caffe_facade.proto.caffe_pb2 import LayerParameter, TransformationParameter

_LEAST_EXPANSION = 1.01  # The fork takes a smaller ratio for none.
_LONGEST_SIDE = 2**15


class Augmentation:
    def __init__(self, spec: LayerParameter, training: bool) -> None:
        self._options = options = spec.transform_param
        self._training = training
        _check(options)
        samplers = spec.annotated_data_param.batch_sampler
        self._sampler = WindowSampler(samplers) if samplers else None
        self._emit = options.emit_constraint if options.HasField("emit_constraint") else None
        self._transform = Transform(options, training)
        self._mean = self._transform.mean
        self._canvas_color = [0.0] if self._mean is None else self._mean.mean((1, 2)).tolist()
        self.colors = self._transform.colors

    def varied(self, example: Example, random: np.random.Generator) -> Example:
        """Distort the colours, zoom out, and zoom in. All happen in the TEST phase too."""
        options, expansion = self._options, self._options.expand_param
        if options.HasField("distort_param"):
            example = Example(
                distorted(example.image, options.distort_param, random), example.boxes
            )
        if expansion.max_expand_ratio >= _LEAST_EXPANSION and random.random() < expansion.prob:
            example = self._expanded(example, random)
        window = self._sampler.draw(example.boxes[:, CORNERS], random) if self._sampler else None
        return example if window is None else self._cut(example, window)

    def finished(self, example: Example, random: np.random.Generator) -> Example:
        """Resize, crop, mirror, subtract the mean and scale. The image becomes float32."""
        options, resize = self._options, self._options.resize_param
        resizes = options.HasField("resize_param")
        image, boxes = resized(example, resize, random) if resizes else example
        _, height, width = self._transform.output_shape(image.shape)
        top, left = (
            int(random.integers(slack + 1)) if self._training else slack // 2
            for slack in (image.shape[1] - height, image.shape[2] - width)
        )
        window = pixel_window(image, top, left, height, width)
        boxes = projected(boxes, window, self._emit)
        crop = np.s_[:, top : top + height, left : left + width]
        values = image[crop].astype(np.float32)
        if self._mean is not None:
            values -= self._mean[crop] if options.HasField("mean_file") else self._mean
        values *= options.scale
        if options.mirror and random.random() < 0.5:
            values, boxes = values[..., ::-1], mirrored(boxes)
        scales = resize.width_scale, resize.height_scale
        if resize.resize_mode == resize.FIT_SMALL_SIZE and all(scales):
            pixels = (window[2:] - window[:2]) * exact_size(example.image, resize)[::-1]
            boxes[:, CORNERS] *= np.tile(pixels / scales, 2)
        return Example(values, boxes)

    def _expanded(self, example: Example, random: np.random.Generator) -> Example:
        image, boxes = example
        if len(self._canvas_color) not in (1, len(image)):
            raise DataError(
                f"it has {len(image)} channels, but the mean has {len(self._canvas_color)}."
            )
        ratio = random.uniform(1, self._options.expand_param.max_expand_ratio)
        height, width = int(image.shape[1] * ratio), int(image.shape[2] * ratio)
        top = int(random.uniform(0, height - image.shape[1]))
        left = int(random.uniform(0, width - image.shape[2]))
        return Example(
            on_canvas(image, top, left, height, width, self._canvas_color),
            projected(boxes, pixel_window(image, -top, -left, height, width), self._emit),
        )

    def _cut(self, example: Example, window: Corners) -> Example:
        """As in the fork, the image is cut at whole pixels, and the boxes at the exact window."""
        _, height, width = example.image.shape
        xmin, ymin, xmax, ymax = window.tolist()
        rows, columns = _span(ymin, ymax, height), _span(xmin, xmax, width)
        return Example(
            example.image[:, rows, columns], projected(example.boxes, window, self._emit)
        )


def _span(start: float, end: float, length: int) -> slice:
    first = min(int(start * length), length - 1)
    return slice(first, first + max(1, int((end - start) * length)))


def _check(options: TransformationParameter) -> None:
    with located("distort_param"):
        check_distortion(options.distort_param)
    with located("emit_constraint"):
        require_rising(options.emit_constraint, 0, "emit_overlap", 1)
    with located("expand_param"):
        require_rising(options.expand_param, 0, "prob", 1)
        require_rising(options.expand_param, 1, "max_expand_ratio", _LONGEST_SIDE)
    if options.HasField("resize_param"):
        with located("resize_param"):
            for side in "height", "width":
                require_rising(options.resize_param, 1, side, _LONGEST_SIDE)
