import io
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image

import caffe_facade as caffe
from caffe_facade.errors import CaffeError, DataError, FileError, UsageError
from caffe_facade.proto.caffe_pb2 import BlobProto, Datum
from tests.support import data_layer, inputs, layer, make_net, write

WITHOUT_GRADIENT = ["ImageData", "WindowData", "HDF5Data", "HDF5Output", "MemoryData"]


def source(kind, options, transform="", tops="data label"):
    message = {"HDF5Data": "hdf5_data"}.get(kind, kind.removesuffix("Data").lower() + "_data")
    transform = transform and f"transform_param {{ {transform} }}"
    return make_net(layer(kind, "", tops, f"{message}_param {{ {options} }} {transform}"))


def labels_of(net, batches):
    return (
        np.array([net.forward()["label"].ravel().copy() for _ in range(batches)]).ravel().tolist()
    )


@pytest.fixture
def pictures(random):
    """Their pixels, in Caffe's order."""
    rgb = random.integers(256, size=(6, 8, 10, 3), dtype=np.uint8)
    Path("my images").mkdir()
    for number, pixels in enumerate(rgb):
        Image.fromarray(pixels).save(f"my images/no {number}.png")
    write("".join(f"no {number}.png {number}\n" for number in range(6)), "list")
    return rgb[..., ::-1].transpose(0, 3, 1, 2)


LIST = 'source: "list" root_folder: "my images/"'


def test_image_data_goes_round_its_list(device, pictures):
    net = source("ImageData", f"{LIST} batch_size: 4", "mean_value: 1")
    for expected in [0, 1, 2, 3], [4, 5, 0, 1]:
        outputs = net.forward()
        assert outputs["label"].tolist() == expected
        np.testing.assert_array_equal(outputs["data"], pictures[expected] - 1.0)


def test_image_data_resizes_and_makes_gray(pictures):
    net = source("ImageData", f"{LIST} new_height: 4 new_width: 5 is_color: false")
    gray = np.tensordot([0.114, 0.587, 0.299], pictures[0], 1)
    halved = gray.reshape(4, 2, 5, 2).mean(axis=(1, 3))
    np.testing.assert_allclose(net.forward()["data"], [[halved]], atol=1.5)


def test_image_data_shuffles_each_epoch_anew(pictures):
    epochs = np.reshape(
        labels_of(source("ImageData", f"{LIST} batch_size: 4 shuffle: true"), 6), (4, 6)
    )
    assert (np.sort(epochs) == range(6)).all() and len(np.unique(epochs, axis=0)) > 2


def test_rand_skip_starts_anywhere_below_it(pictures):
    starts = {tuple(labels_of(source("ImageData", f"{LIST} rand_skip: 3"), 2)) for _ in range(30)}
    assert starts == {(0, 1), (1, 2), (2, 3)}


def test_a_missing_or_broken_image_is_named(pictures):
    Path("my images/no 1.png").unlink()
    with pytest.raises(FileError, match=r"in list:2: Cannot read my images/no 1\.png"):
        source("ImageData", f"{LIST} batch_size: 2").forward()
    write("<html>", "my images/no 0.png")
    with pytest.raises(DataError, match=r"'no 0\.png' in list:1: .* not an image"):
        source("ImageData", LIST)


@pytest.mark.parametrize(
    ("force", "channels"), [("", 4), ("force_color: 1", 3), ("force_gray: 1", 1)]
)
def test_encoded_records_keep_their_channels_unless_forced(force, channels):
    content = io.BytesIO()
    Image.new("RGBA", (3, 2), (200, 100, 50, 7)).save(content, "PNG")
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"0", Datum(data=content.getvalue(), encoded=True).SerializeToString())
    data = make_net(data_layer(batch=1, options=f"transform_param {{ {force} }}")).forward()["data"]
    assert data.shape == (1, channels, 2, 3)
    assert data[0, :, 0, 0].tolist() == ([124] if channels == 1 else [50, 100, 200, 7][:channels])


