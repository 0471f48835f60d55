from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, FileError
from tests.support import layer, make_net, write

DATA_LAYERS = WITHOUT_GRADIENT = ["VideoData"]
RGB = 'modality: RGB name_pattern: "%02d.png"'
FLOW = 'name_pattern: "%c%d.png"'


def video_data(options, transform="", batch=1):
    options = f'video_data_param {{ source: "list" batch_size: {batch} {options} }}'
    return layer("VideoData", "", "data label", f"{options} transform_param {{ {transform} }}")


def batch_of(*arguments, phase=caffe.TEST, **options):
    return make_net(video_data(*arguments, **options), phase).forward()["data"]


@pytest.fixture
def video():
    """Frame n has the blue, green and red n, 50 + n and 100 + n, and the flow (n, 50 + n)."""
    Path("my video").mkdir()
    for n in range(1, 14):
        Image.new("RGB", (4, 3), (100 + n, 50 + n, n)).save(f"my video/{n:02}.png")
        for axis, value in ("x", n), ("y", 50 + n):
            Image.new("L", (4, 3), value).save(f"my video/{axis}{n}.png")
    Path("list").write_bytes(b"\xef\xbb\xbfmy video 13 7\r\n\r\n")


def one_frame(pixels):
    """Returns the options for a video of this image, which is (channels, height, width)."""
    Image.fromarray(np.uint8(pixels[::-1].transpose(1, 2, 0))).save("01.png")
    write(". 1 0", "list")
    return RGB


@pytest.mark.parametrize(
    ("options", "channels"),
    [
        (f"{RGB} num_segments: 3", [3, 53, 103, 7, 57, 107, 11, 61, 111]),
        (f"{RGB} new_length: 2", [7, 57, 107, 8, 58, 108]),
        (f"{RGB} new_length: 2 length_first: true", [7, 8, 57, 58, 107, 108]),
        (f"{FLOW} num_segments: 2 new_length: 2", [3, 53, 4, 54, 9, 59, 10, 60]),
        (f"{FLOW} num_segments: 7 new_length: 2", [1, 51, 2, 52] * 7),
    ],
)
def test_testing_takes_the_middle_frames_of_each_segment(video, options, channels):
    tops = make_net(video_data(f"{options} new_height: 2 new_width: 5"), caffe.TEST).forward()
    assert tops["data"].shape == (1, len(channels), 2, 5)
    assert tops["data"][0, :, 0, 0].tolist() == channels
    assert tops["label"].tolist() == [[[[7]]]]


def test_training_draws_each_segments_start_from_all_that_fit(video):
    data = batch_of(f"{FLOW} num_segments: 3 new_length: 3", batch=64, phase=caffe.TRAIN)
    assert set(map(tuple, data[:, ::6, 0, 0])) == set(product((1, 2), (5, 6), (9, 10)))


@pytest.mark.parametrize(
    ("order", "plain", "mirrored"),
    [
        ("", (6, 55, 7, 56), (247, 55, 246, 56)),
        ("length_first: true", (6, 6, 56, 56), (247, 245, 56, 56)),
    ],
)
def test_a_mirror_reverses_horizontal_flow_before_short_means_are_subtracted(
    video, order, plain, mirrored
):
    transform = "mirror: true is_flow: true mean_value: [1, 2]"
    data = batch_of(f"{FLOW} new_length: 2 {order}", transform, batch=16)
    assert set(map(tuple, data[:, :, 0, 0])) == {plain, mirrored}


@pytest.mark.parametrize("more", [False, True])
def test_fixed_crops_lie_at_quarters_of_the_spare_room(more):
    options = one_frame(np.resize(np.indices((7, 11)), (3, 7, 11)))
    transform = f"crop_size: 2 fix_crop: true more_fix_crop: {more}"
    data = batch_of(options, transform, batch=128, phase=caffe.TRAIN)
    places = {(0, 0), (0, 8), (4, 0), (4, 8), (2, 4)}
    others = {(0, 4), (4, 4), (2, 0), (2, 8), (1, 2), (1, 6), (3, 2), (3, 6)}
    assert set(map(tuple, data[:, :2, 0, 0])) == (places | others if more else places)
    assert batch_of(options, transform)[0, :2, 0, 0].tolist() == [2, 4]


def test_multi_scale_crops_have_sides_at_neighbouring_ratios():
    options = one_frame(np.resize(np.indices((40, 50)) * 5, (3, 40, 50)))
    transform = "crop_size: 18 multi_scale: true scale_ratios: [1, 0.75, 0.5]"
    data = batch_of(options, transform, batch=64, phase=caffe.TRAIN)
    assert data.shape[2:] == (18, 18)
    sides = np.rint(np.ptp(data[:, :2], axis=(2, 3)) / 5 * 18 / 17)  # 20 is near enough to 18.
    expected = {(40, 40), (40, 30), (30, 40), (30, 30), (30, 18), (18, 30), (18, 18)}
    assert set(map(tuple, sides)) == expected


@pytest.mark.parametrize(("multi_scale", "expected"), [(False, -5), (True, 0)])
def test_with_multi_scale_a_mean_file_gives_its_top_left_corner(multi_scale, expected):
    mean = caffe.io.array_to_blobproto(np.resize(np.arange(16.0), (1, 3, 4, 4)))
    Path("mean").write_bytes(mean.SerializeToString())
    transform = f'crop_size: 2 mean_file: "mean" multi_scale: {multi_scale}'
    assert batch_of(one_frame(np.zeros((3, 4, 4))), transform)[0, 0, 0, 0] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (video_data('name_pattern: "img_%05d.jpg"'), "modality FLOW it must be like"),
        (video_data('modality: RGB name_pattern: "%s"'), "modality RGB it must be like"),
        (video_data("new_height: 3"), "new_width is 3, 0"),
        (video_data("num_segments: 0"), "at least 1"),
        (video_data("", "multi_scale: true"), "needs a crop_size"),
        (video_data("", "multi_scale: true crop_size: 2 scale_ratios: 2"), "at most 1"),
        (layer("VideoData", "", "data label"), "SSD's VideoData"),
        (video_data("new_length: 16") + layer("NdConvolution", "data"), "video-caffe's VideoData"),
    ],
)
def test_options_are_checked_before_the_list_is_opened(text, message):
    with pytest.raises(DefinitionError, match=message):
        make_net(text)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("video 7", DataError, "list:1: .* its number of frames"),
        ("my video 1 7", DataError, "list:1: the list gives it 1 frames"),
        ("my video 99 7", FileError, "list:1: .*my video/50.png"),
        ("list 9 7", DataError, "needs a folder"),
    ],
)
def test_a_bad_line_is_named(video, line, error, message):
    write(line, "list")
    with pytest.raises(error, match=message):
        batch_of(f"{RGB} new_length: 2")
