"""Expected pixels were recorded from BVLC Caffe 1.0, with OpenCV 4.2 and scikit-image 0.15.

That OpenCV swaps red and blue when it makes a BMP, TIFF or PPM grey, so those are OpenCV 4.10's.
The kinds from planar.tif to 9_bit.jp2 are OpenCV 4.14's.
"""

import io
import sys
from itertools import product
from pathlib import Path

import lmdb
import numpy as np
import pytest
import tifffile
from PIL import Image, UnidentifiedImageError

import caffe_facade as caffe
from caffe_facade import cli
from caffe_facade.data.images import Colors, decode, resize
from caffe_facade.errors import DataError
from caffe_facade.proto.caffe_pb2 import Datum
from tests.data.image_kinds import (
    KINDS,
    STEPS,
    chunk,
    jpeg_2000,
    oriented,
    png,
    retagged,
    saved,
    tiff,
)
from tests.support import assert_close, data_layer, layer, make_net, run_python, write

# As stored (None where Caffe aborts, or where that was not recorded), in colour, and in grey.
OPENCV = {
    "rgb.png": ([22, 10, 250], [22, 10, 250], [83]),
    "srgb.png": ([22, 10, 250], [22, 10, 250], [144]),
    "rgba.png": ([22, 10, 250, 128], [22, 10, 250], [83]),
    "grey.png": ([9], [9, 9, 9], [9]),
    "grey_alpha.png": ([9, 9, 9, 3], [9, 9, 9], [9]),
    "palette.png": ([22, 10, 250], [22, 10, 250], [83]),
    "palette_alpha.png": ([22, 10, 250, 0], [22, 10, 250], [83]),
    "1_bit.png": ([255], [255, 255, 255], [255]),
    "4_bit.png": ([119], [119, 119, 119], [119]),
    "wide_grey.png": (None, [250, 250, 250], [250]),
    "wide_grey_alpha.png": (None, [250, 250, 250], [250]),
    "wide.png": (None, [22, 10, 250], [84]),
    "wide_srgb.png": (None, [22, 10, 250], [145]),
    "wide_alpha.png": (None, [22, 10, 250], [84]),
    "rgb.bmp": ([22, 10, 250], [22, 10, 250], [83]),
    "palette.bmp": ([22, 10, 250], [22, 10, 250], [83]),
    "grey.jpg": ([9], [9, 9, 9], [9]),
    "cmyk.jpg": ([1, 100, 200], [1, 100, 200], [119]),
    "cmyk.tif": ([0, 99, 200, 255], [0, 99, 200], [118]),
    "grey_alpha.tif": ([9], [9, 9, 9], [9]),
    "alpha.tif": ([11, 5, 125, 128], [11, 5, 125], [42]),
    "multiplied.tif": ([22, 10, 120, 128], [22, 10, 120], [44]),
    "wide.tif": (None, [23, 11, 250], [84]),
    "wide_deflated.tif": (None, [23, 11, 250], [84]),
    "wide_alpha.tif": (None, [12, 6, 125], [42]),
    "wide_white.tif": (None, [5, 5, 5], [5]),
    "planar.tif": (None, [23, 11, 250], [84]),
    "planar_alpha.tif": (None, [12, 6, 125], [42]),
    "planar_multiplied.tif": ([22, 10, 120, 128], [22, 10, 120], [44]),
    "bands.tif": (None, [250, 250, 250], [250]),
    "planar_bands.tif": (None, [11, 11, 11], [11]),
    "no_length.tif": ([22, 10, 250], [22, 10, 250], [83]),
    "corel.tif": ([11, 5, 125, 128], [11, 5, 125], [42]),
    "palette.tif": ([22, 10, 250], [22, 10, 250], [83]),
    "fax.tif": ([255], [255, 255, 255], [255]),
    "rgb.jp2": ([22, 10, 250], [22, 10, 250], [83]),
    "wide.jp2": (None, [22, 10, 255], [85]),
    "12_bit.jp2": (None, [22, 10, 255], [85]),
    "9_bit.jp2": (None, [255, 255, 255], [255]),
    "signed.tif": (None, [18, 18, 18], [18]),
    "4_bit.pgm": ([7], [7, 7, 7], [7]),
    "10_bit.pgm": (None, [3, 3, 3], [3]),
    "plain.pgm": (None, [119, 119, 119], [119]),
    "plain_10_bit.pgm": (None, [3, 3, 3], [3]),
    "plain_wide.ppm": (None, [22, 10, 250], [83]),
    "bad_checksum.png": (None, [9, 9, 9], [9]),
    "long_text.png": (None, [9, 9, 9], [9]),
    "wide.ppm": (None, [22, 10, 250], [83]),
}
# Times 255: in colour, in grey, and the files that gave them.
SKIMAGE = [
    (
        [250, 10, 22],
        61.865,
        "rgb.png srgb.png rgba.png palette.png palette_alpha.png wide.png wide_srgb.png "
        "wide_alpha.png rgb.bmp palette.bmp alpha.tif",
    ),
    ([9] * 3, 9, "grey.png grey_alpha.png grey.jpg"),
    ([255] * 3, 255, "1_bit.png"),
    ([119] * 3, 119, "4_bit.png"),
    ([249.961] * 3, 249.961, "wide_grey.png"),
    ([250] * 3, 250, "wide_grey_alpha.png"),
    ([200, 100, 0], 114.04, "cmyk.jpg"),
    ([120, 10, 22], 34.24, "multiplied.tif"),
    ([249.961, 10.953, 22.661], 62.587, "wide.tif wide_deflated.tif wide_alpha.tif"),
    ([37.845] * 3, 37.845, "signed.tif"),  # Over 32,767, as scikit-image now has it.
]
UPRIGHT = {
    1: [[0, 40, 80], [120, 160, 200]],
    2: [[80, 40, 0], [200, 160, 120]],
    3: [[200, 160, 120], [80, 40, 0]],
    4: [[120, 160, 200], [0, 40, 80]],
    5: [[0, 120], [40, 160], [80, 200]],
    6: [[120, 0], [160, 40], [200, 80]],
    7: [[200, 80], [160, 40], [120, 0]],
    8: [[80, 200], [40, 160], [0, 120]],
}


