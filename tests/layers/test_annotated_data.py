import colorsys
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade import io
from caffe_facade.data import images
from caffe_facade.data.db.databases import write_database
from caffe_facade.data.sampler import Shard
from caffe_facade.errors import DataError, DefinitionError, FileError, UsageError
from caffe_facade.proto.caffe_pb2 import AnnotatedDatum, Datum
from tests.support import assert_close, layer, make_net, write

WITHOUT_GRADIENT = DATA_LAYERS = ["AnnotatedData"]
SHAPES = "sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }"
WINDOWS = f"batch_sampler {{ {SHAPES} max_sample: 1 }}"
EVERYTHING = """mirror: true crop_size: 6 expand_param { prob: 0.5 max_expand_ratio: 2 }
  resize_param { height: 8 width: 8 interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] }
  distort_param { brightness_prob: 0.5 brightness_delta: 30 hue_prob: 0.5 hue_delta: 18 }"""


def record(image, boxes=(), encoded=False):
    """A box is a class and four corners in pixels. Each makes a group of its own."""
    channels, height, width = image.shape
    data = images.encode(image, "png") if encoded else image.tobytes()
    datum = Datum(channels=channels, height=height, width=width, data=data, encoded=encoded)
    message = AnnotatedDatum(datum=datum, type="BBOX")
    for label, *corners in boxes:
        box = message.annotation_group.add(group_label=label).annotation.add().bbox
        box.xmin, box.ymin, box.xmax, box.ymax = np.divide(corners, [width, height] * 2)
    return message


def store(*records):
    pairs = [(b"%d" % number, each.SerializeToString()) for number, each in enumerate(records)]
    write_database(Path("db"), "lmdb", pairs, len(pairs))


def definition(transform="", options="", batch=1, tops="data label"):
    source = f'data_param {{ source: "db" backend: LMDB batch_size: {batch} }}'
    settings = f"transform_param {{ {transform} }} annotated_data_param {{ {options} }}"
    return layer("AnnotatedData", "", tops, f"{source} {settings}")


def take(net):
    batch = net.forward()
    return batch["data"].copy(), batch["label"][0, 0].copy()


def draw(transform="", options="", batch=1, phase=caffe.TRAIN):
    return take(make_net(definition(transform, options, batch), phase))


def plain(color, height=4, width=4):
    return np.full((height, width, len(color)), color, np.uint8).transpose(2, 0, 1)


def noise(random, height=4, width=6):
    return random.integers(256, size=(3, height, width), dtype=np.uint8)


def test_a_row_describes_a_box_and_a_batch_without_any_has_a_row_of_minus_one(device, random):
    first = record(image := noise(random, 4, 8), [(5, 2, 1, 4, 2), (3, -2, 0, 4, 9)], encoded=True)
    first.annotation_group[0].annotation[0].instance_id = 7
    first.annotation_group[0].annotation[0].bbox.difficult = True
    store(record(image), first, record(image), record(image))
    net = make_net(definition("mean_value: [1, 2, 3] scale: 0.5", batch=2))
    for _ in range(2):
        data, rows = take(net)
        assert_close(data, [(image - np.reshape([1, 2, 3], (3, 1, 1))) / 2] * 2)
        assert rows.tolist() == [[1, 5, 7, 0.25, 0.25, 0.5, 0.5, 1], [1, 3, 0, 0, 0, 0.5, 1, 0]]
        assert take(net)[1].tolist() == [[-1] * 8]


def test_records_without_a_type_give_plain_labels(random):
    messages = [AnnotatedDatum(datum=record(noise(random)).datum) for _ in range(2)]
    messages[0].datum.label, messages[1].datum.label = 4, 9
    store(*messages)
    assert make_net(definition(batch=2)).forward()["label"].tolist() == [[[[4]]], [[[9]]]]
    with pytest.raises(DataError, match="record '0' of db: it has no annotation type"):
        draw(options="anno_type: BBOX")


@pytest.mark.parametrize("mode", ["WARP", "FIT_LARGE_SIZE_AND_PAD"])
def test_a_box_stays_on_its_object_through_every_change_of_geometry(mode):
    image = np.zeros((1, 150, 200), np.uint8)
    image[:, 30:90, 50:170] = 255
    store(record(image, [(1, 50, 30, 170, 90)]))
    resize = f"resize_param {{ height: 60 width: 70 resize_mode: {mode} }}"
    transform = (
        f"{resize} mirror: true crop_h: 50 crop_w: 64 expand_param {{ max_expand_ratio: 2 }}"
    )
    data, rows = draw(transform, WINDOWS, batch=60)
    pixels = rows[:, 3:7] * [64, 50, 64, 50]
    is_thick = (pixels[:, 2:] - pixels[:, :2]).min(axis=1) > 2
    assert len(np.unique(pixels[is_thick], axis=0)) > 40
    for number, corners in zip(rows[is_thick, 0].astype(int), pixels[is_thick], strict=True):
        ys, xs = np.nonzero(data[number, 0] > 127)
        found = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
        np.testing.assert_allclose(corners, found, atol=2)
    assert (np.delete(data, rows[:, 0].astype(int), axis=0) > 127).sum((1, 2, 3)).max() <= 128


