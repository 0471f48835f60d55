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
    from caffe_facade.data.image_files import Tiff

Pixels = NDArray[np.uint8]
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "GIF", "SUN")
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}
_GAMMA_CHUNK, _SRGB_CHUNK, _SRGB_GAMMA = b"\0\0\0\4gAMA", b"\0\0\0\1sRGB", 0.45455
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
    from caffe_facade.data import image_files as files

    with files.decoding():
        if content.startswith(files.JPEG_START):
            pixels = _jpeg(content, colors)
        elif content.startswith(files.PNG_START):
            pixels = _png(content, files.png(content), colors)
        elif tiff := files.tiff(content):
            pixels = _bgr(files.turned(_tiff_planes(tiff).transpose(1, 2, 0), tiff.orientation))
        else:
            pixels = _other_format(content)
    if colors is Colors.STORED or (colors is Colors.GRAY and len(pixels) == 1):
        return pixels
    if colors is Colors.COLOR:
        return pixels.repeat(3, axis=0) if len(pixels) == 1 else pixels[:3]
    return np.asarray((_mix(pixels[:3], (1868, 9617, 4899)) + 2**13) >> 14, np.uint8)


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


def _jpeg(content: bytes, colors: Colors) -> Pixels:
    from caffe_facade.data import image_files as files

    header, has_end = files.jpeg_header(content)
    if (
        not has_end
    ):  # Public data sets hold such files. Caffe trains on them, as libjpeg fills them.
        glog.warning("Premature end of JPEG file")
    samples = files.jpeg(content, header, gray=colors is Colors.GRAY)
    if header.mode == "CMYK":
        light = samples[..., 3:].astype(np.int32)
        samples = np.asarray(light - ((255 - samples[..., :3]) * light >> 8), np.uint8)
    orientation = 1 if colors is Colors.STORED else files.exif_orientation(header)
    return _bgr(files.turned(samples, orientation))


def _png(content: bytes, samples: NDArray[Any], colors: Colors) -> Pixels:
    count = samples.shape[2]
    if colors is Colors.GRAY and count > 2:
        header = content[: content.find(b"IDAT")]
        stated = int.from_bytes(header.partition(_GAMMA_CHUNK)[2][:4]) / 100_000
        return _png_gray(_bgr(samples)[:3], _SRGB_GAMMA if _SRGB_CHUNK in header else stated)
    return _high_bytes(_bgr(samples[..., [0, 0, 0, 1]] if count == 2 else samples))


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


def _tiff_planes(tiff: Tiff) -> Pixels:
    """OpenCV leaves these to libtiff, which rounds wide colours and multiplies them by alpha."""
    planes = tiff.samples.transpose(2, 0, 1)
    size = planes.itemsize
    if size > 2 or planes.dtype.kind not in "iu":
        kind = f"{8 * size} bits" if size > 2 else "floats"
        raise DataError(f"it is a TIFF of {kind}, which Caffe cannot read. Save it with 8 or 16.")
    planes = planes[:4].view(f"u{size}")
    if tiff.colors == "CMYK":
        light = 255 - _high_bytes(planes).astype(np.uint16)
        return np.asarray([*(light[:3] * light[3] // 255), np.full_like(light[3], 255)], np.uint8)
    if tiff.colors == "inverted":
        return _high_bytes(~planes[:1])
    if tiff.colors == "gray" and not tiff.is_planar:
        return _high_bytes(planes[:1])
    if size == 2:
        planes = ((planes.astype(np.uint32) + 128) // 257).astype(np.uint8)
    count = 3 if tiff.colors == "RGB" else 1
    if tiff.alpha == "plain":
        planes[:count] = (planes[:count].astype(np.uint16) * planes[count] + 127) // 255
    has_alpha = tiff.colors == "RGB" and (tiff.samples.shape[2] == 4 or tiff.alpha is not None)
    return planes[: count + has_alpha]


def _other_format(content: bytes) -> Pixels:
    from caffe_facade.data import image_files as files

    picture = files.open_image(content, _FORMATS)
    if picture.format == "JPEG2000":
        picture = files.wide_jpeg_2000(content, picture, rounded=False)
    elif picture.format == "PPM" and (wide := files.netpbm_samples(content, picture)) is not None:
        return _high_bytes(_bgr(wide))
    if picture.mode.startswith("I"):  # Grey of 16 bits.
        return _high_bytes(np.asarray(picture))[None]
    if picture.mode in ("1", "L", "F"):
        return np.asarray(picture.convert("L"))[None]
    has_alpha = "A" in picture.mode or "transparency" in picture.info
    return _bgr(np.asarray(picture.convert("RGBA" if has_alpha else "RGB")))


def _bgr(samples: NDArray[Any]) -> NDArray[Any]:
    """From (height, width, channels) in the order RGB or RGBA."""
    planes = samples.transpose(2, 0, 1)
    return planes[[2, 1, 0, 3]] if len(planes) == 4 else planes[::-1]


def _high_bytes(planes: NDArray[Any]) -> Pixels:
    return np.asarray(planes >> 8 if planes.itemsize > 1 else planes, np.uint8)


def _mix(pixels: NDArray[Any], weights: tuple[int, int, int]) -> NDArray[np.int32]:
    total: NDArray[np.int32] = np.einsum("c,chw->hw", np.array(weights, np.int32), pixels)
    return total[None]
