"""The calls of Pillow, tifffile and imagecodecs that decode an image, within a limit on pixels.

Importing this imports Pillow, so others do that at their first image. The other two are imported
only for a file that needs them.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from caffe_facade.errors import CaffeError, DataError
from caffe_facade.formats.sniff import describe
from caffe_facade.util import glog

_OPENCV_MAX_PIXELS = 2**30
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_COLORS = {0: "inverted", 1: "gray", 2: "RGB", 5: "CMYK"}
_TIFF_ALPHAS = {1: "multiplied", 2: "plain", 999: "plain"}  # Corel Draw writes 999.
_PNG_START, _CHUNK_FRAMING = b"\x89PNG\r\n\x1a\n", 12
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"gAMA", b"sRGB", b"IDAT", b"IEND")
_JPEG_START, _JPEG_END, _JPEG_SCAN = b"\xff\xd8", b"\xff\xd9", 0xDA
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # A marker and a length.
_HEADER_MARKERS = {*range(0xC0, 0xD0), 0xE1, _JPEG_SCAN}  # With the size, and EXIF.
_CODESTREAM = re.compile(rb"(?:\A|jp2c(?:.{8})??)(\xff\x4f\xff\x51)", re.DOTALL)
_ICC_BOX = b"colr\x02"


class BadImageError(DataError, UnidentifiedImageError):
    """Also Pillow's error, an `OSError`, which callers of `io.load_image` catch."""


class Tiff(NamedTuple):
    """The first page of a TIFF."""

    planes: NDArray[Any]  # (bands, height, width), as they lie and in their own type.
    colors: str  # "gray", "inverted" (grey whose zero is white), "RGB" or "CMYK".
    alpha: str | None  # "plain", or "multiplied" if the colours already are, by the next band.
    is_planar: bool
    orientation: int