def test_expansion_surrounds_the_image_with_the_mean():
    store(record(plain([9, 9, 9], 10, 20), [(1, 0, 0, 20, 10)]))
    net = make_net(definition("mean_value: [100, 110, 120] expand_param { max_expand_ratio: 3 }"))
    widths = []
    for _ in range(40):
        (image,), ((*_, xmin, ymin, _, _, _),) = take(net)
        _, height, width = image.shape
        expected, top, left = np.zeros_like(image), round(ymin * height), round(xmin * width)
        expected[:, top : top + 10, left : left + 20] = np.reshape([-91, -101, -111], (3, 1, 1))
        np.testing.assert_array_equal(image, expected)
        assert height == width // 2
        widths.append(width)
    assert 20 <= min(widths) < 28 and 52 < max(widths) < 60


@pytest.mark.parametrize(
    ("emit", "kept"),
    [
        ("", [1, 2, 3, 4]),
        ("emit_constraint { emit_type: CENTER }", [1, 2, 3]),
        ("emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.5 }", [1, 2]),
    ],
)
def test_the_emit_constraint_decides_which_boxes_outlast_a_crop(emit, kept):
    spans = (5, 7), (3, 7), (2, 6), (0, 5), (0, 4)  # The crop is from 4 to 12.
    boxes = [(label, start, 6, end, 8) for label, (start, end) in enumerate(spans, 1)]
    store(record(plain([0], 16, 16), boxes))
    assert draw(f"crop_size: 8 {emit}", phase=caffe.TEST)[1][:, 1].tolist() == kept


def windows_drawn(samplers, boxes, count=150):
    """Their corners in pixels of a 200 x 200 image, whose pixels hold their own coordinates."""
    store(record(np.indices((200, 200), np.uint8)[::-1], boxes))
    net = make_net(definition(options=samplers))
    crops = (take(net)[0][0] for _ in range(count))
    return np.array([[*crop[:, 0, 0], *crop[:, -1, -1] + 1] for crop in crops])


@pytest.mark.parametrize("measure", ["jaccard_overlap", "sample_coverage", "object_coverage"])
def test_a_window_meets_its_samplers_bounds(measure):
    bounds = f"sample_constraint {{ min_{measure}: 0.4 max_{measure}: 0.6 }}"
    sampler = f"batch_sampler {{ {SHAPES} {bounds} max_trials: 400 }}"
    windows = windows_drawn(sampler, [(1, 20, 40, 140, 140)])
    sides = windows[:, 2:] - windows[:, :2]
    overlap = np.minimum(windows[:, 2:], [140, 140]) - np.maximum(windows[:, :2], [20, 40])
    shared, window, box = overlap.prod(axis=1), sides.prod(axis=1), 120 * 100
    values = shared / {"j": window + box - shared, "s": window, "o": box}[measure[0]]
    assert 0.37 < values.min() < 0.43 and 0.57 < values.max() < 0.63
    assert 0.49 < (sides[:, 0] / sides[:, 1]).min() < 0.7 < 1.5 < (sides[:, 0] / sides[:, 1]).max()


def test_one_window_is_picked_from_those_of_all_samplers():
    def sampler(scale, options):
        return f"batch_sampler {{ sampler {{ min_scale: {scale} max_scale: {scale} }} {options} }}"

    samplers = (
        sampler(0.5, "max_sample: 1")
        + sampler(0.25, "max_trials: 3")
        + sampler(0.75, "use_original_image: false")
        + sampler(0.125, "sample_constraint { max_jaccard_overlap: 1 }")  # It needs a box.
    )
    windows = windows_drawn(samplers, [], 400)
    widths, counts = np.unique(windows[:, 2] - windows[:, 0], return_counts=True)
    shares = [counts[abs(widths - width) <= 1].sum() / 400 for width in (100, 50)]
    assert sum(shares) == 1 and shares[0] == pytest.approx(0.25, abs=0.07)


def test_the_whole_image_is_used_if_no_window_is_accepted():
    sampler = f"batch_sampler {{ {SHAPES} sample_constraint {{ min_jaccard_overlap: 0.9 }} }}"
    assert windows_drawn(sampler, [(1, 0, 0, 5, 5)], 3).tolist() == [[0, 0, 200, 200]] * 3


