"""Long runs, and nets that are built and dropped, leave nothing behind.

The collector is off, since it feels neither the size of an array nor a thread or a descriptor.
"""

import gc
import os
import sys
import threading

import h5py
import numpy as np
import pytest
from PIL import Image

from caffe_facade.blob.storage import Storage
from caffe_facade.errors import DataError, DefinitionError, DivergenceError, FileError
from tests import gpusim
from tests.support import SMALL_LENET, data_layer, layer, lenet_solver, make_net, write, write_lmdb


@pytest.fixture(autouse=True)
def without_collector():
    gc.disable()
    yield
    gc.enable()


def descriptors():
    """Those on NVIDIA's devices are left out: the driver opens and keeps them as it sees fit."""
    files = (os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd"))
    return sum(not file.startswith("/dev/nvidia") for file in files)


def holdings():
    held = {
        "storages": sum(type(thing) is Storage for thing in gc.get_objects()),
        # The CPU's team is the process's own, and stays.
        "threads": sum(thread.name != "caffe_facade-cpu" for thread in threading.enumerate()),
        "descriptors": descriptors(),
    }
    if gpusim.active():
        counters = gpusim.counters()
        held |= {"device bytes": counters.live_bytes, "graphs": counters.live_graphs}
    return held


def run(source):
    net = make_net(source + SMALL_LENET)
    for _ in range(2):
        net.forward()
        net.backward()


def image_list(names):
    Image.new("L", (9, 9)).save("a.png")
    write("".join(f"{name} 0\n" for name in names), "list")
    options = 'image_data_param { source: "list" batch_size: 8 is_color: false }'
    return layer("ImageData", "", "data label", options)


def trained():
    solver = lenet_solver("max_iter: 3 test_iter: 1 test_interval: 2 display: 1")
    solver.solve()
    solver.restore("small_iter_3.solverstate")
    solver.step(1)


def diverged():
    with pytest.raises(DivergenceError):
        lenet_solver("base_lr: 1e30 max_iter: 9").solve()


def from_images():
    run(image_list(["a.png"]))


def from_hdf5():
    with h5py.File("rows.h5", "w") as file:
        file["data"], file["label"] = np.zeros((8, 1, 9, 9)), np.zeros(8)
    options = f'hdf5_data_param {{ source: "{write("rows.h5")}" batch_size: 8 }}'
    run(layer("HDF5Data", "", "data label", options))


def after_a_missing_image():
    with pytest.raises((DataError, FileError), match=r"missing\.png"):
        run(image_list(["a.png", "missing.png"]))


def after_a_bad_label():
    write_lmdb("bad", np.zeros((1, 1, 9, 9), np.uint8), [7])
    with pytest.raises(DataError, match="label 7"):
        run(data_layer("bad"))


def half_built():
    with pytest.raises(DefinitionError, match="tiles"):
        run(image_list(["a.png"]) + layer("Tile", "data"))


USES = [
    trained,
    diverged,
    from_images,
    from_hdf5,
    after_a_missing_image,
    after_a_bad_label,
    half_built,
]


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_a_dropped_net_gives_everything_back_at_once(device, use):
    use()  # Libraries and kernels load once.
    gc.collect()
    before = holdings()
    use()
    assert holdings() == before


def test_steps_take_no_more_memory_threads_or_descriptors(device):
    solver = lenet_solver("test_iter: 1 test_interval: 50 display: 10 average_loss: 5", batch=2)
    solver.step(60)
    gc.collect()
    before = holdings()
    gc.collect()  # Asking the simulator leaves cycles in ctypes.
    blocks = sys.getallocatedblocks()
    solver.step(400)
    assert gc.collect() == 0
    # Less than one object a step. The batches that were read ahead come and go.
    assert sys.getallocatedblocks() - blocks < 300
    assert holdings() == before
