"""The readers of images with label maps."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade import io
from caffe_facade.data.lists import first_image, read_pair_list
from caffe_facade.data.sampler import Shard
from caffe_facade.errors import DataError, DefinitionError, FileError
from tests.support import assert_close, layer, make_net, write

DATA_LAYERS = WITHOUT_GRADIENT = ["DenseImageData", "ImageLabelmapData", "ImageSegData"]
# Each pixel of each image has its own value, and a label map has the values of its image.
PIXELS = np.arange(5 * 6 * 8, dtype=np.uint8).reshape(5, 6, 8)
# For each type, the options and the transform that give random crops of 4 x 4, and mirrors.
RANDOM = {
    "DenseImageData": ("crop_height: 4 crop_width: 4 mirror: true", ""),
    "ImageLabelmapData": ("", "crop_size: 4 mirror: true"),
    "ImageSegData": ("", "crop_size: 4 mirror: true"),
}


@pytest.fixture(autouse=True)
def files(clean_slate):
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"image {number}.png")
        Image.fromarray(pixels).save(f"map {number}.png")
    write("".join(f"image {n}.png map {n}.png\n" for n in range(len(PIXELS))), "list")


def reader(kind, options="", transform="", batch=1, tops="data label"):
    message = "dense_image_data_param" if kind == "DenseImageData" else "image_data_param"
    if kind == "ImageSegData" and "label_type" not in options:
        options += " label_type: PIXEL"
    settings = f'{message} {{ source: "list" batch_size: {batch} is_color: false {options} }}'
    return layer(kind, "", tops, f"{settings} transform_param {{ {transform} }}")


def read(net, batches=1):
    """Each top, over so many batches."""
    passes = [[top.copy() for top in net.forward().values()] for _ in range(batches)]
    return [np.concatenate(top) for top in zip(*passes, strict=True)]


@pytest.mark.parametrize("kind", ["DenseImageData", "ImageSegData"])
def test_the_mean_and_the_scale_apply_only_to_the_image(device, kind):
    text = reader(kind, "", "mean_value: [1, 2, 3] scale: 0.5", 2).replace("is_color: false", "")
    data, label = read(make_net(text), 3)
    expected = PIXELS[[0, 1, 2, 3, 4, 0], None]
    np.testing.assert_array_equal(label, expected)
    assert_close(data, (expected - np.reshape([1, 2, 3], (3, 1, 1))) * 0.5)


@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
@pytest.mark.parametrize("kind", RANDOM)
def test_a_map_gets_the_crop_and_the_mirror_of_its_image(kind, phase):
    write("image 2.png map 2.png", "list")
    data, label = read(make_net(reader(kind, *RANDOM[kind], batch=300), phase))
    np.testing.assert_array_equal(label, data > 127 if kind == "ImageLabelmapData" else data)
    is_random = phase == caffe.TRAIN or kind == "DenseImageData"
    corners = itertools.product(range(3), range(5)) if is_random else [(1, 2)]
    windows = [PIXELS[2, top : top + 4, left : left + 4] for top, left in corners]
    expected = {tuple(window[:, ::step].flat) for window in windows for step in (1, -1)}
    assert {tuple(image.flat) for image in data} == expected


@pytest.mark.parametrize("kind", RANDOM)
def test_a_mean_file_has_the_size_that_the_fork_expects(kind):
    mean = np.ones((4, 4)) if kind == "DenseImageData" else PIXELS[0]
    Path("mean").write_bytes(io.array_to_blobproto(mean[None, None]).SerializeToString())
    options, transform = RANDOM[kind]
    data, label = read(make_net(reader(kind, options, f'{transform} mean_file: "mean"')))
    np.testing.assert_array_equal(data, label - 1 if kind == "DenseImageData" else 0)


@pytest.mark.parametrize("kind", ["DenseImageData", "ImageSegData"])
def test_resizing_a_map_invents_no_label(kind):
    data, label = read(make_net(reader(kind, "new_height: 3 new_width: 16")))
    assert data.shape == (1, 1, 3, 16)
    np.testing.assert_array_equal(label[0, 0], PIXELS[0, ::2].repeat(2, axis=1))


def test_enets_maps_are_smaller_than_their_images():
    text = reader("DenseImageData", "new_height: 6 new_width: 8 label_divide_factor: 2")
    data, label = read(make_net(text))
    np.testing.assert_array_equal(data[0, 0], PIXELS[0])
    np.testing.assert_array_equal(label[0, 0], PIXELS[0, ::2, ::2])


def test_a_batch_of_one_follows_the_size_of_each_image():
    Image.fromarray(PIXELS[0, :2]).save("low.png")
    write("image 0.png map 0.png\nlow.png low.png", "list")
    net = make_net(reader("DenseImageData"))
    assert [net.forward()["label"].shape[2] for _ in range(3)] == [6, 2, 6]
    with pytest.raises(DataError, match=r"'low.png' in list:2: .*\(1, 2, 8\).*batch_size: 1"):
        make_net(reader("DenseImageData", batch=2)).forward()


def test_deeplab_pads_with_the_mean_and_the_ignored_label_and_tells_the_size():
    transform = "crop_height: 8 crop_width: 4 mean_value: 9.5"
    text = reader("ImageSegData", "ignore_label: 250", transform, tops="data label size")
    data, label, size = read(make_net(text, caffe.TEST))
    window, padding = PIXELS[0, :, 2:6], [(0, 2), (0, 0)]
    np.testing.assert_array_equal(data[0, 0], np.pad(window - 9.5, padding))
    np.testing.assert_array_equal(label[0, 0], np.pad(window, padding, constant_values=250))
    assert size.tolist() == [[[[6, 4]]]]


def test_deeplab_draws_one_of_its_scales_for_each_image():
    write("image 0.png map 0.png", "list")
    text = reader("ImageSegData", "", "crop_size: 16 scale_factors: [0.5, 1, 2]", batch=30)
    data, label = read(make_net(text))
    maps = PIXELS[0, ::2, ::2], PIXELS[0], PIXELS[0].repeat(2, 0).repeat(2, 1)
    assert {tuple(each[each != 255]) for each in label} == {tuple(each.flat) for each in maps}
    assert np.abs(data - label)[label != 255].max() <= 5  # Half a row and half a column.


@pytest.mark.parametrize(
    ("label_type", "line", "expected"),
    [("IMAGE", "image 1.png 7", 7), ("NONE", "image 1.png", 255), ("NONE", "image 1.png x", 255)],
)
def test_deeplab_may_fill_a_map_with_one_label(label_type, line, expected):
    write(line, "list")
    data, label = read(make_net(reader("ImageSegData", f"label_type: {label_type}")))
    np.testing.assert_array_equal(data[0, 0], PIXELS[1])
    np.testing.assert_array_equal(label, np.full(data.shape, expected))


DILATED = "convolution_param { num_output: 1 kernel_size: 1 dilation: 2 }"


@pytest.mark.parametrize(
    ("extra", "stated", "fork"),
    [
        ("", None, "hed"),
        ("", "rcf", "rcf"),
        ("", "bvlc", "bvlc"),
        (layer("AutoCrop", "data label", "a"), None, "rcf"),
        (layer("Convolution", "data", "a", DILATED), None, "rcf"),
    ],
)
def test_the_net_tells_which_targets_and_which_edge_loss_are_meant(extra, stated, fork):
    write("image 2.png map 2.png", "list")
    text = reader("ImageLabelmapData", "", "scale: 0") + extra
    net = make_net(text + layer("SigmoidCrossEntropyLoss", "data label", "loss"), fork=stated)
    loss, grey = net.forward()["loss"], PIXELS[2]
    assert_close(
        net.blobs["label"].data[0, 0], np.where(grey > 127, 1, grey / 255 * (fork == "rcf"))
    )
    # There are 16 ones, and 32 zeros except in RCF, which has fractions and so nothing to balance.
    weight = {"hed": 2 * 16 * 32 / 48, "rcf": 0, "bvlc": 48}[fork]
    assert_close(loss, weight * np.log(2))


def test_the_accuracy_of_a_segnet_takes_the_label_that_only_its_loss_ignores():
    net = make_net(reader("DenseImageData") + layer("Accuracy", "data label", "accuracy"))
    assert_close(net.forward()["accuracy"], 1 / 48)  # There is one class, and one label is 0.


def varied(kind, batch):
    options, transform = RANDOM[kind]
    transform += " scale_factors: [0.5, 1]" * (kind == "ImageSegData")
    return reader(kind, f"{options} shuffle: true rand_skip: 4", transform, batch)


@pytest.mark.parametrize("by_batch", [False, True])
@pytest.mark.parametrize("kind", RANDOM)
def test_ranks_together_read_what_one_process_reads(kind, by_batch):
    def seeded(batch):
        caffe.set_random_seed(3)
        return make_net(varied(kind, batch))

    alone = seeded(2 if by_batch else 6)
    whole = read(alone, 12 if by_batch else 4)
    turns = np.arange(24) // (2 if by_batch else 1) % 3
    for rank in range(3):
        net = seeded(2)
        net.forward()
        net.layers[0].shard(Shard(rank, 3, by_batch, alone.layers[0].order_key))
        for part, top in zip(read(net, 4), whole, strict=True):
            np.testing.assert_array_equal(part, top[turns == rank])


def test_a_shuffle_visits_each_image_once_in_each_epoch():
    data, _ = read(make_net(reader("DenseImageData", "shuffle: true", batch=20)))
    epochs = (data[:, 0, 0, 0] // 48).reshape(4, 5)
    assert (np.sort(epochs) == range(5)).all() and len(np.unique(epochs, axis=0)) > 1


@pytest.mark.parametrize("kind", RANDOM)
def test_a_run_resumes_exactly_under_another_seed(kind):
    path = write(f'net: "{write(varied(kind, 2))}" lr_policy: "fixed" snapshot_prefix: "run"')
    solver = caffe.get_solver(path)
    solver.step(3)
    solver.snapshot()
    expected = read(solver.net, 4)
    caffe.set_random_seed(99)
    resumed = caffe.get_solver(path)
    resumed.restore("run_iter_3.solverstate")
    np.testing.assert_array_equal(read(resumed.net, 4), expected)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("a.png b.png", ("a.png", "b.png")),
        ("  a   b ", ("a", "b")),
        ("my set/a 1.JPG  my set/a 1.png", ("my set/a 1.JPG", "my set/a 1.png")),
        ("a.png copy\tb c", ("a.png copy", "b c")),
    ],
)
def test_a_line_divides_into_two_names(line, names):
    Path("list").write_bytes(f"\ufeff\r\n{line}\r\n\r\n".encode())
    assert read_pair_list("list") == [(*names, 2)]
    assert first_image("list", False) == names[0]


@pytest.mark.parametrize(
    ("kind", "options", "transform", "cause"),
    [
        ("DenseImageData", "", "mirror: true", "in dense_image_data_param"),
        ("DenseImageData", "crop_height: 2", "", "crop_height, crop_width is 2, 0"),
        ("DenseImageData", "label_divide_factor: 0", "", "at least 1"),
        ("DenseImageData", "crop_height: 2 crop_width: 2 label_divide_factor: 2", "", "not both"),
        ("DenseImageData", "new_height: 2 new_width: 2 label_divide_factor: 4", "", "nothing"),
        ("ImageLabelmapData", "new_width: 2", "", "new_height, new_width is 0, 2"),
        ("ImageLabelmapData", "", "scale_factors: 2", "scale_factors"),
        ("ImageSegData", "", "crop_size: 2 crop_height: 2 crop_width: 2", "not both"),
        ("ImageSegData", "", "scale_factors: 0", "above 0"),
    ],
)
def test_options_are_checked_before_the_data_is_looked_for(kind, options, transform, cause):
    Path("list").unlink()
    with pytest.raises(DefinitionError, match=cause):
        make_net(reader(kind, options, transform))
    with pytest.raises(FileError, match="list"):
        make_net(reader(kind))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (reader("DenseImageData"), "image 0.png", "list:1: .*the name of its label map"),
        (reader("DenseImageData"), "image 0.png low.png", r"list:1: .*\(2, 8\), .* \(6, 8\)"),
        (reader("ImageLabelmapData", "", "crop_size: 7"), "low.png low.png", "too small"),
        (reader("ImageSegData", "", "mean_value: [1, 2]"), "low.png low.png", "mean_value has 2"),
        (reader("ImageSegData", "label_type: IMAGE"), "low.png low.png", "label_type: PIXEL"),
    ],
)
def test_bad_data_is_explained(text, line, cause):
    Image.fromarray(PIXELS[0, :2]).save("low.png")
    write(line, "list")
    with pytest.raises(DataError, match=cause):
        make_net(text)
