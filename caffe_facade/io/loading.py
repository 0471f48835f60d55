"""Reads an image as pycaffe does through scikit-image."""

import os
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import located
from caffe_facade.formats.files import AnyPath
from caffe_facade.ops.protocol import HostArray

_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's weights, which are not OpenCV's.
_URL_SCHEMES = ("http://", "https://", "ftp://", "file://")


def load_image(filename: AnyPath | IO[bytes], color: bool = True) -> HostArray:
    """A file, URL or stream as float32 in [0, 1], of shape (height, width, 3) in RGB order.

    Without `color` it has one channel. Transparency and EXIF orientation are ignored.
    """
    name, content = _fetch(filename)
    with located(name):
        pixels = _samples(content)
        most = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
        if pixels.ndim == 3 and not color:
            pixels = np.einsum("hwc,c->hw", pixels, _LUMINANCE)
        image: HostArray = np.divide(pixels, most, out=np.empty(pixels.shape, np.float32))
        if image.ndim == 2:
            image = np.repeat(image[..., np.newaxis], 3 if color else 1, axis=2)
    return image


def _fetch(source: AnyPath | IO[bytes]) -> tuple[str, bytes]:
    """A name for errors, and the content. A missing file raises what it does in pycaffe."""
    if not isinstance(source, str | bytes | os.PathLike):
        with suppress(AttributeError, OSError):
            source.seek(0)
        return str(getattr(source, "name", "The stream")), source.read()
    name = os.fsdecode(source)
    if name.startswith(_URL_SCHEMES):
        from urllib.request import urlopen

        with urlopen(name) as response:
            return name, response.read()
    with open(name, "rb") as stream:
        return name, stream.read()


def _samples(content: bytes) -> NDArray[Any]:
    """(height, width), or (height, width, 3), in the type whose range they are scaled by."""
    from caffe_facade.data.image_files import Tag, open_image, stored_colors, tiff_tag, turned

    with open_image(content) as image:
        orientation = tiff_tag(image, Tag.Orientation) or 1
        if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
            pixels = stored_colors(content, image)[..., :3]
        elif image.mode == "I" and image.format in ("PNG", "PPM"):  # Pillow widens their 16 bits.
            pixels = np.asarray(image, np.uint16)
        elif image.mode == "I" and tiff_tag(image, Tag.BitsPerSample) == (16,):
            pixels = np.asarray(image, np.int16)
        elif image.mode in ("L", "RGB", "F") or image.mode.startswith("I"):
            pixels = np.asarray(image)
        else:
            pixels = np.asarray(image.convert("RGBA"))[..., :3]
    # Pillow turns a TIFF upright, and scikit-image does not. All but two turns undo themselves.
    planes = turned(
        np.atleast_3d(pixels).transpose(2, 0, 1), {6: 8, 8: 6}.get(orientation, orientation)
    )
    return planes[0] if pixels.ndim == 2 else planes.transpose(1, 2, 0)
