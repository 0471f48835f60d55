import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import skimage.color
import skimage.transform
from PIL import Image

from caffe_facade import io
from caffe_facade.cli import main
from caffe_facade.errors import ShapeError
from tests.support import assert_close, data_layer, make_net


def test_arrays_survive_blob_messages(random):
    data, diff = random.random((2, 2, 3, 4), np.float32)
    blob = io.array_to_blobproto(data.T, diff.T)
    assert list(blob.shape.dim) == [4, 3, 2]
    assert io.blobproto_to_array(blob).dtype == np.float64
    np.testing.assert_array_equal(io.blobproto_to_array(blob), data.T)
    np.testing.assert_array_equal(io.blobproto_to_array(blob, return_diff=True), diff.T)
    packed = io.arraylist_to_blobprotovector_str([np.arange(2), np.array(7)])
    assert [array.tolist() for array in io.blobprotovector_str_to_arraylist(packed)] == [[0, 1], 7]


def test_an_old_blob_has_four_axes_and_must_fill_them():
    blob = io.caffe_pb2.BlobProto(num=1, channels=1, height=1, width=2, data=[3, 4])
    assert io.blobproto_to_array(blob).tolist() == [[[[3, 4]]]]
    with pytest.raises(ValueError, match="holds 0 values"):
        io.blobproto_to_array(blob, return_diff=True)


@pytest.mark.parametrize(("given", "returned"), [("uint8", "uint8"), ("int64", "float64")])
def test_a_datum_holds_bytes_or_floats(given, returned):
    array = np.arange(12, dtype=given).reshape(2, 3, 2).T
    datum = io.array_to_datum(array, np.float32(5))
    assert (datum.label, bool(datum.data)) == (5, given == "uint8")
    back = io.datum_to_array(datum)
    assert (back.dtype, back.flags.writeable, back.tolist()) == (returned, True, array.tolist())
    assert not io.array_to_datum(array).HasField("label")
    with pytest.raises(ValueError, match="channels, height, width"):
        io.array_to_datum(array[0])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA", "1"])
def test_images_load_as_rgb_or_grey_between_zero_and_one(mode, random):
    picture = Image.fromarray(random.integers(256, size=(5, 6, 4), dtype=np.uint8)).convert(mode)
    picture.save("a.png")
    expected = np.array(picture.convert("RGBA"))[..., :3] / 255
    stream, url = BytesIO(Path("a.png").read_bytes()), Path("a.png").resolve().as_uri()
    for source in "a.png", b"a.png", Path("a.png"), stream, url:
        assert io.load_image("a.png").dtype == np.float32
        assert_close(io.load_image(source), expected)
    assert_close(io.load_image("a.png", color=False), skimage.color.rgb2gray(expected)[..., None])


@pytest.mark.parametrize(
    ("shape", "data"), [([0, 2**62, 2**62], []), ([1] * 70, [1]), ([-1, -1], [1])]
)
def test_a_message_with_an_impossible_shape_is_refused(shape, data):
    with pytest.raises(ShapeError, match="The blob: "):
        io.blobproto_to_array(io.caffe_pb2.BlobProto(shape={"dim": shape}, data=data))


def test_sixteen_bit_images_keep_their_depth():
    Image.fromarray(np.array([[0, 300, 65535]], np.uint16)).save("a.png")
    assert_close(io.load_image("a.png", False).ravel(), [0, 300 / 65535, 1])


def test_a_missing_image_raises_what_pycaffe_does():
    with pytest.raises(FileNotFoundError):
        io.load_image("absent.png")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(7, 5), (40, 61), (9, 50), (23, 31), (1, 1)])
def test_resizing_is_scikit_images_with_anti_aliasing(size, channels, random):
    image = random.normal(size=(23, 31, channels)) * 100
    expected = skimage.transform.resize(image, size, order=1, anti_aliasing=True)
    assert_close(io.resize_image(image, size), expected)


@pytest.mark.parametrize("shape", [(9, 40, 3), (9, 40, 1), (3, 8, 8)])
def test_a_new_size_may_include_the_channels(shape, random):
    image = random.random((23, 31, 3))
    assert_close(io.resize_image(image, shape), skimage.transform.resize(image, shape, order=1))


