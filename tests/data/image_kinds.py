"""An image file of each kind of pixel. All are one pixel, but for those with an orientation."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

WIDE = 0xFAF0, 0x0AFF, 0x16C0, 0x80FF
STEPS = np.kron([[0, 40, 80], [120, 160, 200]], np.ones((8, 8))).astype(np.uint8)


def saved(picture, kind="PNG", **options):
    content = io.BytesIO()
    picture.save(content, kind, **options)
    return content.getvalue()


def dot(mode, color):
    return Image.new(mode, (1, 1), color)


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + zlib.crc32(name + content).to_bytes(4)


def png(color_type, depth, row, *chunks, size=(1, 1)):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", *size, depth, color_type))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, chunk(b"IEND", b"")])


def wide(count):
    return np.array(WIDE[:count], ">u2").tobytes()


def tiff(samples, dtype, photometric="rgb", **options):
    content = io.BytesIO()
    tifffile.imwrite(content, np.array([[samples]], dtype), photometric=photometric, **options)
    return content.getvalue()


def planar(samples, dtype, photometric="rgb", **options):
    content, planes = io.BytesIO(), np.array(samples, dtype).reshape(-1, 1, 1)
    tifffile.imwrite(content, planes, photometric=photometric, planarconfig="separate", **options)
    return content.getvalue()


def retagged(content, name, value):
    stream = io.BytesIO(content)
    with tifffile.TiffFile(stream) as opened:
        opened.pages.first.tags[name].overwrite(value)
    return stream.getvalue()


def jpeg_2000(samples, dtype, **options):
    return imagecodecs.jpeg2k_encode(np.array([[samples]], dtype), reversible=True, **options)


def oriented(kind, orientation):
    """STEPS, whose flat blocks JPEG keeps exactly."""
    exif = Image.Exif()
    exif[0x112] = orientation
    return saved(
        Image.fromarray(STEPS), kind, exif=exif, **{"quality": 100} if kind == "JPEG" else {}
    )


RED = dot("RGB", (250, 10, 22))
SRGB = chunk(b"sRGB", b"\0")
KINDS = {
    "rgb.png": saved(RED),
    "srgb.png": png(2, 8, bytes([250, 10, 22]), SRGB),
    "rgba.png": saved(dot("RGBA", (250, 10, 22, 128))),
    "grey.png": saved(dot("L", 9)),
    "grey_alpha.png": saved(dot("LA", (9, 3))),
    "palette.png": saved(RED.quantize(2)),
    "palette_alpha.png": saved(RED.quantize(2), transparency=0),
    "1_bit.png": saved(dot("1", 1)),
    "4_bit.png": png(0, 4, b"\x70"),
    "wide_grey.png": png(0, 16, wide(1)),
    "wide_grey_alpha.png": png(4, 16, wide(2)),
    "wide.png": png(2, 16, wide(3)),
    "wide_srgb.png": png(2, 16, wide(3), SRGB),
    "wide_alpha.png": png(6, 16, wide(4)),
    "rgb.bmp": saved(RED, "BMP"),
    "palette.bmp": saved(RED.quantize(2), "BMP"),
    "grey.jpg": saved(dot("L", 9), "JPEG", quality=100),
    "cmyk.jpg": saved(dot("CMYK", (0, 128, 255, 55)), "JPEG", quality=100),
    "cmyk.tif": saved(dot("CMYK", (0, 128, 255, 55)), "TIFF"),
    "grey_alpha.tif": saved(dot("LA", (9, 3)), "TIFF"),
    "alpha.tif": tiff([250, 10, 22, 128], "u1", extrasamples=["unassalpha"]),
    "multiplied.tif": tiff([120, 10, 22, 128], "u1", extrasamples=["assocalpha"]),
    "wide.tif": tiff(WIDE[:3], "u2"),
    "wide_deflated.tif": tiff(WIDE[:3], "u2", compression="zlib", byteorder=">"),
    "wide_alpha.tif": tiff(WIDE, "u2", extrasamples=["unassalpha"]),
    "wide_white.tif": tiff(WIDE[0], "u2", "miniswhite"),
    "planar.tif": planar(WIDE[:3], "u2"),
    "planar_alpha.tif": planar(WIDE, "u2", extrasamples=["unassalpha"], compression="lzw"),
    "planar_multiplied.tif": planar([120, 10, 22, 128], "u1", extrasamples=["assocalpha"]),
    "bands.tif": tiff(WIDE[:3], "u2", "minisblack", planarconfig="contig"),
    "planar_bands.tif": planar(WIDE[1:], "u2", "minisblack"),
    "no_length.tif": retagged(tiff([250, 10, 22], "u1", compression="lzw"), "StripByteCounts", 0),
    "corel.tif": retagged(tiff([250, 10, 22, 128], "u1"), "ExtraSamples", 999),
    "palette.tif": saved(RED.quantize(2), "TIFF"),
    "fax.tif": saved(dot("1", 1), "TIFF", compression="group4"),
    "rgb.jp2": jpeg_2000([250, 10, 22], "u1"),
    "wide.jp2": jpeg_2000([0xFFFF, 0x0AFF, 0x16C0], "u2"),
    "12_bit.jp2": jpeg_2000([0xFFF, 0x0AF, 0x16C], "u2", bitspersample=12),
    "9_bit.jp2": jpeg_2000(0x1FF, "u2", bitspersample=9),
    "signed.tif": tiff(0x12FF, "i2", "minisblack"),
    "4_bit.pgm": b"P5 1 1 15\n\x07",
    "10_bit.pgm": b"P5 1 1 1023\n\x03\x20",
    "plain.pgm": b"P2 1 1 15\n7\n",
    "plain_10_bit.pgm": b"P2 1 1 1023\n# A comment\n800\n",
    "plain_wide.ppm": b"P3 1 1 65535\n%d %d %d\n" % WIDE[:3],
    "bad_checksum.png": png(0, 8, b"\x09", chunk(b"tEXt", b"a\0b")[:-1] + b"?"),
    "long_text.png": png(0, 8, b"\x09", chunk(b"zTXt", b"a\0\0" + zlib.compress(b"a" * 2**21))),
    "wide.ppm": b"P6 1 1 65535\n" + wide(3),
}
