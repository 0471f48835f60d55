"""What `resize_param` does: it warps an image to a size, covers that size, or fits inside it."""

from collections.abc import Sequence

import numpy as np

from caffe_facade.backends.cpu.memory import require_room
from caffe_facade.data.opencv import opencv
from caffe_facade.data.ssd.boxes import CORNERS, Example
from caffe_facade.data.transform import Image
from caffe_facade.errors import DataError
from caffe_facade.proto.caffe_pb2 import ResizeParameter


def exact_size(image: Image, options: ResizeParameter) -> tuple[float, float]:
    """The height and width that the image is scaled to, before they are floored and padded."""
    # In float32, as the fork has it, since the rounding can decide a size.
    height, width = np.float32(options.height), np.float32(options.width)
    aspect = np.float32(image.shape[2] / image.shape[1])
    if options.resize_mode != options.WARP:
        covers = options.resize_mode == options.FIT_SMALL_SIZE
        if aspect < width / height if covers else aspect > width / height:
            height = width / aspect
        else:
            width = height * aspect
    return float(height), float(width)


def resized(example: Example, options: ResizeParameter, random: np.random.Generator) -> Example:
    cv2, modes = opencv(), options.interp_mode or [options.LINEAR]
    mode = getattr(cv2, f"INTER_{options.Interp_mode.Name(modes[random.integers(len(modes))])}")
    height, width = exact_size(example.image, options)
    size = max(1, int(width)), max(1, int(height))
    require_room(len(example.image) * size[0] * size[1] * example.image.itemsize)
    image = np.array([cv2.resize(plane, size, interpolation=mode) for plane in example.image])
    boxes = example.boxes.copy()
    boxes[:, CORNERS] = boxes[:, CORNERS].clip(0, 1)
    if options.resize_mode == options.FIT_LARGE_SIZE_AND_PAD:
        image = _padded(image, options)
        shares = np.array([width / options.width, height / options.height] * 2)
        boxes[:, CORNERS] = boxes[:, CORNERS] * shares + (1 - shares) / 2
    return Example(image, boxes)


def on_canvas(
    image: Image, top: int, left: int, height: int, width: int, color: Sequence[float]
) -> Image:
    """`color` has one value, or one for each channel."""
    canvas = np.empty((len(image), height, width), image.dtype)
    values = np.rint(color).clip(0, 255) if image.dtype == np.uint8 else np.array(color)
    canvas[...] = values.astype(image.dtype)[:, None, None]
    canvas[:, top : top + image.shape[1], left : left + image.shape[2]] = image
    return canvas


def _padded(image: Image, options: ResizeParameter) -> Image:
    rows, columns = options.height - image.shape[1], options.width - image.shape[2]
    top, left = rows // 2, columns // 2
    if options.pad_mode == options.CONSTANT:
        color = list(options.pad_value) or [0.0]
        if len(color) not in (1, len(image)):
            raise DataError(f"it has {len(image)} channels, but pad_value has {len(color)}.")
        return on_canvas(image, top, left, options.height, options.width, color)
    margins = (0, 0), (top, rows - top), (left, columns - left)
    return np.pad(image, margins, "reflect" if options.pad_mode == options.MIRRORED else "edge")