def test_scripts_reach_scikit_image_through_io(monkeypatch):
    assert io.resize is skimage.transform.resize
    assert io.skimage.img_as_float(np.array([255], np.uint8)) == 1
    assert not hasattr(io, "rescale")
    monkeypatch.setitem(sys.modules, "skimage.io", None)
    with pytest.raises(ValueError, match="pip install scikit-image"):
        io.resize(np.ones((2, 2)), (1, 1))


def test_scripts_reach_numpy_and_scipys_zoom_through_io():
    assert io.np is np
    assert io.zoom is scipy.ndimage.zoom


def test_other_channel_counts_are_resized_corner_to_corner():
    ramp = np.broadcast_to(np.array([0.0, 6])[:, None, None], (2, 2, 4))
    assert_close(io.resize_image(ramp, (4, 3.0))[:, 2, 3], [0, 2, 4, 6])


def test_oversampling_takes_corners_centre_and_mirrors():
    crops = io.oversample([np.arange(20).reshape(4, 5, 1)] * 2, (1, 2))
    plain = [[0, 1], [3, 4], [15, 16], [18, 19], [6, 7]]
    assert crops[:, 0, :, 0].tolist() == (plain + [pair[::-1] for pair in plain]) * 2
    with pytest.raises(ValueError, match="Cannot crop"):
        io.oversample([np.zeros((4, 5, 1))], (5, 5))


def test_the_transformer_applies_its_steps_in_order_and_undoes_them(random):
    transformer = io.Transformer({"data": [1, 3, 4, 5]})
    transformer.set_input_scale("data", 0.5)
    transformer.set_mean("data", np.array([10, 20, 30]))
    transformer.set_raw_scale("data", 255)
    transformer.set_channel_swap("data", (1, 2, 0))
    transformer.set_transpose("data", (2, 0, 1))
    image = random.random((4, 5, 3), np.float32)
    blob = transformer.preprocess("data", image)
    assert_close(blob, [(image[..., c] * 255 - m) / 2 for c, m in [(1, 10), (2, 20), (0, 30)]])
    assert_close(transformer.deprocess("data", blob[None]), image)
    assert transformer.preprocess("data", random.random((9, 9, 3))).shape == (3, 4, 5)


def test_a_grey_image_is_left_unchanged_and_comes_back():
    transformer = io.Transformer({"data": (1, 1, 2, 2)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", np.full((6, 6), 3))
    image = np.ones((2, 2, 1), np.float32)
    blob = transformer.preprocess("data", image)
    assert_close(blob, np.full((1, 2, 2), -2))
    assert image.min() == 1
    assert_close(transformer.deprocess("data", blob), image)


@pytest.mark.parametrize(
    ("setter", "name", "value"),
    [
        ("raw_scale", "other", 1),
        ("transpose", "data", (1, 0)),
        ("channel_swap", "data", (0,)),
        ("mean", "data", np.zeros(2)),
        ("mean", "data", np.zeros((4, 5))),
        ("mean", "data", np.zeros((1, 3, 4, 5))),
    ],
)
def test_settings_that_do_not_fit_the_input_are_refused(setter, name, value):
    with pytest.raises(ValueError, match=name):
        getattr(io.Transformer({"data": (1, 3, 4, 5)}), f"set_{setter}")(name, value)


@pytest.mark.parametrize("color", [True, False])
def test_load_pixels_gives_what_convert_imageset_stores(random, color):
    Path("photos/only").mkdir(parents=True)
    Image.fromarray(random.integers(256, size=(40, 30, 3), dtype=np.uint8)).save(
        "photos/only/a.jpg"
    )
    flags = f"-gray={not color} -resize_height 9 -resize_width 7 photos db"
    assert main(["convert_imageset", *flags.split()]) == 0
    stored = make_net(data_layer("db", 1)).forward()["data"][0]
    np.testing.assert_array_equal(io.load_pixels("photos/only/a.jpg", color, (9, 7)), stored)
