"""As `cases`, for the forks' crops, Unpooling and Mish."""

from tests.onnx_export.cases import Case, block, case
from tests.support import layer


@case("AutoCrop")
def auto_crop(d, kind):
    """Or a Crop of HED's, which also aligns itself."""
    pads = block("convolution", num_output=2, kernel_size=1, pad_h=d.int(0, 3), pad_w=d.int(1, 3))
    kind, options = d.pick((kind, ""), ("Crop", 'fork: "hed"'))
    text = layer("Convolution", "x", "padded", pads) + layer(kind, "padded x", "y", options)
    return Case({"x": d.images()}, text=text)


@case("CropCenter")
def crop_center(d, kind):
    shape = d.images(5)
    margins = d.pick([0, 0, *d.ints(2, 1, 2)], [0, (shape[1] - 1) // 2, 0, 2], [0] * 4)
    return Case({"x": shape}, block("crop_center", crop_size=margins), repeats=2)


@case("Mish")
def mish(d, kind):
    return Case({"x": d.shape()})


@case("Unpooling")
def unpooling(d, kind):
    shape = d.images(3)
    size = block("unpooling", unpool_h=shape[2], unpool_w=shape[3])
    text = layer("Pooling", "x", "p mask", block("pooling", kernel_size=2, stride=2))
    return Case({"x": shape}, text=text + layer(kind, "p mask", "y", size))