def test_each_image_draws_one_of_the_interpolations(random):
    import cv2

    store(record(image := noise(random, 9, 11)))
    names = "LINEAR", "AREA", "NEAREST", "CUBIC", "LANCZOS4"
    resize = f"resize_param {{ height: 5 width: 7 interp_mode: [{', '.join(names)}] }}"
    data = draw(resize, batch=40)[0].transpose(0, 2, 3, 1)
    modes = [getattr(cv2, f"INTER_{name}") for name in names]
    peers = [cv2.resize(image.transpose(1, 2, 0), (7, 5), interpolation=mode) for mode in modes]
    matches = np.abs(data[:, None] - peers).max(axis=(2, 3, 4)) <= 1
    assert matches.any(axis=0).all() and (matches.sum(axis=1) == 1).all()


@pytest.mark.parametrize(
    ("padding", "column"),
    [
        ("pad_value: 7", [7, 7, 10, 20, 30, 7, 7, 7]),
        ("pad_mode: MIRRORED", [30, 20, 10, 20, 30, 20, 10, 20]),
        ("pad_mode: REPEAT_NEAREST", [10, 10, 10, 20, 30, 30, 30, 30]),
    ],
)
def test_an_image_that_is_fitted_inside_is_padded(padding, column):
    store(record(np.uint8([[[10] * 4, [20] * 4, [30] * 4]]), [(1, 0, 0, 4, 3)]))
    resize = f"resize_param {{ resize_mode: FIT_LARGE_SIZE_AND_PAD height: 8 width: 4 {padding} }}"
    data, rows = draw(resize)
    assert data[0, 0].T.tolist() == [column] * 4
    assert_close(rows[0, 3:7], [0, 2.5 / 8, 1, 5.5 / 8])


def test_an_image_that_covers_the_size_keeps_its_aspect():
    store(*(record(plain([0], *size), [(1, 0, 0, 2, 2)]) for size in [(4, 8), (16, 4)]))
    options = "resize_mode: FIT_SMALL_SIZE height: 6 width: 6 height_scale: 3 width_scale: 2"
    net = make_net(definition(f"resize_param {{ {options} }}"))
    for size in (6, 12), (24, 6):
        data, rows = take(net)
        assert data.shape[2:] == size
        assert_close(rows[0, 3:7], [0, 0, 3 / 2, 3 / 3])  # The box is 3 pixels a side.


def test_a_mean_file_is_cropped_and_mirrored_with_the_image(random):
    store(record(image := noise(random)))
    Path("mean").write_bytes(io.array_to_blobproto(image[None] - 1.0).SerializeToString())
    assert (draw('mean_file: "mean" crop_size: 3 mirror: true', batch=8)[0] == 1).all()


def colors_drawn(color, distortion):
    store(record(plain(color)))
    return draw(f"distort_param {{ {distortion} }}", batch=300)[0][:, :, 0, 0]


def test_brightness_is_added_with_its_probability_and_clamped():
    colors = colors_drawn([5, 100, 250], "brightness_prob: 0.7 brightness_delta: 40")
    shifts = colors[:, 1:2] - 100
    np.testing.assert_array_equal(colors, (shifts + np.array([5, 100, 250])).clip(0, 255))
    assert -40 <= shifts.min() < -36 and 36 < shifts.max() <= 40
    assert (shifts == 0).mean() == pytest.approx(0.3, abs=0.08)


def test_a_grey_image_gets_contrast_and_has_no_colours_to_change():
    others = "hue_prob: 1 hue_delta: 9 saturation_prob: 1 random_order_prob: 1"
    colors = colors_drawn([100], f"contrast_prob: 1 contrast_lower: 0.5 contrast_upper: 2 {others}")
    assert 50 <= colors.min() < 55 and 195 < colors.max() <= 200


def as_hsv(colors):
    return np.array([colorsys.rgb_to_hsv(*color[::-1]) for color in colors]).T


def test_saturation_is_scaled():
    options = "saturation_prob: 1 saturation_lower: 0.5 saturation_upper: 1.5"
    hue, saturation, value = as_hsv(colors_drawn([100, 150, 200], options))
    np.testing.assert_allclose([saturation.min(), saturation.max()], [0.25, 0.75], atol=0.02)
    np.testing.assert_allclose(hue * 360, 30, atol=2)
    np.testing.assert_allclose(value, 200, atol=1)


@pytest.mark.parametrize(("color", "ends"), [([0, 40, 240], [0, 46]), ([40, 0, 240], [-46, 26])])
def test_a_hue_stops_at_zero_and_wraps_at_the_top(color, ends):
    hue, *_ = as_hsv(colors_drawn(color, "hue_prob: 1 hue_delta: 18"))  # From 10 or 350 degrees.
    degrees = (hue * 360 + 180) % 360 - 180
    np.testing.assert_allclose([degrees.min(), degrees.max()], ends, atol=2.5)