def first_batch(definition):
    return make_net(definition).forward()["data"].reshape(len(KINDS), -1).tolist()


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_pixel_as_stored_in_color_and_in_gray(name):
    for colors, expected in zip(Colors, OPENCV[name], strict=True):
        assert expected in (None, decode(KINDS[name], colors).ravel().tolist()), colors


@pytest.mark.parametrize("gray", [False, True])
def test_lists_encoded_records_and_conversions_give_those_pixels(gray):
    for name, content in KINDS.items():
        Path(name).write_bytes(content)
    write("".join(f"{name} 0\n" for name in KINDS), "list")
    expected = [OPENCV[name][1 + gray] for name in KINDS]
    options = f'source: "list" batch_size: {len(KINDS)} is_color: {not gray}'
    listed = layer("ImageData", "", "data label", f"image_data_param {{ {options} }}")
    assert first_batch(listed) == expected
    assert cli.main(["convert_imageset", "-encoded", "./", "list", "files"]) == 0
    force = f"transform_param {{ force_{'gray' if gray else 'color'}: true }}"
    assert first_batch(data_layer("files", len(KINDS), force)) == expected
    assert cli.main(["convert_imageset", f"-gray={gray}", "./", "list", "pixels"]) == 0
    with lmdb.open("pixels") as database, database.begin() as reading:
        assert [list(Datum.FromString(value).data) for _, value in reading.cursor()] == expected


@pytest.mark.parametrize(
    ("name", "color", "gray"), [(n, *values) for *values, names in SKIMAGE for n in names.split()]
)
def test_load_image_gives_what_pycaffes_does(name, color, gray):
    stream = io.BytesIO(KINDS[name])
    assert_close(caffe.io.load_image(stream) * 255, [[color]])
    assert_close(caffe.io.load_image(stream, color=False) * 255, [[[gray]]])


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_layers_obey_an_orientation_and_load_image_does_not(kind, orientation):
    content, upright = oriented(kind, orientation), UPRIGHT[orientation]
    stored = upright if kind == "TIFF" else UPRIGHT[1]
    assert [decode(content, c)[0, ::8, ::8].tolist() for c in Colors] == [stored, upright, upright]
    assert_close(caffe.io.load_image(io.BytesIO(content))[..., 0] * 255, STEPS)


def test_any_other_orientation_is_ignored():
    jpeg, xmp = (
        saved(Image.fromarray(STEPS), "JPEG"),
        b'http://ns.adobe.com/xap/1.0/\0tiff:Orientation="6"',
    )
    with_xmp = jpeg[:2] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2) + xmp + jpeg[2:]
    damaged = saved(Image.fromarray(STEPS), "JPEG", exif=b"Exif\0\0nonsense")
    for content in oriented("PNG", 6), oriented("WEBP", 6), with_xmp, damaged:
        assert decode(content, Colors.COLOR).shape == (3, *STEPS.shape)