@contextmanager
def decoding() -> Iterator[None]:
    """What a library raises in the block becomes a `DataError`."""
    try:
        yield
    except (CaffeError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception as error:  # Decoders raise errors of many kinds.
        raise BadImageError(f"the image cannot be decoded: {error}") from None


def open_image(content: bytes, formats: tuple[str, ...] | None = None) -> Image.Image:
    """Reads the header alone. A JPEG's pixels come from `jpeg`."""
    if content.startswith(_PNG_START):
        content = _without_png_metadata(content)
    elif content.startswith(_JPEG_START):
        content = _jpeg_header(content)[0]
    try:
        picture = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        if found := describe(content):
            raise BadImageError(f"it is {found}, not an image.") from None
        if content.startswith(_TIFF_STARTS):
            raise BadImageError("it is a TIFF whose kind of pixel cannot be read.") from None
        among = f" in any of the formats {', '.join(formats)}" if formats else ""
        raise BadImageError(f"it is not an image{among}, or its header is damaged.") from None
    _check_size(picture.width * picture.height)
    return picture


def tiff(content: bytes) -> Tiff | None:
    """None for other formats, and for TIFFs that Pillow renders: palette, fax, YCbCr and Lab."""
    if not content.startswith(_TIFF_STARTS):
        return None
    from tifffile import COMPRESSION, PLANARCONFIG, TiffFile

    pages = TiffFile(io.BytesIO(content)).pages
    page: Any = pages.first if pages else None
    if page is None or not prod(page.shaped):
        raise ValueError("it is a TIFF with no pixels. It may be cut short.")
    _check_size(page.imagedepth * page.imagelength * page.imagewidth)
    _check_size(max(prod(page.shaped), prod(page.chunks)) // 4)  # Four bands count as a pixel.
    colors = _TIFF_COLORS.get(page.photometric)
    if "PhotometricInterpretation" not in page.tags and page.samplesperpixel >= 3:
        colors = "RGB"  # As libtiff assumes. To tifffile it would be inverted grey.
    if not colors or np.min(page.bitspersample) < 8 or page.compression == COMPRESSION.OJPEG:
        return None
    if not page.planarconfig:  # Some writers leave 0 there, which tifffile takes for planes.
        return None
    lengths = page.tags.valueof("StripByteCounts", 0)
    if len(page.dataoffsets) == 1 and page.dataoffsets[0] and not np.any(lengths):
        # As libtiff assumes of a lone strip with no length. To tifffile it would be black.
        page.databytecounts = (len(content) - page.dataoffsets[0],)
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        if start + length > len(content) and not page.is_contiguous:  # tifffile would pad it.
            raise ValueError("it is a TIFF that is cut short.")
        if length and page.compression == COMPRESSION.JPEG:
            open_image(content[start : start + length])  # The strip states a size of its own.
    # Of the two axes for bands, one has a size of 1.
    planes = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0].transpose(0, 3, 1, 2)
    return Tiff(
        planes.reshape(-1, page.imagelength, page.imagewidth),
        colors,
        _TIFF_ALPHAS.get(page.extrasamples[0]) if page.extrasamples else None,
        page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.SEPARATE,
        int(page.tags.valueof("Orientation", 1)),
    )


def exif_orientation(picture: Image.Image) -> int:
    """Pillow's `getexif` also takes one from XMP, which OpenCV does not read."""
    if "exif" not in picture.info:
        return 1
    exif = Image.Exif()
    try:
        exif.load(picture.info["exif"])
        return int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata is no reason to refuse the pixels.
        return 1


def turned(planes: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Planes of shape (channels, height, width), as that EXIF orientation displays them."""
    if orientation in (5, 6, 7, 8):
        planes = planes.swapaxes(1, 2)
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return planes[:, :: -1 if down else 1, :: -1 if across else 1]


def jpeg(content: bytes, mode: str, size: tuple[int, int]) -> Image.Image:
    """As in OpenCV, an error counts only if it comes before libjpeg has given every pixel."""
    layout = "CMYK;I" if mode == "CMYK" else mode
    picture = Image.new(mode, size)
    try:
        picture.frombytes(content, "jpeg", layout, "")
    except ValueError:
        # Pillow does not say how far it got. Two backgrounds agree only if both are covered.
        other = Image.new(mode, size, 1)
        try:
            other.frombytes(content, "jpeg", layout, "")
        except ValueError:
            if other != picture:
                raise ValueError("its JPEG data is damaged or cut short.") from None
        glog.warning("Corrupt JPEG data: ignoring a stray marker and all that follows it")
    return picture


def with_jpeg_end(content: bytes) -> bytes:
    """Public data sets hold files that end early. Caffe trains on them, as libjpeg fills them."""
    if content.rfind(_JPEG_END, _jpeg_header(content)[1]) >= 0:
        return content
    glog.warning("Premature end of JPEG file")
    return content + _JPEG_END


def wide_png_colors(content: bytes) -> NDArray[Any] | None:
    """(height, width, channels), if a PNG has colours of 16 bits. Pillow gives 8 of them."""
    if content[24:26] not in (b"\x10\x02", b"\x10\x06"):  # IHDR's bit depth and colour type.
        return None
    from imagecodecs import png_decode

    return np.asarray(png_decode(_without_png_metadata(content)))


def wide_jpeg_2000(content: bytes, picture: Image.Image, rounded: bool) -> Image.Image:
    """A JPEG 2000 picture, brought to 8 bits by imagecodecs wherever Pillow would narrow it.

    Pillow would round the brightest to 256, and so to 0. It alone enlarges subsampled planes.
    """
    bands, found = len(picture.getbands()), _CODESTREAM.search(content)
    if picture.mode.startswith(("I", "P")) or not found:  # Wide grey and palettes stay whole.
        return picture
    codestream = content[found.start(1) :]
    components = codestream[42 : 42 + 3 * bands]  # SIZ has each one's depth and two steps.
    is_signed, top_bit = divmod(components[0], 128)
    if top_bit < 8 or components != bytes([components[0], 1, 1]) * bands:
        return picture
    from imagecodecs import jpeg2k_decode

    open_image(codestream)  # It states a size of its own.
    has_profile = _ICC_BOX in content[: found.start()]  # Which only imagecodecs would apply.
    samples = np.asarray(jpeg2k_decode(codestream if has_profile else content), np.int32)
    samples += (is_signed << top_bit) + (rounded << top_bit - 8)
    narrow = np.minimum(samples >> top_bit - 7, 255).astype(np.uint8)
    return Image.frombytes(picture.mode, picture.size, narrow.tobytes())


def netpbm_samples(content: bytes, picture: Any) -> NDArray[Any] | None:
    """A PGM's or PPM's samples, if Pillow would stretch them to its maximum and OpenCV not."""
    if picture.mode not in ("L", "I", "RGB"):
        return None
    decoder, _, offset, arguments = picture.tile[0]
    shape = picture.height, picture.width, len(picture.mode)
    if decoder == "ppm":
        return np.ndarray(shape, ">u2" if arguments[-1] > 255 else np.uint8, content, offset)
    if decoder == "ppm_plain" and arguments[-1] > 255:
        numbers = re.sub(rb"#.*", b"", content[offset:]).split()[: prod(shape)]
        return np.array([int(number) for number in numbers], np.uint16).reshape(shape)
    return None


def _jpeg_header(content: bytes) -> tuple[bytes, int]:
    """What describes the pixels, and where they start. Pillow refuses much that libjpeg skips."""
    kept, at = [_JPEG_START], len(_JPEG_START)
    while found := _JPEG_SEGMENT.search(content, at):
        marker, at = found[1][0], found.start(2) + int.from_bytes(found[2])
        if marker in _HEADER_MARKERS:
            kept.append(content[found.start() : at])
        if marker == _JPEG_SCAN:
            break
    return b"".join(kept), at


def _without_png_metadata(content: bytes) -> bytes:
    """Pillow refuses metadata that is damaged or long, where libpng skips it."""
    kept, at = [_PNG_START], len(_PNG_START)
    while at < len(content):
        end = at + int.from_bytes(content[at : at + 4]) + _CHUNK_FRAMING
        if content[at + 4 : at + 8] in _PIXEL_CHUNKS:
            kept.append(content[at:end])
        at = end
    return b"".join(kept)


def _check_size(pixels: int) -> None:
    if pixels > _pixel_limit():
        raise _too_large()


def _pixel_limit() -> int:
    return int(min(2 * (Image.MAX_IMAGE_PIXELS or _OPENCV_MAX_PIXELS), _OPENCV_MAX_PIXELS))


def _too_large() -> DataError:
    limit = _pixel_limit()
    return DataError(f"the image is too large: its header is past the limit of {limit:,} pixels.")
