"""Exact values here are those of OpenCV 4.5."""

import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from caffe_facade.data.images import Colors, decode, resize
from caffe_facade.errors import DataError


def saved(picture, kind="PNG", **options):
    content = io.BytesIO()
    picture.save(content, kind, **options)
    return content.getvalue()


def dot(mode, color):
    return Image.new(mode, (1, 1), color)


def srgb():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sRGB", b"\0")
    return chunks


RED = dot("RGB", (250, 10, 22))
CASES = {
    "png": (saved(RED), [22, 10, 250], [22, 10, 250], [83]),
    "srgb": (saved(RED, pnginfo=srgb()), [22, 10, 250], [22, 10, 250], [144]),
    "bmp": (saved(RED, "BMP"), [22, 10, 250], [22, 10, 250], [83]),
    "palette": (saved(RED.quantize(2), transparency=0), [22, 10, 250, 0], [22, 10, 250], [83]),
    "alpha": (saved(dot("LA", (9, 3))), [9, 9, 9, 3], [9, 9, 9], [9]),
    "bit": (saved(dot("1", 1)), [255], [255] * 3, [255]),
    "deep": (saved(dot("I;16", 0x12FF)), [0x12], [0x12] * 3, [0x12]),
    "cmyk": (
        saved(dot("CMYK", (0, 128, 255, 55)), "JPEG", quality=100),
        [1, 100, 200],
        [1, 100, 200],
        [119],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_pixel_as_stored_in_color_and_in_gray(name):
    content, *expected = CASES[name]
    assert [decode(content, colors).ravel().tolist() for colors in Colors] == expected


def test_a_jpegs_orientation_applies_unless_it_is_taken_as_stored():
    exif = Image.Exif()
    exif[0x112] = 6
    content = saved(Image.new("RGB", (5, 2)), "JPEG", exif=exif)
    assert [decode(content, c).shape for c in Colors] == [(3, 2, 5), (3, 5, 2), (1, 5, 2)]


def test_a_jpeg_may_end_early_but_a_png_may_not(random, capsys):
    picture = Image.fromarray(random.integers(256, size=(64, 64), dtype=np.uint8))
    jpeg = saved(picture, "JPEG")
    whole, cut = decode(jpeg, Colors.GRAY), decode(jpeg[:-500], Colors.GRAY)
    np.testing.assert_array_equal(cut[:, :16], whole[:, :16])
    assert "Premature end" in capsys.readouterr().err
    with pytest.raises(DataError, match="cannot be decoded"):
        decode(saved(picture)[:-500], Colors.GRAY)


@pytest.mark.parametrize(
    ("row", "expected"),
    [([0, 100], [0, 25, 75, 100]), ([255, 10, 255, 255, 20, 255], [10, 20]), ([7], [7, 7])],
)
def test_resizing_is_bilinear_between_pixel_centres_without_smoothing(row, expected):
    pixels = np.array([[row]], np.uint8)
    assert resize(pixels, 1, len(expected)).ravel().tolist() == expected
    assert resize(pixels.transpose(0, 2, 1), len(expected), 1).ravel().tolist() == expected