def test_load_image_names_a_bad_file_in_an_error_that_is_also_pillows():
    with pytest.raises(DataError, match=r"a\.png: it is an HTML .*not an image") as caught:
        caffe.io.load_image(write("<html></html>", "a.png"))
    assert isinstance(caught.value, UnidentifiedImageError)


REFUSE_EACH = """
import resource, signal, sys, tifffile
import caffe_facade as caffe
from caffe_facade.data.images import Colors, read_image
from PIL import Image

Image.init()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26,) * 2)
signal.alarm(30)
for path in sys.argv[1:]:
    if path == "past_opencv.png":
        Image.MAX_IMAGE_PIXELS = None
    for read in caffe.io.load_image, lambda path: read_image(path, Colors.COLOR):
        try:
            read(path)
        except caffe.errors.DataError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_vast_image_is_refused_by_its_header_in_little_memory():
    jpeg = saved(Image.new("L", (17, 19)), "JPEG")
    files = {
        "just_past.png": png(2, 8, b"", size=(13378, 13378)),
        "vast.png": png(6, 16, b"", size=(2**31 - 1,) * 2),
        "cut_short.jpg": jpeg.replace(bytes([0, 19, 0, 17]), b"\xf0\0" * 2)[:-2],
        "vast.pgm": b"P5 100000 100000 255\n",
        "vast.tif": retagged(tiff(0, "u1", "minisblack"), "ImageWidth", 2**31),
        "vast_strip.tif": saved(Image.new("L", (17, 19)), "TIFF", compression="jpeg").replace(
            bytes([0, 19, 0, 17]), b"\xf0\0" * 2
        ),
        "past_opencv.png": png(0, 1, b"", size=(2**15, 2**15 + 1)),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    job = run_python("-c", REFUSE_EACH, *files)
    limits = ["178,956,970"] * 6 + ["1,073,741,824"]
    assert job.stdout.splitlines() == [
        f"{name}: the image is too large: its header is past the limit of {limit} pixels."
        for name, limit in zip(files, limits, strict=True)
        for _ in range(2)
    ], job.stderr


def test_a_photo_of_fifty_megapixels_is_within_the_limit():
    content = saved(Image.new("1", (8192, 6144), 1))
    assert decode(content, Colors.GRAY).shape == (1, 6144, 8192)


def test_a_jpeg_may_end_early_but_a_png_may_not(random, capsys):
    picture = Image.fromarray(random.integers(256, size=(64, 64), dtype=np.uint8))
    jpeg = saved(picture, "JPEG")
    whole, cut = decode(jpeg, Colors.GRAY), decode(jpeg[:-500], Colors.GRAY)
    np.testing.assert_array_equal(cut[:, :16], whole[:, :16])
    assert "Premature end" in capsys.readouterr().err
    with pytest.raises(DataError, match="cannot be decoded"):
        decode(saved(picture)[:-500], Colors.GRAY)


def load(content, color=True):
    return caffe.io.load_image(io.BytesIO(content), color)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize(
    ("before", "stray"),
    [
        (b"\xff\xd9", b"\xff\x12"),
        (b"\xff\xd9", b"\xff\xd8"),
        (b"\xff\xd9", b"\xff\xc4\0\5abc"),
        (b"\xff\xdb", b"\xff\x01"),
        (b"\xff\xdb", b"\xff\xe0\0\6JFIF"),
    ],
)
def test_a_stray_marker_that_libjpeg_survives_changes_no_pixel(mode, before, stray, random):
    picture = Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8))
    whole = saved(picture.convert(mode), "JPEG")
    damaged = whole.replace(before, stray + before, 1)
    assert_close(load(damaged) * 255, np.array(Image.open(io.BytesIO(whole)).convert("RGB")))
    for colors in Colors:
        np.testing.assert_array_equal(decode(damaged, colors), decode(whole, colors))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_a_png_that_libpng_refuses_is_read_if_its_pixels_are_whole(mode, random, capsys):
    picture = Image.fromarray(random.integers(256, size=(5, 7, 3), dtype=np.uint8))
    wide = Image.fromarray(random.integers(2**16, size=(5, 7), dtype=np.uint16))
    whole = saved(wide if mode == "I;16" else picture.convert(mode))
    bad_checksum, cut = whole[:-14] + b"??" + whole[-12:], whole[:-16]
    unknown_chunk = whole[:33] + chunk(b"ABCD", b"") + whole[33:]
    for damaged in bad_checksum, cut, unknown_chunk:
        np.testing.assert_array_equal(load(damaged), load(whole))
        for colors in Colors:
            np.testing.assert_array_equal(decode(damaged, colors), decode(whole, colors))
        assert "libpng refuses" in capsys.readouterr().err


def test_load_image_takes_the_unfinished_jpegs_that_pillow_takes(random, monkeypatch):
    whole = saved(Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)), "JPEG")
    padded, cut = whole[:-2] + bytes(300), whole[:-500]
    assert_close(load(padded) * 255, np.array(Image.open(io.BytesIO(padded))))
    with pytest.raises(DataError, match="cut short"):
        load(cut)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert_close(load(cut) * 255, np.array(Image.open(io.BytesIO(cut))))


def test_a_damaged_file_that_no_library_reads_is_an_error(random):
    pixels = random.integers(256, size=(64, 64, 3), dtype=np.uint8)
    progressive = saved(Image.fromarray(pixels), "JPEG", progressive=True)
    files = [
        progressive[:-2] + b"\xff\x12" + progressive[-2:],  # No pixel comes before the last scan.
        progressive[:100],
        jpeg_2000([1, 2, 3], "u2")[:-20],
        b"II*\0\xff\xff\0\0",
    ]
    layouts = {"rowsperstrip": 8}, {"rowsperstrip": 64}, {"tile": (16, 16)}
    for compression, layout in product([None, "lzw", "zlib", "packbits", "jpeg"], layouts):
        stream = io.BytesIO()
        tifffile.imwrite(stream, pixels, compression=compression, **layout)
        files += [stream.getvalue()[:-500], stream.getvalue()[:1000]]
    for content in files:
        for read in load, lambda content: decode(content, Colors.COLOR):
            with pytest.raises(DataError, match=r"cannot be decoded|header is damaged"):
                read(content)


@pytest.mark.parametrize("layout", ["contig", "separate"])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "tile": (16, 16), "predictor": 2}])
@pytest.mark.parametrize(
    ("photometric", "bands", "kept"),
    [("rgb", 3, 3), ("rgb", 5, 5), *(("minisblack", *n) for n in [(2, 2), (3, 3), (4, 3), (8, 8)])],
)
def test_a_tiffs_bands_come_last_however_they_lie(
    photometric, bands, kept, options, layout, random
):
    pixels, stream = random.integers(2**16, size=(20, 35, bands), dtype=np.uint16), io.BytesIO()
    stored = pixels if layout == "contig" else pixels.transpose(2, 0, 1)
    extra = ["unspecified"] * (bands - (3 if photometric == "rgb" else 1))
    tifffile.imwrite(
        stream, stored, photometric=photometric, planarconfig=layout, extrasamples=extra, **options
    )
    content = stream.getvalue()
    assert_close(load(content), pixels[..., :kept] / 65535)
    gray = pixels[..., :3] @ [0.2125, 0.7154, 0.0721] if bands > 2 else pixels[..., 0]
    assert_close(load(content, color=False), gray[..., None] / 65535)
    shown = pixels[..., [2, 1, 0] if photometric == "rgb" else [0, 0, 0]].transpose(2, 0, 1)
    np.testing.assert_allclose(decode(content, Colors.COLOR), shown / 257, atol=1)


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize("bits", [9, 12, 16])
def test_white_in_jpeg_2000_is_white_at_any_depth(bits, bands, container):
    white = jpeg_2000([2**bits - 1] * bands, "u2", bitspersample=bits, codecformat=container)
    assert decode(white, Colors.COLOR).ravel().tolist() == [255] * 3
    np.testing.assert_allclose(load(white), 1, atol=1 / 255)


@pytest.mark.parametrize(
    ("row", "expected"),
    [([0, 100], [0, 25, 75, 100]), ([255, 10, 255, 255, 20, 255], [10, 20]), ([7], [7, 7])],
)
def test_resizing_is_bilinear_between_pixel_centres_without_smoothing(row, expected):
    pixels = np.array([[row]], np.uint8)
    assert resize(pixels, 1, len(expected)).ravel().tolist() == expected
    assert resize(pixels.transpose(0, 2, 1), len(expected), 1).ravel().tolist() == expected


@pytest.mark.parametrize("kind", ["i4", "f4"])
def test_a_tiff_of_32_bits_is_refused_as_in_caffe(kind):
    with pytest.raises(DataError, match="TIFF of 32 bits"):
        decode(tiff(70_000, kind, "minisblack"), Colors.COLOR)
