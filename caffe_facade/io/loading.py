"""Reads an image as pycaffe does through scikit-image."""

import os
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import located
from caffe_facade.formats.files import AnyPath
from caffe_facade.ops.protocol import HostArray

if TYPE_CHECKING:
    from caffe_facade.data.image_files import Tiff

_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's weights, which are not OpenCV's.
_ORIENTATION_TAG = 274
_URL_SCHEMES = ("http://", "https://", "ftp://", "file://")


def load_image(filename: AnyPath | IO[bytes], color: bool = True) -> HostArray:
    """A file, URL or stream as float32 in [0, 1], of shape (height, width, 3) in RGB order.

    Without `color` it has one channel. Transparency and EXIF orientation are ignored.
    In colour, a TIFF of two bands, or of more than four, keeps them all.
    """
    name, content = _fetch(filename)
    with located(name):
        planes = _planes(content)
        most = _most(planes)
        if len(planes) > 2 and not color:
            planes = np.einsum("chw,c->hw", planes[:3], _LUMINANCE)[np.newaxis]
        pixels = planes[: None if color else 1].transpose(1, 2, 0)
        image: HostArray = np.divide(pixels, most, out=np.empty(pixels.shape, np.float32))
        if color and len(planes) == 1:
            image = image.repeat(3, axis=2)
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


def _planes(content: bytes) -> NDArray[Any]:
    """(bands, height, width), in the type whose range they are scaled by."""
    from caffe_facade.data import image_files as files

    with files.decoding():
        if tiff := files.tiff(content):
            return _tiff_planes(tiff)
        image = files.open_image(content)
        orientation = getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG, 1)
        if image.format == "JPEG":
            image = files.jpeg(content, image.mode, image.size)
        elif image.format == "JPEG2000":
            image = files.wide_jpeg_2000(content, image, rounded=True)
        if image.mode == "I" and image.format in ("PNG", "PPM"):  # Pillow widens their 16 bits.
            pixels = np.asarray(image, np.uint16)
        elif image.mode in ("L", "RGB", "F") or image.mode.startswith("I"):
            pixels = np.asarray(image)
        else:
            pixels = np.asarray(image.convert("RGBA"))[..., :3]
    # Pillow turns a TIFF upright, and scikit-image does not. All but two turns undo themselves.
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    return files.turned(planes, {6: 8, 8: 6}.get(orientation, orientation))


def _tiff_planes(tiff: "Tiff") -> NDArray[Any]:
    planes = tiff.planes
    if planes.dtype.kind == "c":
        raise ValueError("it is a TIFF of complex numbers.")
    if tiff.colors == "CMYK":
        most = _most(planes)
        light = (most - planes[:3]) * (1 - planes[3] / most)
        planes = (light if most == 1 else np.rint(light)).astype(planes.dtype)
    elif tiff.colors == "inverted" and planes.dtype == np.uint8:
        planes = ~planes
    if len(planes) == 4 or (len(planes) == 2 and tiff.alpha is not None):
        return planes[:-1]
    return planes


def _most(samples: NDArray[Any]) -> int:
    return int(np.iinfo(samples.dtype).max) if samples.dtype.kind in "iu" else 1
