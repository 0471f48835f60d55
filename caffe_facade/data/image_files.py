"""Opens image files with Pillow, within a limit, and gets at the samples that it would alter.

Importing this imports Pillow, so others do that at their first image.
"""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from caffe_facade.errors import CaffeError, DataError
from caffe_facade.formats.sniff import describe

Tag = ExifTags.Base
_OPENCV_MAX_PIXELS = 2**30
_PNG_START, _CHUNK_FRAMING = b"\x89PNG\r\n\x1a\n", 12
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"gAMA", b"sRGB", b"IDAT", b"IEND")
_WIDE_COLORS = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class BadImageError(DataError, UnidentifiedImageError):
    """Also Pillow's error, an `OSError`, which callers of `io.load_image` catch."""


@contextmanager
def open_image(content: bytes, formats: tuple[str, ...] | None = None) -> Iterator[Image.Image]:
    """Reads the header alone. What Pillow raises, then or in the block, becomes a `DataError`."""
    try:
        with Image.open(io.BytesIO(content), formats=formats) as picture:
            if picture.width * picture.height > _OPENCV_MAX_PIXELS:
                raise _too_large(_OPENCV_MAX_PIXELS)
            yield picture
    except (CaffeError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(min(2 * (Image.MAX_IMAGE_PIXELS or 0), _OPENCV_MAX_PIXELS)) from None
    except UnidentifiedImageError:
        if found := describe(content):
            raise BadImageError(f"it is {found}, not an image.") from None
        among = f" in any of the formats {', '.join(formats)}" if formats else ""
        raise BadImageError(f"it is not an image{among}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise BadImageError(f"the image cannot be decoded: {error}") from None


def tiff_tag(picture: Image.Image, tag: int) -> Any:
    """None for any other format. Loading the picture removes its orientation."""
    return getattr(picture, "tag_v2", {}).get(tag)


def exif_orientation(picture: Image.Image) -> int:
    """Pillow's `getexif` also takes one from XMP, which OpenCV does not read."""
    exif = Image.Exif()
    try:
        exif.load(picture.info.get("exif", b""))
        return int(exif.get(Tag.Orientation, 1))
    except Exception:  # Damaged metadata is no reason to refuse the pixels.
        return 1


def turned(planes: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Planes of shape (channels, height, width), as that EXIF orientation displays them."""
    if orientation in (5, 6, 7, 8):
        planes = planes.swapaxes(1, 2)
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return planes[:, :: -1 if down else 1, :: -1 if across else 1]


def stored_colors(content: bytes, picture: Image.Image) -> NDArray[Any]:
    """An RGB(A) PNG's or TIFF's (height, width, channels) samples, in their 8 or 16 bits.

    Pillow keeps only high bytes, and divides by a TIFF's associated alpha. It gives up the rest
    when told that the file has the other byte order, and a plain alpha.
    """
    layout = _layout(picture).replace("RGBa", "RGBA")
    high = _unpacked(picture, layout)
    if not (wide := _WIDE_COLORS.fullmatch(layout)):
        return high
    with open_image(content) as again:
        return high.astype(np.uint16) << 8 | _unpacked(again, wide[1] + _OTHER_END[wide[2]])


def is_wide(picture: Image.Image) -> bool:
    """Whether a PNG or TIFF picture, not yet loaded, has colours of 16 bits."""
    return bool(_WIDE_COLORS.fullmatch(_layout(picture)))


def netpbm_samples(content: bytes, picture: Image.Image) -> NDArray[Any] | None:
    """A PGM's or PPM's samples, if Pillow would stretch them to its maximum and OpenCV not."""
    if picture.format != "PPM" or picture.mode not in ("L", "I", "RGB"):
        return None
    decoder, _, offset, arguments = _tiles(picture)[0]
    shape = picture.height, picture.width, len(picture.mode)
    if decoder == "ppm":
        return np.ndarray(shape, ">u2" if arguments[-1] > 255 else np.uint8, content, offset)
    if decoder == "ppm_plain" and arguments[-1] > 255:
        numbers = re.sub(rb"#.*", b"", content[offset:]).split()[: prod(shape)]
        return np.array([int(number) for number in numbers], np.uint16).reshape(shape)
    return None


def without_png_metadata(content: bytes) -> bytes | None:
    """Only the chunks that decide the pixels. None unless it is a PNG that has others."""
    if not content.startswith(_PNG_START):
        return None
    kept, at = [_PNG_START], len(_PNG_START)
    while at < len(content):
        end = at + int.from_bytes(content[at : at + 4]) + _CHUNK_FRAMING
        if content[at + 4 : at + 8] in _PIXEL_CHUNKS:
            kept.append(content[at:end])
        at = end
    return bare if len(bare := b"".join(kept)) < len(content) else None


def _too_large(limit: int) -> DataError:
    return DataError(f"the image is too large: its header is past the limit of {limit:,} pixels.")


def _tiles(picture: Any) -> list[Any]:
    """Pillow's plan for decoding. Each is a decoder, a region, an offset and arguments."""
    return list(picture.tile)


def _layout(picture: Image.Image) -> str:
    arguments = _tiles(picture)[0][3]
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _unpacked(picture: Any, layout: str) -> NDArray[np.uint8]:
    if layout != _layout(picture):
        for number, tile in enumerate(picture.tile):
            fields = *tile[:3], layout if isinstance(tile[3], str) else (layout, *tile[3][1:])
            picture.tile[number] = getattr(tile, "_make", tuple)(fields)  # Named from Pillow 11.
    return np.asarray(picture)
