"""Decodes and resizes images to the pixels that OpenCV gives Caffe.

Pixels are bytes of shape (channels, height, width). Colours are in the order BGR or BGRA.
"""

from __future__ import annotations

import io
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from caffe_facade.errors import DataError, UsageError, located
from caffe_facade.formats.files import read_bytes
from caffe_facade.util import glog

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Pixels = NDArray[np.uint8]
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "GIF", "SUN")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}
_PLAIN_ALPHA = (2,)  # A TIFF's extra samples, if its colours are not yet multiplied.
_SRGB_GAMMA = 0.45455
_WEIGHT_ONE = 2**11  # OpenCV interpolates bytes in fixed point.


class Colors(Enum):
    STORED = auto()
    COLOR = auto()
    GRAY = auto()


def read_image(path: str, colors: Colors, size: tuple[int, int] | None = None) -> Pixels:
    """`size` is a height and a width to resize to."""
    content = read_bytes(path)
    with located(path):
        pixels = decode(content, colors)
    return resize(pixels, *size) if size else pixels


def decode(content: bytes, colors: Colors) -> Pixels:
    from caffe_facade.data.image_files import BadImageError, without_png_metadata

    try:
        return _decode(content, colors)
    except BadImageError:
        if bare := without_png_metadata(content):  # libpng skips what it cannot read of that.
            return _decode(bare, colors)
        if not content.startswith(_JPEG_START) or content.endswith(_JPEG_END):
            raise
    # Public data sets hold such files, and Caffe trains on them.
    pixels = _decode(content + _JPEG_END, colors)
    glog.warning("Premature end of JPEG file")
    return pixels


def encode(pixels: Pixels, extension: str) -> bytes:
    """`pixels` has one channel or three."""
    from PIL import Image

    kind, content = format_of(extension), io.BytesIO()
    picture = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels[::-1].transpose(1, 2, 0))
    try:
        picture.save(content, kind, **_SAVE_OPTIONS.get(kind, {}))
    except (OSError, ValueError) as error:
        raise DataError(f"the image cannot be encoded as {kind}: {error}") from None
    return content.getvalue()


def format_of(extension: str) -> str:
    from PIL import Image

    kind = Image.registered_extensions().get(f".{extension.lower().lstrip('.')}", "")
    if kind not in _FORMATS or kind not in Image.SAVE:
        raise UsageError(f"{extension!r} is not an image type to encode as, such as png or jpg.")
    return kind


def resize(pixels: Pixels, height: int, width: int) -> Pixels:
    """Bilinear, with no anti-aliasing."""
    if pixels.shape[1:] == (height, width):
        return pixels
    rows, row_weights = _neighbours(pixels.shape[1], height)
    columns, column_weights = _neighbours(pixels.shape[2], width)
    total = np.full((len(pixels), height, width), 2, np.int32)
    pixels = np.ascontiguousarray(pixels)
    for row, row_weight in zip(rows, row_weights, strict=True):
        lines = pixels.take(row, 1)
        mixed = lines.take(columns[0], 2) * column_weights[0]
        mixed += lines.take(columns[1], 2) * column_weights[1]
        mixed >>= 4
        mixed *= row_weight[:, None]
        mixed >>= 16
        total += mixed
    total >>= 2
    return total.astype(np.uint8)


def _neighbours(old: int, new: int) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """The two old pixels around each new one, and their weights. Both have shape (2, new)."""
    places = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    before = np.floor(places)
    weights = np.rint(np.stack([1 - (places - before), places - before]) * _WEIGHT_ONE)
    indices = np.stack([before, before + 1]).clip(0, old - 1)
    return indices.astype(np.intp), weights.astype(np.int32)


def _decode(content: bytes, colors: Colors) -> Pixels:
    from caffe_facade.data import image_files as files

    with files.open_image(content, _FORMATS) as picture:
        kind = picture.format
        gamma = _SRGB_GAMMA if "srgb" in picture.info else picture.info.get("gamma", 1)
        if colors is Colors.GRAY and picture.mode == "RGB":
            picture.draft("L", None)  # A JPEG's own luminance. Other formats ignore this.
        if colors is Colors.GRAY and kind == "PNG" and files.is_wide(picture):
            return _png_gray(_bgr(files.stored_colors(content, picture))[:3], gamma)
        if kind == "TIFF":
            pixels = _tiff_planes(content, picture)
        elif (samples := files.netpbm_samples(content, picture)) is not None:
            pixels = _high_bytes(_bgr(samples))
        else:
            pixels = _planes(picture)
        if colors is not Colors.STORED and kind in ("JPEG", "MPO") and "exif" in picture.info:
            pixels = files.turned(pixels, files.exif_orientation(picture))
    if colors is Colors.STORED or (colors is Colors.GRAY and len(pixels) == 1):
        return pixels
    if colors is Colors.COLOR:
        return pixels.repeat(3, axis=0) if len(pixels) == 1 else pixels[:3]
    if kind == "PNG":
        return _png_gray(pixels[:3], gamma)
    return np.asarray((_mix(pixels[:3], (1868, 9617, 4899)) + 2**13) >> 14, np.uint8)