def windows(rows, options="", transform="crop_size: 4"):
    write(f"# 0\nmy images/no 0.png\n3\n8\n10\n{len(rows)}\n" + "\n".join(rows), "windows")
    return source("WindowData", f'source: "windows" batch_size: 4 {options}', transform)


@pytest.mark.parametrize("cached", [False, True])
def test_windows_come_background_first_less_the_means_centre(device, pictures, cached):
    mean = np.arange(108.0).reshape(3, 6, 6)
    saved = BlobProto(num=1, channels=3, height=6, width=6, data=mean.ravel())
    Path("mean").write_bytes(saved.SerializeToString())
    rows = ["5 0.7 1 2 4 5", "5 0.2 6 0 9 3", "9 0.4 0 0 3 3"]
    options = f"bg_threshold: 0.3 fg_threshold: 0.7 scale: 2 cache_images: {cached}"
    outputs = windows(rows, options, 'crop_size: 4 mean_file: "mean"').forward()
    assert outputs["label"].tolist() == [0, 0, 0, 5]
    expected = np.array([pictures[0, :, :4, 6:]] * 3 + [pictures[0, :, 2:6, 1:5]])
    np.testing.assert_array_equal(outputs["data"], 2 * (expected - mean[:, 1:5, 1:5]))


def test_context_beyond_the_image_is_zero_on_the_side_that_mirroring_gives(pictures):
    Image.new("RGB", (10, 8), (9, 9, 9)).save("my images/no 0.png")
    transform = "crop_size: 4 mirror: true mean_value: 2"
    net = windows(["1 1 0 3 1 4"], "context_pad: 1 fg_fraction: 1", transform)
    rows = {tuple(row) for _ in range(5) for row in net.forward()["data"].reshape(-1, 4).tolist()}
    assert rows == {(0, 7, 7, 7), (7, 7, 7, 0)}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["1 1 0 0 3 3"], "no window with an overlap below bg_threshold"),
        (["0 1 0 0 3 3", "0 0 0 0 3 3"], "foreground window the label 0"),
        (["1 1 0 0 10 3", "0 0 0 0 3 3"], r"window \[0, 0, 10, 3\] is not within its 10 x 8"),
        (["1 1 0 0 3 3", "0 0 0 0 3"], "windows:8: `LABEL OVERLAP"),
    ],
)
def test_unusable_windows_are_explained(pictures, rows, message):
    with pytest.raises(DataError, match=message):
        windows(rows).forward()


@pytest.mark.parametrize("cached", [False, True])
def test_a_windows_missing_image_is_named_with_its_line(pictures, cached):
    Path("my images/no 0.png").unlink()
    with pytest.raises(FileError, match=r"in windows:1: Cannot read my images/no 0\.png"):
        windows(["1 1 0 0 3 3", "0 0 0 0 3 3"], f"cache_images: {cached}").forward()


def hdf5_files(*sizes):
    labels = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    for number, label in enumerate(labels):
        with h5py.File(f"part {number}.h5", "w") as file:
            file.update(label=label, data=np.outer(label, [1, 0.5]))
    write("".join(f"part {number}.h5\r\n" for number in range(len(sizes))), "list")


def test_hdf5_batches_run_on_across_files(device):
    hdf5_files(3, 1, 2)
    net = source("HDF5Data", 'source: "list" batch_size: 5')
    assert labels_of(net, 3) == [row % 6 for row in range(15)]
    assert net.blobs["data"].data.tolist() == [[row, row / 2] for row in (4, 5, 0, 1, 2)]


