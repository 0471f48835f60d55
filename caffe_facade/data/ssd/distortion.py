"""What `distort_param` does: random changes of brightness, contrast, saturation and hue."""

import numpy as np

from caffe_facade.data.images import Pixels
from caffe_facade.data.opencv import opencv
from caffe_facade.data.ssd.options import require_rising
from caffe_facade.data.transform import Image
from caffe_facade.errors import DataError
from caffe_facade.proto.caffe_pb2 import DistortionParameter

_LEVELS = np.arange(256.0)
_HUE, _SATURATION = 0, 1  # Channels of HSV.
_HUES = 180  # In bytes, OpenCV counts a hue in steps of two degrees.


def check_distortion(options: DistortionParameter) -> None:
    for name in "brightness", "contrast", "saturation", "hue", "random_order":
        require_rising(options, 0, f"{name}_prob", 1)
    for name in "brightness", "hue":
        require_rising(options, 0, f"{name}_delta")
    for name in "contrast", "saturation":
        if getattr(options, f"{name}_prob"):
            require_rising(options, 0, f"{name}_lower", f"{name}_upper")


def distorted(image: Image, options: DistortionParameter, random: np.random.Generator) -> Pixels:
    """Each step rounds to bytes, so it is a table of what each of the 256 levels becomes."""
    if image.dtype != np.uint8 or len(image) not in (1, 3):
        raise DataError(
            f"distort_param needs 1 or 3 channels of bytes, but it has {len(image)} of "
            f"{image.dtype}. For an image with an alpha channel, set force_color."
        )
    cv2, has_color = opencv(), len(image) == 3
    pixels = cv2.merge(list(image))

    def shifted(delta: float) -> Pixels:
        return _bytes(_LEVELS + random.uniform(-delta, delta))

    def scaled(lower: float, upper: float) -> Pixels:
        return _bytes(_LEVELS * random.uniform(lower, upper))

    has_contrast, is_contrast_first = random.random(2) < (options.contrast_prob, 0.5)
    if random.random() < options.brightness_prob:
        pixels = cv2.LUT(pixels, shifted(options.brightness_delta))
    if has_contrast and is_contrast_first:
        pixels = cv2.LUT(pixels, scaled(options.contrast_lower, options.contrast_upper))
    if has_color and random.random() < options.saturation_prob:
        table = scaled(options.saturation_lower, options.saturation_upper)
        pixels = _mapped_in_hsv(pixels, _SATURATION, table)
    if has_color and random.random() < options.hue_prob:
        # As in the fork, which trained the published models, a hue wraps upwards but stops at 0.
        pixels = _mapped_in_hsv(pixels, _HUE, shifted(options.hue_delta) % _HUES)
    if has_contrast and not is_contrast_first:
        pixels = cv2.LUT(pixels, scaled(options.contrast_lower, options.contrast_upper))
    planes: Pixels = np.array(cv2.split(pixels))
    return random.permutation(planes) if random.random() < options.random_order_prob else planes


def _bytes(levels: Image) -> Pixels:
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def _mapped_in_hsv(pixels: Image, channel: int, table: Pixels) -> Image:
    """`pixels` has its channels last."""
    cv2 = opencv()
    hsv = cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV)
    hsv[..., channel] = cv2.LUT(hsv[..., channel], table)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR))