def _png_gray(planes: NDArray[Any], gamma: float) -> Pixels:
    """OpenCV leaves these to libpng, which mixes linear light if the file states a gamma."""
    weights, is_wide = (3737, 19234, 9797), planes.itemsize == 2
    if gamma <= 0 or abs(gamma - 1) <= 0.05:
        gray = (_mix(planes, weights) + 2**14 * is_wide) >> 15
        return _high_bytes(gray.astype(planes.dtype))
    most, shift = (2**16 - 1, 5) if is_wide else (255, 0)  # Its tables go by 11 bits at most.
    to_linear, from_linear = (
        np.rint(most * np.linspace(0, 1, (most >> shift) + 1) ** power).astype(planes.dtype)
        for power in (1 / gamma, gamma)
    )
    gray = from_linear[(_mix(to_linear[planes >> shift], weights) + 2**14) >> 15 >> shift]
    return _high_bytes(np.where((planes == planes[0]).all(axis=0), planes[0], gray))


def _tiff_planes(content: bytes, picture: Picture) -> Pixels:
    """OpenCV leaves these to libtiff, which rounds wide colours and multiplies them by alpha."""
    from caffe_facade.data.image_files import Tag, stored_colors, tiff_tag

    if 32 in (tiff_tag(picture, Tag.BitsPerSample) or ()):
        raise DataError("it is a TIFF of 32 bits, which Caffe cannot read. Save it with 8 or 16.")
    if picture.mode in ("RGB", "RGBA"):
        planes = _bgr(stored_colors(content, picture))
        if planes.itemsize == 2:
            planes = ((planes.astype(np.uint32) + 128) // 257).astype(np.uint8)
        if len(planes) == 4 and tiff_tag(picture, Tag.ExtraSamples) == _PLAIN_ALPHA:
            planes[:3] = (planes[:3].astype(np.uint16) * planes[3] + 127) // 255
        return planes
    if picture.mode == "CMYK":
        light = 255 - _bgr(np.asarray(picture, np.uint16))
        return np.asarray([*(light[:3] * light[3] // 255), np.full_like(light[3], 255)], np.uint8)
    if picture.mode.startswith("I;16") and tiff_tag(picture, Tag.PhotometricInterpretation) == 0:
        return ~_planes(picture)  # Zero is white, which Pillow obeys only up to 8 bits.
    return _planes(picture)[:1] if picture.mode == "LA" else _planes(picture)


def _bgr(samples: NDArray[Any]) -> NDArray[Any]:
    """From (height, width, channels) in the order RGB or RGBA."""
    planes = samples.transpose(2, 0, 1)
    return planes[[2, 1, 0, 3]] if len(planes) == 4 else planes[::-1]


def _high_bytes(planes: NDArray[Any]) -> Pixels:
    return np.asarray(planes >> 8 if planes.itemsize > 1 else planes, np.uint8)


def _mix(pixels: NDArray[Any], weights: tuple[int, int, int]) -> NDArray[np.int32]:
    total: NDArray[np.int32] = np.einsum("c,chw->hw", np.array(weights, np.int32), pixels)
    return total[None]


def _planes(picture: Picture) -> Pixels:
    mode = picture.mode
    if mode.startswith("I"):  # Grey of 16 bits. Pillow itself takes the high byte of colours.
        return _high_bytes(np.asarray(picture))[None]
    if mode in ("1", "L", "F"):
        return np.asarray(picture.convert("L"))[None]
    if mode == "CMYK" and picture.format in ("JPEG", "MPO"):
        inks = np.asarray(picture, np.int32).transpose(2, 0, 1)
        light = 255 - inks[3]
        return np.asarray(light - (inks[2::-1] * light >> 8), np.uint8)
    target = "RGBA" if "A" in mode or "transparency" in picture.info else "RGB"
    # Pillow holds the GIL for this. It keeps four bytes a pixel, and is quickest to give them all.
    content = (picture if mode == target else picture.convert(target)).tobytes(
        "raw", target.ljust(4, "X")
    )
    samples = np.frombuffer(content, np.uint8).reshape(picture.height, -1, 4)
    return _bgr(samples[..., : len(target)])
