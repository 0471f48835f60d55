"""HDF5 files whose values are in other files."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

from caffe_facade.errors import DataError, FileError
from caffe_facade.formats.hdf5 import open_hdf5, read_numbers
from tests.support import inputs, layer, make_net, run_python, write

ROWS = np.arange(1, 9, dtype=np.float32).reshape(4, 2)


def save(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def virtual(path, source, name="data", inside="data", rows=slice(None)):
    layout = h5py.VirtualLayout(ROWS[rows].shape, "f4")
    layout[:] = h5py.VirtualSource(source, inside, ROWS.shape)[rows]
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout)


def read(path="set.h5"):
    with open_hdf5(path) as file:
        return read_numbers(file, "data", DataError).tolist()


def as_virtual(name):
    save("source", data=ROWS)
    virtual("set.h5", "source", name)


def as_nested(name):
    save("source", data=ROWS)
    virtual("middle", "source")
    virtual("set.h5", "middle", name)


def as_link(name):
    save("source", data=ROWS)
    save("set.h5", **{name: h5py.ExternalLink("source", "data")})


def as_raw(name):
    ROWS.tofile("source")
    with h5py.File("set.h5", "w") as file:
        file.create_dataset(name, ROWS.shape, "f4", external="source")


KINDS = pytest.mark.parametrize("store", [as_virtual, as_nested, as_link, as_raw])
HARMS = pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 20)])
OPTIONS = "inner_product_param { num_output: 4 bias_term: false }"
NET = inputs(x=(1, 2)) + layer("InnerProduct", "x", "y", OPTIONS, "fc")


@KINDS
@HARMS
def test_rows_need_their_source(store, harm):
    store("data")
    options = f'hdf5_data_param {{ source: "{write("set.h5")}" batch_size: 4 }}'
    text = layer("HDF5Data", "", "data", options)
    assert make_net(text).forward()["data"].tolist() == ROWS.tolist()
    harm("source")
    with pytest.raises(FileError, match=r"set.h5: .*source, which"):
        make_net(text)


@KINDS
@HARMS
def test_weights_need_their_source(store, harm):
    store("data/fc/0")
    assert make_net(NET, weights="set.h5").params["fc"][0].data.tolist() == ROWS.tolist()
    harm("source")
    with pytest.raises(FileError, match=r"set.h5: .*source, which"):
        make_net(NET, weights="set.h5")


@pytest.mark.parametrize("kind", ["external", "soft", "hard"])
def test_a_layers_group_may_be_a_link(kind):
    save("source", **{"layer/0": ROWS})
    with h5py.File("set.h5", "w") as file:
        file["data/another/0"], file["data/another/back"] = ROWS, file.require_group("data")
        file["data/fc"] = {
            "external": h5py.ExternalLink("source", "layer"),
            "soft": h5py.SoftLink("another"),
            "hard": file["data/another"],
        }[kind]
    assert make_net(NET, weights="set.h5").params["fc"][0].data.tolist() == ROWS.tolist()


@pytest.mark.parametrize("name", ["data", "data/fc"])
@pytest.mark.parametrize("link", [h5py.ExternalLink("gone", "x"), h5py.SoftLink("/gone")])
def test_a_group_that_is_gone_is_named(name, link):
    save("set.h5", **{name: link})
    with pytest.raises(FileError, match="gone, which cannot be opened"):
        make_net(NET, weights="set.h5")


def test_a_source_needs_the_dataset_and_all_its_rows():
    virtual("set.h5", "source", rows=slice(1, 3))
    save("source", other=ROWS)
    with pytest.raises(FileError, match="'data' in source, which has no such dataset"):
        read()
    save("source", data=ROWS[:2])
    with pytest.raises(FileError, match=r"shape \(2, 2\) does not fit"):
        read()
    save("source", data=ROWS[:3])
    assert read() == ROWS[1:3].tolist()


def test_sources_may_be_in_the_same_file_but_not_in_a_circle():
    save("set.h5", stored=ROWS)
    virtual("set.h5", ".", inside="stored")
    assert read() == ROWS.tolist()
    virtual("circle.h5", ".")
    with pytest.raises(FileError, match="circle"):
        read("circle.h5")


@pytest.mark.parametrize("folder", ["link", "real", ".", "prefix"])
@pytest.mark.parametrize("name", ["100%%", "/moved/away/100%%"])
def test_a_source_is_found_wherever_the_library_looks(folder, name, monkeypatch):
    for each in "link", "real", "prefix":
        os.mkdir(each)
    monkeypatch.setenv("HDF5_VDS_PREFIX", f"nowhere{os.pathsep}prefix")
    virtual("real/set.h5", name)
    Path("link/set.h5").symlink_to("../real/set.h5")
    save(f"{folder}/100%", data=ROWS)
    assert read("link/set.h5") == ROWS.tolist()


@pytest.mark.parametrize("pattern", ["", "%b"], ids=["growing", "numbered"])
def test_unlimited_sources_that_take_turns_must_keep_up(pattern):
    def rows(start, stride):
        space = h5s.create_simple((0, 2), (h5s.UNLIMITED, 2))
        space.select_hyperslab((start, 0), (h5s.UNLIMITED, 1), (stride, 1), (1, 2))
        return space

    layout = h5p.create(h5p.DATASET_CREATE)
    for start, name in enumerate(["even", "odd"]):
        source = h5s.create_simple((1, 2)) if pattern else rows(0, 1)
        layout.set_virtual(rows(start, 2), (name + pattern).encode(), b"data", source)
        save(name, data=ROWS[start::2])
        for block in 0, 1:
            save(f"{name}{block}", data=ROWS[None, start + 2 * block])
    with h5py.File("set.h5", "w") as file:
        h5d.create(file.id, b"data", h5t.NATIVE_FLOAT, rows(0, 1), layout)
    assert read() == ROWS.tolist()
    shutil.move("even1", "even")
    with pytest.raises(FileError, match="in even"):
        read()


def test_too_many_sources_to_open_are_never_zeros():
    layout = h5py.VirtualLayout((40, 2), "f4")
    for number in range(40):
        save(f"{number}.h5", data=ROWS[0])
        layout[number] = h5py.VirtualSource(f"{number}.h5", "data", (2,))
    with h5py.File("set.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    script = """
import h5py, resource
from caffe_facade.errors import FileError
from caffe_facade.formats.hdf5 import open_hdf5, read_numbers
for limit in range(60, 30, -1):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    try:
        with open_hdf5("set.h5") as file:
            print(read_numbers(file, "data", FileError).sum())
    except FileError:
        print("refused")
"""
    assert set(run_python("-c", script).stdout.split()) == {"120.0", "refused"}