def test_channels_are_shuffled():
    colors = colors_drawn([1, 2, 3], "random_order_prob: 1")
    assert len(np.unique(colors, axis=0)) == 6 and (np.sort(colors) == [1, 2, 3]).all()


@pytest.fixture
def scenes(random):
    boxes = [(1, 1, 1, 7, 6), (2, 4, 3, 9, 9), (3, 0, 5, 4, 8)]
    store(*(record(noise(random, 9, 10 + n), boxes[: n % 4], encoded=True) for n in range(7)))


def examples(net, batches):
    """Each image, with the rows of its boxes."""
    return [
        (image, rows[rows[:, 0] == number, 1:])
        for data, rows in (take(net) for _ in range(batches))
        for number, image in enumerate(data)
    ]


@pytest.mark.parametrize("by_batch", [False, True])
def test_ranks_together_read_what_one_process_reads(scenes, by_batch):
    def source(batch):
        caffe.set_random_seed(1)
        return make_net(definition(EVERYTHING, WINDOWS, batch))

    whole = examples(source(6), 4)
    assert len({image.tobytes() for image, _ in whole}) == 24
    for rank in range(3):
        (net := source(2)).forward()
        net.layers[0].shard(Shard(rank, 3, by_batch, 0))
        own = [each for n, each in enumerate(whole) if n // (2 if by_batch else 1) % 3 == rank]
        np.testing.assert_equal(examples(net, 4), own)


def test_a_resumed_solver_gets_the_same_batches(scenes):
    write(definition(EVERYTHING, WINDOWS, 3), "net")
    options = write('net: "net" base_lr: 0 lr_policy: "fixed" snapshot: 2 snapshot_prefix: "run"')
    (unbroken := caffe.get_solver(options)).step(2)
    caffe.set_random_seed(5)
    (resumed := caffe.get_solver(options)).restore("run_iter_2.solverstate")
    np.testing.assert_equal(examples(resumed.net, 3), examples(unbroken.net, 3))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_resizes_large_images_too():
    store(record(plain([1, 2, 3], 300, 400)))
    net = make_net(definition("resize_param { height: 500 width: 600 interp_mode: CUBIC }"))
    expected = take(net)[0]
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(take(net)[0], expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("transform", "sampler", "message"),
    [
        ("crop_h: 3", "", "both crop_h and crop_w"),
        ("noise_param { prob: 1 }", "", "adding noise to images, which is not implemented"),
        ("resize_param { height: 3 }", "", "resize_param: width is 0"),
        ("resize_param { height: 3 width: 3 resize_mode: FIT_SMALL_SIZE }", "", "must be 1 with"),
        ("expand_param { max_expand_ratio: 0.5 }", "", "max_expand_ratio is 0.5"),
        ("distort_param { hue_delta: nan }", "", "distort_param: hue_delta is nan"),
        ("distort_param { contrast_prob: 1 contrast_lower: 1 }", "", "contrast_upper is 0"),
        ("", "sampler { max_scale: 2 }", "batch_sampler 1: .* max_scale is 2"),
        ("", "sampler { min_aspect_ratio: 0 }", "min_aspect_ratio is 0, but must be above 0"),
        ("", "max_trials: 4000000000", "max_trials <= 100000"),
    ],
)
def test_options_are_checked_before_the_database_is_opened(transform, sampler, message):
    with pytest.raises(DefinitionError, match=message):
        draw(transform, f"batch_sampler {{ {sampler} }}", batch=2)
    with pytest.raises(FileError):
        draw()


@pytest.mark.parametrize(
    ("second", "transform", "message"),
    [
        (Datum(channels=1, height=1, width=1, data=b"x"), "", "not an AnnotatedDatum"),
        (record(plain([0] * 3, 5, 4)), "", r"\(3, 5, 4\), but .* Set resize_param"),
        (record(plain([0])), "", "Set force_color"),
        (record(plain([0] * 3), [(1, 0, 0, np.nan, 1)]), "", "not a finite number"),
        (record(plain([0] * 3, 2, 4)), "crop_h: 3 crop_w: 2", "too small for crop_h 3"),
        (record(plain([0] * 4)), "distort_param { }", "needs 1 or 3 channels"),
    ],
    ids=["datum", "size", "channels", "corner", "crop", "alpha"],
)
def test_a_bad_record_is_named(second, transform, message):
    store(record(plain([0] * 3)), second)
    with pytest.raises(DataError, match=f"record '1' of db: .*{message}"):
        draw(transform, batch=2)


def test_opencv_is_needed_only_to_resize_and_distort(scenes, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert draw("crop_size: 4 mirror: true")[0].shape == (1, 3, 4, 4)
    with pytest.raises(UsageError, match=r"pip install 'caffe_facade\[opencv\]'"):
        draw(EVERYTHING)
