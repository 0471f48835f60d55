"""The calls that decode an image, within a limit on pixels.

JPEG and PNG go through imagecodecs to libjpeg and libpng, which Caffe uses too. tifffile reads
TIFFs, and Pillow the rest. Samples have the shape (height, width, channels).
Importing this imports those packages, so others do that at their first image.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import COMPRESSION, TiffFile

from caffe_facade.errors import CaffeError, DataError
from caffe_facade.formats.sniff import describe
from caffe_facade.util import glog

JPEG_START, PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_COLORS = {0: "inverted", 1: "gray", 2: "RGB", 5: "CMYK"}
_TIFF_ALPHAS = {1: "multiplied", 2: "plain", 999: "plain"}  # Corel Draw writes 999.
_OPENCV_MAX_PIXELS = 2**30
_JPEG_END, _JPEG_SCAN = b"\xff\xd9", 0xDA
_JPEG_COLORS = {"L": "GRAYSCALE", "RGB": "RGB", "CMYK": "CMYK"}
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # A marker and a length.
_HEADER_MARKERS = {*range(0xC0, 0xD0), 0xE1, _JPEG_SCAN}  # With the size, and EXIF.
_CODESTREAM = re.compile(rb"(?:\A|jp2c(?:.{8})??)(\xff\x4f\xff\x51)", re.DOTALL)
_ICC_BOX = b"colr\x02"


class BadImageError(DataError, UnidentifiedImageError):
    """Also Pillow's error, an `OSError`, which callers of `io.load_image` catch."""


class Tiff(NamedTuple):
    """The first page of a TIFF."""

    samples: NDArray[Any]  # In their own type.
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
    """Reads the header alone."""
    try:
        picture = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        if found := describe(content):
            raise BadImageError(f"it is {found}, not an image.") from None
        among = f" in any of the formats {', '.join(formats)}" if formats else ""
        raise BadImageError(f"it is not an image{among}, or its header is damaged.") from None
    _check_size(picture.width * picture.height)
    return picture


def jpeg_header(content: bytes) -> tuple[Image.Image, bool]:
    """Also says if the file has its end. Pillow refuses segments that libjpeg skips, so they go."""
    kept, at = [JPEG_START], len(JPEG_START)
    while found := _JPEG_SEGMENT.search(content, at):
        marker, at = found[1][0], found.start(2) + int.from_bytes(found[2])
        if marker in _HEADER_MARKERS:
            kept.append(content[found.start() : at])
        if marker == _JPEG_SCAN:
            break
    return open_image(b"".join(kept)), content.rfind(_JPEG_END, at) >= 0


def jpeg(content: bytes, header: Image.Image, gray: bool = False) -> NDArray[np.uint8]:
    """Grey, RGB or inverted CMYK. With `gray`, an RGB file gives its own luminance."""
    mode = "L" if gray and header.mode == "RGB" else header.mode
    samples = np.zeros((header.height, header.width, len(mode)), np.uint8)
    try:
        imagecodecs.jpeg8_decode(content, outcolorspace=_JPEG_COLORS[mode], out=samples)
    except imagecodecs.Jpeg8Error as error:
        # libjpeg fails either before its first pixel or after its last. OpenCV forgives the latter.
        if not samples.any():
            raise
        glog.warning(f"Corrupt JPEG data, after which the rest is ignored: {error}")
    return samples


def png(content: bytes) -> NDArray[Any]:
    """Grey or RGB, with or without alpha, in 8 or 16 bits."""
    _check_size(int.from_bytes(content[16:20]) * int.from_bytes(content[20:24]))
    try:
        samples = np.atleast_3d(imagecodecs.png_decode(content))
    except (imagecodecs.PngError, ValueError):  # Its message is not always text.
        samples = np.atleast_3d(_png_by_pillow(content))
        glog.warning("libpng refuses this PNG, as Caffe would, so it may be damaged")
    return samples if content[25] else samples[..., :1]  # Plain grey has no alpha, even with tRNS.


def _png_by_pillow(content: bytes) -> NDArray[Any]:
    """Pillow forgives a wrong checksum, an unknown chunk, a missing end, and a vast width."""
    picture = open_image(content, ("PNG",))
    if picture.mode.startswith("I"):
        return np.asarray(picture, np.uint16)
    if picture.mode in ("1", "L", "LA"):
        return np.asarray(picture.convert("LA" if picture.mode == "LA" else "L"))
    has_alpha = "A" in picture.mode or "transparency" in picture.info
    return np.asarray(picture.convert("RGBA" if has_alpha else "RGB"))


def tiff(content: bytes) -> Tiff | None:
    """None for other formats, and for TIFFs that Pillow renders: palette, fax, YCbCr and Lab."""
    if not content.startswith(_TIFF_STARTS):
        return None
    pages = TiffFile(io.BytesIO(content)).pages
    page: Any = pages.first if pages else None
    if page is None or not prod(page.shaped):
        raise ValueError("it is a TIFF with no pixels. It may be cut short.")
    _check_size(page.imagedepth * page.imagelength * page.imagewidth)
    _check_size(max(prod(page.shaped), prod(page.chunks)) // 4)  # Four bands count as a pixel.
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        if start + length > len(content) and not page.is_contiguous:  # tifffile would pad it.
            raise ValueError("it is a TIFF that is cut short.")
        if length and page.compression == COMPRESSION.JPEG:
            jpeg_header(content[start : start + length])  # The strip states a size of its own.
    colors = _TIFF_COLORS.get(page.tags.valueof("PhotometricInterpretation"))
    # tifffile would guess wrongly where a file leaves out its strips' lengths or its layout.
    is_regular = any(page.databytecounts) and page.planarconfig and np.min(page.bitspersample) >= 8
    if not (colors and is_regular) or page.compression == COMPRESSION.OJPEG:
        return None
    # Bands lie either first or last, and the other of those axes has a size of 1.
    samples = np.moveaxis(page.asarray(maxworkers=1).reshape(page.shaped)[:, 0], 0, 2)
    return Tiff(
        samples.reshape(page.imagelength, page.imagewidth, -1),
        colors,
        _TIFF_ALPHAS.get(page.extrasamples[0]) if page.extrasamples else None,
        page.shaped[0] > 1,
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


def turned(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    """As that EXIF orientation displays them."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return samples[:: -1 if down else 1, :: -1 if across else 1]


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
    open_image(codestream)  # It states a size of its own.
    has_profile = _ICC_BOX in content[: found.start()]  # Which only imagecodecs would apply.
    samples = np.asarray(
        imagecodecs.jpeg2k_decode(codestream if has_profile else content), np.int32
    )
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


def _check_size(pixels: int) -> None:
    if pixels > _pixel_limit():
        raise _too_large()


def _pixel_limit() -> int:
    return int(min(2 * (Image.MAX_IMAGE_PIXELS or _OPENCV_MAX_PIXELS), _OPENCV_MAX_PIXELS))


def _too_large() -> DataError:
    limit = _pixel_limit()
    return DataError(f"the image is too large: its header is past the limit of {limit:,} pixels.")
