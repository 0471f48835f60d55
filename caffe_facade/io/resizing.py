"""Resizes and crops images as pycaffe does."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe_facade.errors import ShapeError
from caffe_facade.ops.protocol import HostArray


def resize_image(im: ArrayLike, new_dims: Iterable[int], interp_order: int = 1) -> HostArray:
    """Resize a (height, width, channels) image to a height, a width and perhaps channels.

    One or three channels are resized as by scikit-image, which blurs before it shrinks. Any other
    number is resized as by `scipy.ndimage.zoom`, which aligns the corner pixels and does not blur.
    """
    image, size = np.asarray(im), tuple(int(side) for side in new_dims)
    if image.ndim != 3 or not image.size or len(size) not in (2, 3) or min(size) < 1:
        raise ShapeError(
            f"Cannot resize an image of shape {image.shape} to {size}. That takes a (height, "
            "width, channels) array, and a height and a width, all of them positive."
        )
    zoom = _zoom_smoothly if image.shape[2] in (1, 3) else _zoom_by_corners
    if size[2:] in ((), image.shape[2:]):  # Plane by plane is the same, and quicker.
        resized = np.dstack([zoom(p, size[:2], interp_order) for p in image.transpose(2, 0, 1)])
    else:
        resized = zoom(image, size, interp_order)
    if zoom is _zoom_smoothly and interp_order > 1:  # Splines overshoot.
        resized = resized.clip(image.min(), image.max())
    return resized.astype(np.float32)


def _zoom_smoothly(array: NDArray[Any], shape: Sequence[int], order: int) -> NDArray[Any]:
    from scipy import ndimage

    zoom = np.divide(shape, array.shape)
    sigma = np.maximum(0, (1 / zoom - 1) / 2)
    blurred = ndimage.gaussian_filter(array.astype(np.float64), sigma, mode="mirror")
    return np.asarray(ndimage.zoom(blurred, zoom, order=order, mode="mirror", grid_mode=True))


def _zoom_by_corners(array: NDArray[Any], shape: Sequence[int], order: int) -> NDArray[Any]:
    from scipy import ndimage

    zoom = np.divide(shape, array.shape)
    return np.asarray(ndimage.zoom(array, zoom, order=order, mode="mirror"))


def oversample(images: Iterable[ArrayLike], crop_dims: Iterable[int]) -> HostArray:
    """Ten crops of each (height, width, channels) image: corners, centre, and those mirrored."""
    height, width = (int(side) for side in crop_dims)
    crops = []
    for image in map(np.asarray, images):
        if image.ndim != 3 or image.shape[0] < height or image.shape[1] < width:
            raise ShapeError(f"Cannot crop {height} x {width} from an image of {image.shape}.")
        bottom, right = image.shape[0] - height, image.shape[1] - width
        corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
        plain = [image[y : y + height, x : x + width] for y, x in corners]
        crops += plain + [crop[:, ::-1] for crop in plain]
    return np.array(crops, np.float32)
