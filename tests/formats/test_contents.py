"""Every reader says what a wrong file really is."""

import gzip
import io
import os
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import caffe_facade as caffe
from caffe_facade.errors import DataError, DefinitionError, FileError, WeightsError
from caffe_facade.proto.caffe_pb2 import NetParameter
from caffe_facade.tools.cifar import convert_cifar
from caffe_facade.tools.logs import read_runs
from caffe_facade.tools.mnist import convert_mnist
from caffe_facade.tools.predictions import read_mean
from tests.support import data_layer, inputs, layer, lenet_solver, make_net, write, write_lmdb

PRODUCT = layer("InnerProduct", options="inner_product_param { num_output: 40 }")
NET = inputs(x=(1, 2)) + PRODUCT


def source(kind, group, options=""):
    return lambda path: make_net(
        layer(kind, "", "data label", f'{group} {{ source: "{path}" batch_size: 1 }} {options}')
    )


def as_mean(path):
    write_lmdb("images", np.zeros((1, 1, 2, 2), np.uint8), [0])
    make_net(data_layer("images", 1, f'transform_param {{ mean_file: "{path}" }}'))


READERS = {
    "net": (lambda path: caffe.Net(path, caffe.TEST), DefinitionError),
    "solver": (caffe.get_solver, DefinitionError),
    "weights": (lambda path: make_net(NET, weights=path), WeightsError),
    "state": (lambda path: lenet_solver().restore(path), WeightsError),
    "mean": (as_mean, DataError),
    "images": (source("ImageData", "image_data_param"), DataError),
    "windows": (
        source("WindowData", "window_data_param", "transform_param { crop_size: 2 }"),
        DataError,
    ),
    "hdf5 list": (source("HDF5Data", "hdf5_data_param"), DataError),
    "hdf5 data": (lambda path: source("HDF5Data", "hdf5_data_param")(write(path)), FileError),
    "log": (lambda path: read_runs([path]), DataError),
}


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("net", NET)
    return content.getvalue()


def tarred():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("net"))
    return content.getvalue()


LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
DOWNLOADS = {
    "empty": b"",
    "HTML.*raw file": b"\n\n<!DOCTYPE html>\n<html lang='en'></html>",
    "Git LFS pointer.*git lfs pull": LFS.encode(),
    "gzip.*Unpack": gzip.compress(NET.encode()),
    "a zip.*Unpack": zipped(),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_failed_download_is_recognised(reader):
    read, error = READERS[reader]
    for words, content in DOWNLOADS.items():
        Path("file").write_bytes(content)
        with pytest.raises(error, match=f"file is .*{words}"):
            read("file")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (bytes(5000), "filled with zero bytes"),
        (tarred(), "an archive"),
        (b"404: Not Found", "a text file, not a caffemodel. It begins '404: Not Found'"),
        (b"\x93NUMPY\x01\x00", "a NumPy array"),
        (rb"{\rtf1\ansi layer", "an RTF document"),
        (NET.encode("utf-16-le"), "UTF-16 with no byte order mark"),
    ],
    ids=range(6),
)
def test_other_strangers_are_named(content, words):
    Path("file").write_bytes(content)
    with pytest.raises(WeightsError, match=f"^file is {words}"):
        make_net(NET, weights="file")


def test_a_data_set_that_is_a_pointer_is_recognised():
    path = Path(write(LFS, "test_batch.bin"))
    with pytest.raises(DataError, match="bin is a Git LFS pointer"):
        convert_mnist(path, path, Path("db"))
    with pytest.raises(DataError, match="It is a Git LFS pointer"):
        convert_cifar(Path(), Path(), "lmdb")


def caffe_files(options=""):
    """Each kind's file, and what an error calls it."""
    solver = lenet_solver(options)
    solver.snapshot()
    Path("mean").write_bytes(caffe.io.array_to_blobproto(np.ones((1, 1, 2, 2))).SerializeToString())
    suffix = ".h5" if options else ""
    return {
        "net": ("net.prototxt", "a net's prototxt"),
        "solver": ("solver.prototxt", "a solver's prototxt"),
        "weights": (f"small_iter_0.caffemodel{suffix}", "a caffemodel"),
        "state": (f"small_iter_0.solverstate{suffix}", "a solver state"),
        "mean": ("mean", "a binaryproto blob"),
    }


