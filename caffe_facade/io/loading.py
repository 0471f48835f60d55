"""Reads an image: as pycaffe does through scikit-image, or as the data layers do."""

import os
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.data.images import Colors, read_image
from caffe_facade.errors import UsageError, located
from caffe_facade.formats.files import AnyPath
from caffe_facade.ops.protocol import HostArray

if TYPE_CHECKING:
    from caffe_facade.data.image_files import Tiff

_ORIENTATION_TAG = 274
_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's weights, which are not OpenCV's.
_URL_SCHEMES = ("http://", "https://", "ftp://", "file://")


def load_image(filename: AnyPath | IO[bytes], color: bool = True) -> HostArray:
    """A file, URL or stream as float32 in [0, 1], of shape (height, width, 3) in RGB order.

    Without `color` it has one channel. Transparency and EXIF orientation are ignored.
    In colour, a TIFF of two bands, or of more than four, keeps them all.
    """
    name, content = _fetch(filename)
    with located(name):
        pixels = _samples(content)
        most = _most(pixels)
        if not color:
            pixels = pixels[..., :3] @ _LUMINANCE if pixels.shape[2] > 2 else pixels[..., 0]
            pixels = pixels[..., np.newaxis]
        image: HostArray = np.divide(pixels, most, out=np.empty(pixels.shape, np.float32))
        if color and image.shape[2] == 1:
            image = image.repeat(3, axis=2)
    return image


def load_pixels(
    filename: AnyPath, color: bool = True, size: tuple[int, int] | None = None
) -> HostArray:
    """A file exactly as `convert_imageset` and `ImageData` read it, and so as training saw it.

    It is float32 from 0 to 255, of shape (3, height, width) in BGR order, or without `color` of
    one channel. `size` is a height and a width to resize to.
    """
    if size is not None and not (len(size) == 2 and all(0 < side < 2**15 for side in size)):
        raise UsageError(f"The size is a height and a width, from 1 to 32767, not {size!r}.")
    sides = None if size is None else (int(size[0]), int(size[1]))
    colors = Colors.COLOR if color else Colors.GRAY
    return read_image(os.fsdecode(filename), colors, sides).astype(np.float32)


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
    """(height, width, bands), in the type whose range they are scaled by."""
    from caffe_facade.data import image_files as files

    with files.decoding():
        if content.startswith(files.JPEG_START):
            header, has_end = files.jpeg_header(content)
            try:  # Scripts count on Pillow's error to weed out such files, or else turn it off.
                if not has_end:
                    files.open_image(content).load()
            except OSError:
                raise ValueError("it is a JPEG that is cut short.") from None
            samples = files.jpeg(content, header)
            if header.mode == "CMYK":
                return np.asarray(np.rint(samples[..., :3] * (samples[..., 3:] / 255)), np.uint8)
            return samples
        if content.startswith(files.PNG_START):
            samples = files.png(content)
            if samples.itemsize == 2 and samples.shape[2] > 1:  # scikit-image gets only 8 bits.
                samples = (samples >> 8).astype(np.uint8)
            return samples[..., : 3 if samples.shape[2] > 2 else 1]
        if tiff := files.tiff(content):
            return _tiff_bands(tiff)
        image = files.open_image(content)
        orientation = getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG, 1)
        if image.format == "JPEG2000":
            image = files.wide_jpeg_2000(content, image, rounded=True)
        if image.mode == "I" and image.format == "PPM":  # Pillow widens its 16 bits.
            samples = np.asarray(image, np.uint16)
        elif image.mode in ("L", "RGB", "F") or image.mode.startswith("I"):
            samples = np.asarray(image)
        else:
            samples = np.asarray(image.convert("RGBA"))[..., :3]
    # Pillow turns a TIFF upright, and scikit-image does not. All but two turns undo themselves.
    return files.turned(np.atleast_3d(samples), {6: 8, 8: 6}.get(orientation, orientation))


def _tiff_bands(tiff: "Tiff") -> NDArray[Any]:
    bands = tiff.samples
    if bands.dtype.kind == "c":
        raise ValueError("it is a TIFF of complex numbers.")
    if tiff.colors == "CMYK":
        most = _most(bands)
        light = (most - bands[..., :3]) * (1 - bands[..., 3:4] / most)
        bands = (light if most == 1 else np.rint(light)).astype(bands.dtype)
    elif tiff.colors == "inverted" and bands.dtype == np.uint8:
        bands = ~bands
    has_alpha = bands.shape[2] == 4 or (bands.shape[2] == 2 and tiff.alpha is not None)
    return bands[..., :-1] if has_alpha else bands


def _most(samples: NDArray[Any]) -> int:
    return int(np.iinfo(samples.dtype).max) if samples.dtype.kind in "iu" else 1