def test_hdf5_shuffles_the_files_and_the_rows_within_each():
    hdf5_files(4, 4)
    net = source("HDF5Data", 'source: "list" batch_size: 8 shuffle: true')
    epochs = np.reshape(labels_of(net, 20), (20, 8))
    assert (np.sort(epochs) == range(8)).all() and set(epochs[:, 0]) > {0, 4}
    assert (epochs[:, :4] // 4 == epochs[:, :1] // 4).all()
    np.testing.assert_array_equal(net.blobs["data"].data[:, 0], epochs[-1])


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"data": np.ones((1, 2))}, "no dataset 'label'. Its datasets are: data"),
        ({"data": np.ones((1, 2)), "label": [1, 2]}, "same, positive number of rows"),
        ({"data": np.ones((0, 2)), "label": []}, "same, positive number of rows"),
        ({"data": np.ones((1, 3)), "label": [1]}, r"rows of 'data' are \(3,\)"),
    ],
)
def test_an_hdf5_file_that_does_not_fit_is_named(datasets, message):
    hdf5_files(1, 1)
    with h5py.File("part 1.h5", "w") as file:
        file.update(datasets)
    with pytest.raises(DataError, match=rf"part 1\.h5: .*{message}"):
        source("HDF5Data", 'source: "list" batch_size: 2').forward()


@pytest.mark.parametrize(
    ("kind", "options", "transform", "message"),
    [
        ("HDF5Data", 'source: "part 0.h5" batch_size: 1', "", "text file that lists them"),
        ("HDF5Data", 'source: "list" batch_size: 1', "scale: 2", "does not transform"),
        ("ImageData", "new_height: 4", "", "new_width is 4, 0"),
        ("ImageData", "", "force_color: true force_gray: true", "not both"),
        ("WindowData", "batch_size: 1", "", "crop_size is 0"),
        ("MemoryData", "batch_size: 1", "", "width is 1, 0, 0, 0"),
    ],
)
def test_contradictory_options_are_refused(kind, options, transform, message):
    hdf5_files(1)
    with pytest.raises(CaffeError, match=message):
        source(kind, options, transform)


def test_hdf5_output_replaces_its_file_and_then_adds_each_pass(device):
    write("old", "out.h5")
    output = layer("HDF5Output", "y label", "", 'hdf5_output_param { file_name: "out.h5" }')
    net = make_net(inputs(x=(1, 2), label=(1,)) + layer("ReLU") + output, caffe.TEST)
    assert Path("out.h5").read_text() == "old"
    for number in 1, 2:
        net.forward(x=np.array([[number, -1]]), label=np.array([number]))
    with h5py.File("out.h5") as file:
        assert file["data"][()].tolist() == [[[[1]], [[0]]], [[[2]], [[0]]]]
        assert file["label"][()].tolist() == [[[[1]]], [[[2]]]]


MEMORY = "batch_size: 2 channels: 1 height: 1 width: 3"


def test_memory_data_reads_the_users_arrays_as_they_are_at_each_pass(device):
    net = source("MemoryData", MEMORY, "scale: 9")
    with pytest.raises(UsageError, match="set_input_arrays"):
        net.forward()
    data, labels = np.ones((4, 1, 1, 3), np.float32), np.arange(4, dtype=np.float32)
    net.layers[0].set_arrays(data, labels)
    assert labels_of(net, 2) == [0, 1, 2, 3]
    data[0], labels[0] = 5, 7
    outputs = net.forward()
    assert outputs["data"].ravel().tolist() == [5, 5, 5, 1, 1, 1]
    assert outputs["label"].tolist() == [[[[7]]], [[[1]]]]


@pytest.mark.parametrize(
    ("data", "rows", "message"),
    [
        (np.ones((2, 1, 1, 3)), 2, "must be float32"),
        (np.ones((2, 1, 1, 6), "f")[..., ::2], 2, "must be C contiguous"),
        (np.ones((2, 3), "f"), 2, "must be 4-d"),
        (np.ones((2, 1, 1, 3), "f"), 4, "same first dimension"),
        (np.ones((3, 1, 1, 3), "f"), 3, "multiple of batch size"),
        (np.ones((0, 1, 1, 3), "f"), 0, "multiple of batch size"),
    ],
)
def test_memory_data_makes_pycaffes_checks(data, rows, message):
    with pytest.raises(RuntimeError, match=message):
        source("MemoryData", MEMORY).layers[0].set_arrays(data, np.zeros(rows, "f"))