@pytest.mark.parametrize("reader", ["net", "solver", "weights", "state", "mean", "images"])
def test_a_file_in_anothers_place_is_named(reader):
    read, error = READERS[reader]
    for kind, (path, words) in caffe_files().items():
        if kind != reader:
            with pytest.raises(error, match=f"{path} is {words}, not "):
                read(path)


def test_an_hdf5_file_that_is_cut_short_is_said_to_be():
    make_net(NET).save_hdf5("cut")
    os.truncate("cut", os.path.getsize("cut") - 3)
    with pytest.raises(FileError, match="cut short"):
        make_net(NET, weights="cut")


def test_swapped_arguments_get_the_right_order():
    make_net(NET).save("weights")
    with pytest.raises(DefinitionError, match=r"swapped.*caffe\.Net after the prototxt"):
        caffe.Net("weights", write(NET), caffe.TEST)


@pytest.mark.parametrize("kind", ["weights", "state", "mean"])
def test_a_binary_file_that_is_cut_short_is_said_to_be(kind):
    read, error = READERS[kind]
    content = Path(caffe_files()[kind][0]).read_bytes()
    Path("cut").write_bytes(content[:-3])
    with pytest.raises(error, match=f"cut is .* cut short: it has {len(content) - 3:,} bytes"):
        read("cut")


def test_a_prototxt_that_is_cut_anywhere_in_a_layer_is_said_to_be():
    text = layer("Pooling", options="pooling_param { pool: MAX stride: 2 }").rstrip()
    for length in range(1, len(text)):
        with pytest.raises(DefinitionError, match=r"^cut:2:\d+: the file ends.*cut short"):
            caffe.Net(write(inputs(x=(1,)) + text[:length], "cut"), caffe.TEST)


def test_a_mean_whose_bytes_read_as_text_is_taken():
    mean = np.full((1, 3, 64, 64), np.frombuffer(b"abcB", "<f4")[0])
    Path("mean").write_bytes(caffe.io.array_to_blobproto(mean).SerializeToString())
    np.testing.assert_array_equal(read_mean("mean"), mean[0])


def test_weights_whose_name_reads_as_a_solver_are_taken():
    saved = NetParameter(name="net large")  # Its length is written as a tab.
    blobs = saved.layer.add(name="innerproduct").blobs
    blobs.extend(caffe.io.array_to_blobproto(np.ones(shape)) for shape in [(40, 2), 40])
    Path("weights").write_bytes(saved.SerializeToString())
    assert make_net(NET, weights="weights").params["innerproduct"][0].data.all()


@pytest.mark.parametrize(
    "opening", ["\0" * 20000, ":\0", "base_lr: 0.1\nmax_iter: 5"], ids=range(3)
)
def test_a_log_may_open_with_zeros_or_a_solver(opening):
    Path("log").write_text(f"{opening}\nIteration 0, loss =\xa02.5\n", "utf-8")
    (run,) = read_runs(["log"])
    assert list(run.curves.values()) == [{0: 2.5}]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_prototxt_may_come_through_a_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=write, args=(NET, "pipe"), daemon=True).start()
    assert caffe.Net("pipe", caffe.TEST).outputs == ["y"]


def test_an_hdf5_state_is_not_taken_for_weights():
    (solver := lenet_solver("snapshot_format: HDF5")).snapshot()
    with pytest.raises(WeightsError, match="is a solver state, not a caffemodel"):
        solver.net.copy_from("small_iter_0.solverstate.h5")


def test_a_database_that_is_a_pointer_is_recognised():
    Path("db").mkdir()
    write("version https://git-lfs.github.com/spec/v1\n", "db/data.mdb")
    with pytest.raises(FileError, match="git lfs pull"):
        make_net(data_layer("db"))


def test_a_backslash_that_became_a_tab_is_pointed_out():
    with pytest.raises(FileError, match="control character"):
        make_net(data_layer(r"data\train"))
